"""Ranks on one host that split the update of a large parameter."""

import pytest
import torch
from support import (
    assert_matches,
    assert_same_bits,
    batches_of,
    mlp,
    mse,
    plain,
    rows,
    run,
    training,
    validating,
)
from torch import nn

import ddpfn
from ddpfn.testing import simulate

DATA = rows(23)


def wide(*middle):
    return mlp(nn.Linear(6, 401), *middle, nn.Linear(401, 397), nn.Linear(397, 6))


def fused(params):
    *first, last = params
    return torch.optim.AdamW([{"params": first}, {"params": [last], "lr": 0.1}], 0.01, fused=True)


def noting(model, batch):
    """Memory that torch cannot resize is a mapping."""
    mapped = not model[-4].weight.untyped_storage().resizable()
    return mse(model, batch), {"shared": ddpfn.Max(int(mapped))}


@pytest.mark.parametrize(("world", "clip"), [(2, None), (3, None), (4, 0.3)])
def test_it_gives_the_bits_of_separate_updates(world, clip, tmp_path):
    model, options = wide(), {"optimizer": fused, "clip": clip, "loss": noting, "epochs": 2}
    more = ddpfn.with_no_sync(2), validating(mse, DATA), ddpfn.with_best_state()
    saving = ddpfn.with_checkpoints(tmp_path, every=3)
    run(training(model, DATA, 5, *more, saving, steps=4, **options), world)
    result = run(training(model, DATA, 5, *more, saving, **options), world)
    apart = simulate(training(model, DATA, 5, *more, **options), world)
    assert (result.metrics["shared"], apart.metrics["shared"]) == (1, 0)
    assert_same_bits(result.state, apart.state)
    assert_same_bits(result.best_state, apart.best_state)
    assert_matches(result.state, plain(model, batches_of(DATA, 5, 2), optimizer=fused, clip=clip))


def test_a_validation_step_of_ones_own_may_keep_the_state():
    def keeping(step):
        def kept(state, batch):
            states.append((state, state.params["2.weight"].clone()))
            assert all(torch.equal(one.params["2.weight"], then) for one, then in states)
            return step(state, batch)

        return kept

    model, states = wide(), []
    check = ddpfn.compose(ddpfn.eval_step(mse), keeping, ddpfn.with_sharded_sampler(DATA, 23))
    step = training(
        model, DATA, 5, ddpfn.with_validation(check, every=3), optimizer=fused, epochs=2
    )
    assert_matches(run(step, 2).state, plain(model, batches_of(DATA, 5, 2), optimizer=fused))


@pytest.mark.parametrize("start", [0, 3])
def test_a_forward_that_writes_to_its_weights_gets_its_own_copy(start):
    def shrinking(model, batch):
        model.calls += 1
        if model.calls > start:
            model[2].weight.data[7].mul_(0.9)
        return noting(model, batch)

    model = wide()
    model.register_buffer("calls", torch.tensor(0))
    options = {"optimizer": fused, "loss": shrinking, "epochs": 2}
    result = run(training(model, DATA, 5, ddpfn.with_audit(False), **options), 2)
    expected = plain(model, batches_of(DATA, 5, 2), lambda *both: shrinking(*both)[0], fused)
    assert result.metrics["shared"] == 0
    assert_matches(result.state, expected)


@pytest.mark.parametrize("call", [2, 4])
def test_a_write_by_one_rank_is_still_reported(call):
    def restarting(model, batch):
        calls.append(None)
        if len(calls) == call and ddpfn.rank():
            model[2].weight.data[7, 3] = 1
        return mse(model, batch)

    options, calls = {"optimizer": fused, "loss": restarting}, []
    with pytest.raises(RuntimeError, match=r"Replicas differ"):
        run(training(wide(), DATA, 5, ddpfn.with_audit(False), **options), 2)
