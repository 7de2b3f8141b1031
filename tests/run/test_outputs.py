"""Prediction: outputs reach the caller as they come."""

import pytest
import torch
from support import close, every_transport, mlp, rows, run, wait_until

import ddpfn
from ddpfn.testing import simulate


def predicting(fn, model, data, size, sink):
    start = ddpfn.with_state(ddpfn.TrainState.create(model))
    feed = ddpfn.with_sharded_sampler(data, size)
    return ddpfn.compose(ddpfn.eval_step(fn), start, feed, ddpfn.with_outputs(sink))


@every_transport
def test_each_row_comes_once_and_in_order_with_ragged_outputs(runner):
    def ragged(out):
        return [row.repeat(int(row[0] > 0) + 1) for row in out]

    def predict(model, batch):
        out = model(batch[0])
        count = ddpfn.Gather(out, then=len)
        return {"out": ddpfn.Gather(out), "ragged": ddpfn.Gather(ragged(out)), "count": count}

    model, data, got = mlp(), rows(23), []
    result = runner(predicting(predict, model, data, 7, got.append), 3)
    expected = model(data.tensors[0]).detach()
    assert [len(one["out"]) for one in got] == [7, 7, 7, 2] and result.metrics == {"count": 23}
    close(torch.cat([one["out"] for one in got]), expected)
    close([row for one in got for row in one["ragged"]], ragged(expected))


def test_the_run_keeps_no_outputs_and_waits_for_a_slow_sink(tmp_path):
    def predict(model, ids):
        (tmp_path / f"made-{ids[0] // 2}").touch()
        if ids[0] > 8:  # So outputs cannot be held back until the end.
            wait_until((tmp_path / "taken").exists)
        return {"large": ddpfn.Gather(torch.ones(len(ids), 1 << 20))}

    def sink(outputs):
        (tmp_path / "taken").touch()
        ahead.append(len(list(tmp_path.glob("made-*"))) - len(ahead))

    ahead = []
    assert run(predicting(predict, mlp(), range(40), 2, sink), 2).metrics == {}
    assert len(ahead) == 20 and max(ahead) <= 3


def test_a_step_without_outputs_is_told():
    step = predicting(lambda model, batch: {"rows": len(batch)}, mlp(), range(3), 2, print)
    with pytest.warns(UserWarning, match="with_outputs: there were none"):
        simulate(step, 2)
    with pytest.raises(ValueError, match="would repeat or lose rows"):
        simulate(ddpfn.with_checkpoints("saved", every=1)(step), 2)


def test_an_error_on_a_rank_without_rows_says_so():
    def step(state, batch):
        return state, {"most": ddpfn.Max(batch.max())}

    with pytest.raises(RuntimeError, match="This rank's batch was empty"):
        run(ddpfn.compose(step, ddpfn.with_sharded_sampler(range(3), 2)), 2)
