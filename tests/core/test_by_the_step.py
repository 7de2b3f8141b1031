"""What depends on the number of the step: a rate that is set by hand, and a weight in a loss."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    rows,
    run,
    state_of,
    training,
    validating,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
DATA = rows(41)


def two_groups(model):
    groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.3}]
    return torch.optim.SGD(groups, 0.1, momentum=0.9)


def rate(step):
    return np.float64(0.2) / (1 + step)


def warming(model, batch, step=None):
    step = ddpfn.current_step() if step is None else step
    return mse(model, batch) + min(1, step / 3) * model(batch[0]).abs().mean()


@pytest.mark.parametrize(
    "more", [[], [ddpfn.with_no_sync(2)], [ddpfn.with_donation()], [ddpfn.wrap_with(DDP)]], ids=repr
)
def test_a_rate_by_hand_and_a_warm_up_in_the_loss_across_a_resume(more, tmp_path):
    def step(state, batch):
        state = state.with_hyperparameters(lr=rate(state.step))
        return ddpfn.train_step(warming)(state.with_hyperparameters(momentum=0.5, group=1), batch)

    def until(steps):
        feed = ddpfn.with_state(start), ddpfn.with_sharded_sampler(DATA, 7, steps=steps)
        return ddpfn.compose(step, *feed, *more, ddpfn.with_checkpoints(tmp_path, every=1))

    start = ddpfn.TrainState.create(model := mlp(), two_groups(model))
    run(until(2), 2)
    state, optimizer = run(until(6), 3).state, two_groups(model := copy.deepcopy(model))
    optimizer.param_groups[1]["momentum"] = 0.5
    for number, batch in enumerate(batches_of(DATA, 7)):
        for group in optimizer.param_groups:
            group["lr"] = rate(number)
        optimizer.zero_grad()
        warming(model, batch, number).backward()
        optimizer.step()
    assert_matches(state, model)
    assert [group["lr"] for group in start.opt_state["groups"]] == [0.1, 0.3]


def test_a_validation_sees_the_step_of_its_state():
    check = validating(lambda *_: {"at": ddpfn.Max(ddpfn.current_step())}, DATA)
    feed = ddpfn.with_state(state_of(mlp())), ddpfn.with_sharded_sampler(DATA, 21, epochs=2)
    result = simulate(ddpfn.compose(ddpfn.train_step(mse), *feed, check), 2)
    assert [epoch["val_at"] for epoch in result.epochs] == [2, 4]
    with pytest.raises(RuntimeError, match=r"read state\.step"):
        ddpfn.current_step()


def test_a_rate_that_is_a_tensor_stays_one_and_the_old_state_keeps_its_own():
    state = state_of(mlp(), lambda params: torch.optim.Adam(params, torch.tensor(0.25)))
    rates = [
        one.opt_state["groups"][0]["lr"] for one in (state.with_hyperparameters(lr=0.5), state)
    ]
    close(rates, [torch.tensor(0.5), torch.tensor(0.25)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": 0.1}, "no 'learning_rate'. It has lr, momentum"),
        ({"lr": 0.1, "group": 1}, "group must be at most 0"),
        ({"lr": "1e-3"}, "lr must be a finite number"),
        ({"lr": float("nan")}, "lr must be a finite number"),
    ],
)
def test_what_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        state_of(mlp()).with_hyperparameters(**options)


def test_a_scheduler_whose_step_needs_an_argument_is_refused_with_a_recipe():
    class ByEpoch:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, epoch, metric=None):
            self.optimizer.param_groups[0]["lr"] = 1 / (1 + epoch)

    optimizer = two_groups(model := mlp())
    with pytest.raises(TypeError, match=r"'epoch'.*with_hyperparameters.*A rate set by hand"):
        ddpfn.TrainState.create(model, optimizer, ByEpoch(optimizer))
    assert "## A rate set by hand" in (Path(__file__).parents[2] / "docs/recipes.md").read_text()


def test_a_layer_sees_the_step_when_only_its_calls_are_split():
    class Growing(torch.nn.Module):
        step = None

        def forward(self, x):
            return x * (1 + (ddpfn.current_step() if self.step is None else self.step))

    def root(model, batch):
        return mse(model, batch).sqrt()

    model, batches = mlp(Growing()), batches_of(DATA, 14)
    result = simulate(training(model, DATA, 14, ddpfn.with_no_sync(2), loss=root), 2)
    assert all(one.bytes for one in result.collectives if one.kind == "split calls")

    def counting(model, batch):
        model[1].step = next(n for n, one in enumerate(batches) if one is batch)
        return root(model, batch)

    assert_matches(result.state, plain(model, batches, counting))


@pytest.mark.vision
def test_timms_scheduler_is_refused_and_works_in_a_loop_of_ones_own():
    from timm.scheduler import CosineLRScheduler

    def cosine(optimizer):
        return CosineLRScheduler(optimizer, 4, warmup_t=2, warmup_lr_init=0.01)

    model, batch = mlp(), rows(6)[:]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(TypeError, match="with_hyperparameters"):
        ddpfn.TrainState.create(model, optimizer, cosine(optimizer))

    def main():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        state, scheduler = ddpfn.TrainState.create(model, optimizer), cosine(optimizer)
        for epoch in range(4):
            scheduler.step(epoch)
            state = state.with_hyperparameters(like=optimizer)
            state, _ = ddpfn.train_step(mse)(state, [one[ddpfn.rank() :: 2] for one in batch])
        return state

    state = ddpfn.on_ranks(main, 2, device="cpu")
    scheduler = cosine(optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
    for epoch in range(4):
        scheduler.step(epoch)
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
    assert_matches(state, model)
