"""An update leaves alone the states that a user still holds, whatever kernels it uses."""

import functools

import pytest
import torch
from accelerator import KIND, only_strict, run
from support import assert_matches, batches_of, close, mlp, mse, plain, rows, state_of, training
from torch import nn

import ddpfn

DATA = rows(23)
BATCHES = batches_of(DATA, 5)
OPTIMIZERS = {
    "foreach SGD": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, foreach=True),
    "foreach AdamW": functools.partial(torch.optim.AdamW, lr=0.01, foreach=True),
    "fused AdamW": functools.partial(torch.optim.AdamW, lr=0.01, fused=True),
}
every_kernel = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def large():
    """A small model's update copies without asking."""
    return mlp(nn.Linear(6, 401), nn.Linear(401, 397), nn.Linear(397, 6))


@only_strict
def test_only_foreach_kernels_write_through_a_lazy_copy():
    writes = {1: lambda t: t.add_(1), 2: lambda t: torch._foreach_add_([t], 1)}
    for expected, write in writes.items():
        write(torch._lazy_clone(original := torch.ones(3, device=KIND)))
        assert original.tolist() == [expected] * 3


@every_kernel
def test_a_rejected_update_moves_nothing(optimizer):
    def step(state, batch):
        new, values = ddpfn.train_step(mse)(state, batch)
        moved = (new.params["2.weight"] - state.params["2.weight"]).norm().item()
        return (new if len(batch[0]) == 5 else state), {**values, "moved": moved}

    start = ddpfn.with_state(state_of(model := large(), optimizer))
    result = run(ddpfn.compose(step, start, ddpfn.with_sharded_sampler(DATA, 5, epochs=2)), 1)
    assert_matches(result.state, plain(model, BATCHES[:4] * 2, optimizer=optimizer))
    first = plain(model, BATCHES[:1], optimizer=optimizer)
    close(result.history[0]["moved"], (first[2].weight - model[2].weight).norm().item())


@every_kernel
def test_a_state_that_a_hook_keeps_stays_as_it_was(optimizer):
    def go_back(state, moment):
        kept = moment.memory.setdefault("kept", state)
        return kept if moment.step == 3 else None

    model, hook = large(), ddpfn.with_hook(go_back, every=1)
    result = run(training(model, DATA, 5, hook, optimizer=optimizer), 1)
    assert_matches(result.state, plain(model, BATCHES[:1] + BATCHES[3:], optimizer=optimizer))


@pytest.mark.parametrize("asked", ["before", "after"])
def test_a_later_write_to_the_old_weights_does_not_reach_the_update(asked):
    def step(state, batch):
        old = state.params if asked == "before" else None
        new, values = ddpfn.train_step(mse)(state, batch)
        for weight in (old or state.params).values():
            weight.data.zero_()
        return new, values

    start = ddpfn.with_state(state_of(model := large(), sgd := OPTIMIZERS["foreach SGD"]))
    result = run(ddpfn.compose(step, start, ddpfn.with_sharded_sampler(DATA, 5)), 1)
    assert_matches(result.state, plain(model, BATCHES, optimizer=sgd))
