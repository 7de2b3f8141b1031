"""Optimizers and schedulers that hold more than their groups."""

import functools

import pytest
import torch
from support import (
    assert_matches,
    batches_of,
    mlp,
    mse,
    rows,
    sgd,
)

import ddpfn
from ddpfn.testing import simulate


def test_an_optimizer_and_a_scheduler_that_hold_references_or_state(tmp_path):
    class Listing(torch.optim.SGD):
        def __init__(self, params):
            self.listed = list(params)
            super().__init__(self.listed, lr=0.1)

        @torch.no_grad()
        def step(self):
            for param in self.listed:
                param -= self.param_groups[0]["lr"] * param.grad

    class Halving:
        factor = 2.0

        def __call__(self, _):
            self.factor /= 2
            return self.factor

    def parts(model):
        optimizer = Listing(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, Halving())

    model, optimizer, scheduler = parts(mlp())
    start, data = ddpfn.with_state(ddpfn.TrainState.create(model, optimizer, scheduler)), rows(7)
    for epochs in (1, 2):
        rest = (
            ddpfn.with_sharded_sampler(data, 4, epochs=epochs),
            ddpfn.with_checkpoints(tmp_path, every=9),
        )
        state = simulate(ddpfn.compose(ddpfn.train_step(mse), start, *rest), 2).state
    for batch in batches_of(data, 4, 2):
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        scheduler.step()
    assert_matches(state, model)


def test_an_inner_optimizer_and_a_forgotten_or_changed_scheduler(tmp_path):
    optimizer = sgd((model := mlp()).parameters())
    optimizer.base = sgd(model.parameters())
    with pytest.raises(ValueError, match="holds another optimizer"):
        ddpfn.TrainState.create(model, optimizer)

    def cosine(epochs):
        optimizer = sgd(model.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
        return ddpfn.compose(
            ddpfn.train_step(mse),
            ddpfn.with_state(ddpfn.TrainState.create(model, optimizer, scheduler)),
            ddpfn.with_sharded_sampler(rows(3), 3, epochs=epochs),
            ddpfn.with_checkpoints(tmp_path, every=9),
        ), optimizer

    simulate(cosine(2)[0], 1)
    with pytest.warns(UserWarning, match="scheduler's T_max was changed from 2 to 3"):
        simulate(cosine(3)[0], 1)
    with pytest.warns(UserWarning, match="Pass the scheduler too"):
        ddpfn.TrainState.create(model, cosine(3)[1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_step_that_was_set_on_the_optimizer_is_reported(scheduled):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if scheduled else None
    ddpfn.TrainState.create(model, optimizer, scheduler)
    inner = optimizer.step
    optimizer.step = functools.wraps(inner)(lambda: inner())
    with pytest.warns(UserWarning, match="`step` that was set on this SGD will not be called"):
        ddpfn.TrainState.create(model, optimizer, scheduler)
