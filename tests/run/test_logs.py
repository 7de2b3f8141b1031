"""Progress and logs."""

import csv
import json
import os
import pty
import resource
import subprocess
import sys
import termios
import threading

import pytest
import support
import torch
from support import (
    Crash,
    batches_of,
    crash_after,
    environment,
    mlp,
    mse,
    plain,
    rows,
    run,
    script,
    state_of,
    training,
)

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


@pytest.mark.slow
def test_progress_is_one_bar_in_a_terminal(tmp_path):
    path = script(tmp_path, "from support import *\nrun(training(mlp(), rows(11), 4), 2)")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    subprocess.run([sys.executable, path], stderr=theirs, env=environment(), check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert shown.count("\n") == 1 and all(s in shown for s in ("100%", "3/3", "rows/s", "loss="))


def logged_steps(path):
    return [int(line.split(",")[0]) for line in path.read_text().splitlines()[1:]]


def logging_run(folder, *more, sinks=(), every=2):
    logging = ddpfn.with_logging(*sinks, logs.CSV(folder / "log.csv"))
    saves = ddpfn.with_checkpoints(folder, every=every)
    return ddpfn.testing.simulate(training(mlp(), rows(19), 4, logging, saves, *more), 2)


@pytest.mark.parametrize("saved", [True, False])
def test_a_fresh_run_in_an_emptied_folder_logs_again(tmp_path, saved):
    with pytest.raises(Crash):
        logging_run(tmp_path, crash_after(3), every=2 if saved else 99)
    subprocess.run("rm -r ./*", shell=True, cwd=tmp_path, check=True)
    logging_run(tmp_path)
    assert logged_steps(tmp_path / "log.csv") == [1, 2, 3, 4, 5]


def test_a_restart_from_before_the_first_save_repeats_no_row(tmp_path):
    with pytest.raises(Crash):
        logging_run(tmp_path, crash_after(3), every=99)
    assert logged_steps(tmp_path / "log.csv")
    logging_run(tmp_path)
    assert logged_steps(tmp_path / "log.csv") == [1, 2, 3, 4, 5]


def test_a_damaged_mark_is_told_and_no_row_is_lost_or_repeated(tmp_path):
    with pytest.raises(Crash):
        logging_run(tmp_path, crash_after(3), ddpfn.with_hook(lambda *_: None, every=1))
    (tmp_path / ".ddpfn-logged").write_bytes(bytes(20))
    with pytest.warns(UserWarning, match="of what was logged is damaged"):
        logging_run(tmp_path)
    assert logged_steps(tmp_path / "log.csv") == [1, 2, 3, 4, 5]


def test_a_full_disk_tears_no_row_and_repeats_none_in_another_sink(tmp_path):
    def fill(row):
        seen.append(row["step"])
        if row["step"] == 3:
            room = (tmp_path / "log.csv").stat().st_size + 5
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    seen, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match="too large"):
            logging_run(tmp_path, sinks=[fill])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    logging_run(tmp_path, sinks=[fill])
    assert logged_steps(tmp_path / "log.csv") == seen == [1, 2, 3, 4, 5]


def test_two_keys_with_one_text_are_refused_where_they_would_merge(tmp_path):
    both = ddpfn.eval_step(lambda model, batch: {1: 1.0, "1": 2.0})
    evaluate = ddpfn.with_sharded_sampler(rows(3), 3)(both)
    alone = ddpfn.with_state(state_of(mlp()))(evaluate)
    assert ddpfn.testing.simulate(alone, 2).metrics == {1: 1.0, "1": 2.0}
    for step in (
        training(mlp(), rows(3), 3, ddpfn.with_validation(evaluate)),
        ddpfn.with_logging(logs.CSV(tmp_path / "log.csv"))(alone),
    ):
        with pytest.raises(ValueError, match="1 and '1' would get one name"):
            ddpfn.testing.simulate(step, 2)


@pytest.mark.parametrize("more", [[], [ddpfn.with_skip_nonfinite()]], ids=["plain", "skipping"])
def test_one_argument_logs_the_rates_and_the_norm_before_clipping(more):
    def prepared(model):
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.5}]
        optimizer = torch.optim.SGD(groups, 0.1)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    (model, optimizer, scheduler), logged, expected = prepared(support.mlp()), [], []
    step = ddpfn.compose(
        ddpfn.train_step(support.mse, max_grad_norm=0.1),
        ddpfn.with_logging(logged.append, optimizer=True),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer, scheduler)),
        ddpfn.with_sharded_sampler(data := support.rows(23), 11),
        *more,
    )
    support.run(step, 2)
    for batch in support.batches_of(data, 11):
        optimizer.zero_grad()
        support.mse(model, batch).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item()
        expected.append([*scheduler.get_last_lr(), norm])
        optimizer.step()
        scheduler.step()
    support.close([[row["lr"], row["lr_1"], row["grad_norm"]] for row in logged], expected)
