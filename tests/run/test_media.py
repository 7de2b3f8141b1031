"""Images, text and tables reach the sinks, and a validation can come before the first step."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from support import batches_of, close, mlp, mse, plain, rows, run, training
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import ddpfn
from ddpfn.testing import simulate

TEXTS = ["=1+1", 'naïve, "quoted"\r\nline', "007", "a\u2028b", "x" * 200_000, "", "plain"]


def validation(fn=mse, **options):
    step = ddpfn.with_sharded_sampler(rows(5), 3)(ddpfn.eval_step(fn))
    return ddpfn.with_validation(step, **options)


@pytest.mark.parametrize("runner", [run, simulate])
def test_what_hooks_and_validations_log_reaches_a_sink_as_it_is(runner):
    def hook(state, moment):
        moment.log({"image": torch.full((3, 2, 2), moment.step), "table": [{"a": 1}], "note": "hi"})

    def words(model, batch):
        return {"words": ddpfn.Gather([f"{x:.2f}" for x in batch[0][:, 0]])}

    log = []
    extra = (
        ddpfn.with_hook(hook, every=2),
        validation(words),
        ddpfn.with_logging(log.append, every=9),
    )
    result = runner(training(mlp(), rows(23), 5, *extra, steps=7), 2)
    assert [row["step"] for row in log] == [2, 4, 5, 6, 7]
    for row in log:
        if row["step"] % 2:
            assert row["val_words"] == [f"{x:.2f}" for x in rows(5)[:][0][:, 0]]
            assert "image" not in row
        else:
            assert (row["note"], row["table"]) == ("hi", [{"a": 1}])
            assert row["image"].equal(torch.full((3, 2, 2), row["step"]))
    assert all(list(row) == ["loss"] for row in result.history)


def test_files_keep_text_and_say_once_what_they_leave_out(tmp_path):
    sinks = ddpfn.logs.CSV(tmp_path / "log.csv"), ddpfn.logs.JSONLines(tmp_path / "log.jsonl")
    with pytest.warns(UserWarning) as caught:
        for step, text in enumerate(TEXTS):
            row = {"step": step, "text": text, "image": torch.ones(2, 2), "list": ["a", "b"]}
            for sink in sinks:
                sink(row | {f"new{step}": -1.5, "table": [{"x": float("nan")}]})
    said = [str(one.message).split(",")[0] for one in caught]
    assert sorted(said) == [
        "logs.CSV leaves out 'image'",
        "logs.CSV leaves out 'table'",
        "logs.JSONLines leaves out 'image'",
    ]
    lines = list(map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()))
    assert [line["text"] for line in lines] == TEXTS
    assert (lines[0]["list"], lines[0]["table"]) == (["a", "b"], [{"x": "nan"}])
    data, limit = (tmp_path / "log.csv").read_bytes(), csv.field_size_limit(1 << 20)
    table = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))
    csv.field_size_limit(limit)
    assert data.startswith(b"\xef\xbb\xbf") and limit == 131072
    assert [row["text"] for row in table] == ["'=1+1", TEXTS[1], "'007", *TEXTS[3:]]
    assert (table[0]["list"], table[0]["new0"]) == ("""'["a", "b"]""", "-1.5")


def test_tensorboard_shows_them(tmp_path):
    import pandas as pd
    from matplotlib.figure import Figure
    from PIL import Image

    images = {
        "chw": torch.rand(3, 5, 6, requires_grad=True),
        "hwc": np.zeros((5, 6, 3), np.uint8),
        "grey": torch.randn(5, 6).bfloat16(),
        "gathered": torch.rand(7, 1, 5, 6),
        "masks": torch.ones(7, 5, 6, dtype=torch.bool),
        "pillow": Image.new("L", (6, 5)),
        "figure": Figure(),
    }
    texts = {
        "text": "<s> *a* `b`\n# c",
        "rows": [{"prompt": "a | b", "score": 0.5}],
        "frame": pd.DataFrame({"prompt": ["a | b"], "score": [0.5]}),
        "columns": (["a | b"], torch.tensor([0.5])),
        "confusion": torch.tensor([[31, 2], [4, 57]]),
    }
    row = {"step": 3, "pair": (torch.rand(2, 3, 5, 6), ["cat", "dog"]), "odd": object()}
    with pytest.warns(UserWarning, match="TensorBoard leaves out 'odd'"):
        ddpfn.logs.TensorBoard(tmp_path)(row | images | texts)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert set(events.Tags()["images"]) == {*images, "pair/0"}
    assert {(one.height, one.width) for n in ("chw", "hwc") for one in events.Images(n)} == {(5, 6)}

    def shown(name):
        [event] = events.Tensors(f"{name}/text_summary")
        return markdown_to_safe_html(event.tensor_proto.string_val[0])

    assert "&lt;s&gt; *a* `b`\n# c" in shown("text")
    for name in ("rows", "frame", "columns"):
        assert "<td><code>a | b</code></td>\n<td>0.5</td>" in shown(name)
    assert "<td>57</td>" in shown("confusion") and "<td>dog</td>" in shown("pair/1")


@pytest.mark.parametrize("runner", [run, simulate])
def test_a_validation_before_the_first_step_is_logged_and_kept_once(runner, tmp_path):
    model, log = mlp(), []
    for epochs in (1, 2, 2):
        extra = (
            validation(at_start=True),
            ddpfn.with_best_state(),
            ddpfn.with_logging(log.append),
            ddpfn.with_checkpoints(tmp_path, every=9),
        )
        result = runner(training(model, rows(23), 12, *extra, epochs=epochs), 2)
    assert [row["step"] for row in log] == [0, 1, 2, 3, 4]
    before = mse(model, rows(5)[:]).item()
    close([log[0]["val_loss"], result.initial["val_loss"]], [before] * 2)
    after = mse(plain(model, batches_of(rows(23), 12, 2)), rows(5)[:]).item()
    close(result.metrics["val_loss"], after)
    assert result.best_state.step > 0


def test_a_broken_validation_at_the_start_fails_before_any_step():
    broken = validation(lambda model, batch: {"n": 1 / 0}, at_start=True)
    with pytest.raises(ZeroDivisionError) as caught:
        simulate(training(mlp(), rows(23), 12, broken), 2)
    assert not hasattr(caught.value, "result")
