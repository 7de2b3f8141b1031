"""Progress and logs."""

import csv
import json
import os
import pty
import subprocess
import sys
import termios
import threading

import pytest
from support import batches_of, environment, mlp, mse, plain, rows, run, script, training
from test_checkpoints import Crash, crash_after

import ddpfn
from ddpfn import logs


def test_global_values_reach_any_callable_once_in_the_callers_process():
    def sink(row):
        with unpicklable:
            seen.append(row)

    model, data, seen, losses, unpicklable = mlp(), rows(11), [], [], threading.Lock()
    plain(model, batches_of(data, 4, 2), losses=losses)
    result = run(training(model, data, 4, ddpfn.with_logging(sink, every=2), epochs=2), 3)
    assert [(row["step"], row["epoch"]) for row in seen] == [(2, 0), (3, 0), (4, 1), (6, 1)]
    assert [row["loss"] for row in seen] == pytest.approx([losses[n] for n in (1, 2, 3, 5)])
    assert seen[-1]["epoch_loss"] == result.metrics["loss"]


def test_a_resume_repeats_no_rows_in_any_sink(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    def step(*more):
        files = logs.CSV(tmp_path / "a/log.csv"), logs.JSONLines(tmp_path / "b/log.jsonl")
        logging = ddpfn.with_logging(*files, logs.TensorBoard(tmp_path / "board"), seen.append)
        evaluate = ddpfn.with_sharded_sampler(rows(5), 5)(ddpfn.eval_step(mse))
        saves = ddpfn.with_checkpoints(tmp_path / "run", every=4)
        return training(
            model, rows(11), 4, logging, saves, ddpfn.with_validation(evaluate), *more, epochs=3
        )

    model, seen = mlp(), []
    with pytest.raises(Crash):
        run(step(crash_after(7)), 2)
    assert len(seen) > 4
    run(step(), 3)
    history = run(step(), 1).history
    with (tmp_path / "a/log.csv").open(newline="") as file:
        table = [{k: float(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
    lines = [json.loads(line) for line in (tmp_path / "b/log.jsonl").read_text().splitlines()]
    assert table == lines == seen and [row["step"] for row in seen] == list(range(1, 10))
    assert [row.get("val_loss") for row in seen] == pytest.approx(
        [r.get("val_loss") for r in history]
    )
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.step for event in board.Scalars("loss")] == list(range(1, 10))


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "+a", "-b", "@c", "\td", "1-5", 'a,"b"\nc', "précision"]
    logs.CSV(tmp_path / "log.csv")({"step": 1, **dict.fromkeys(names, -0.5)})
    logs.CSV(tmp_path / "log.csv")({"step": 2, "=1+1": 3})
    with (tmp_path / "log.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [
            ["step", *(f"'{name}" for name in names[:6]), *names[6:]],
            ["1", *["-0.5"] * 8],
            ["2", "3", *[""] * 7],
        ]


def test_a_log_that_a_spreadsheet_saved_goes_on_and_another_file_is_left_alone(tmp_path):
    path = tmp_path / "log.csv"
    path.write_bytes("\ufeffstep,loss\r\n1,0.5".encode())
    logs.CSV(path)({"step": 2, "loss": 0.25})
    assert path.read_text("utf-8-sig").splitlines() == ["step,loss", "1,0.5", "2,0.25"]
    path.write_text("step;loss\n1;0,5\n")
    with pytest.raises(ValueError, match="not a comma-separated log"):
        logs.CSV(path)({"step": 2})


def test_json_lines_are_strict_json(tmp_path):
    logs.JSONLines(tmp_path / "log")({"step": 1, "loss": float("nan")})
    assert (tmp_path / "log").read_text() == '{"step": 1, "loss": "nan"}\n'


def test_progress_is_quiet_under_pytest_and_plain_in_a_log(capsys):
    step = training(mlp(), rows(11), 4)
    run(step, 2)
    assert capsys.readouterr() == ("", "")
    loss = run(step, 2, progress=True).history[-1]["loss"]
    [line] = capsys.readouterr().err.split("\n")[:-1]
    assert line.startswith("step 3/3 [") and "rows/s" in line and f"loss={loss:.4g}" in line


def test_progress_is_one_bar_in_a_terminal(tmp_path):
    path = script(tmp_path, "from support import *\nrun(training(mlp(), rows(11), 4), 2)")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    subprocess.run([sys.executable, path], stderr=theirs, env=environment(), check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert shown.count("\n") == 1 and all(s in shown for s in ("100%", "3/3", "rows/s", "loss="))
