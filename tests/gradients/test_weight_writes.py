"""A forward that writes to its weights through `.data`."""

import os
import re
import sys
from pathlib import Path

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
)
from torch import nn

import ddpfn
from ddpfn.testing import simulate

DATA = rows(24)
SPLITS = {
    "ranks": ([], 3),
    "virtual ranks": ([ddpfn.with_virtual_ranks(4)], 1),
    "micro-batches": ([ddpfn.with_no_sync(2)], 2),
}


def clamp(weight):
    weight.data.clamp_(-0.2, 0.2)


def normalise(weight):
    weight.data.div_(weight.data.norm(dim=1, keepdim=True))


def shrink(weight):
    torch._foreach_mul_([weight.data[1:]], 0.9)


def writing(write):
    def loss(model, batch):
        write(model[0].weight)
        return mse(model, batch)

    return loss


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("write", [clamp, normalise])
def test_a_write_that_can_be_repeated_is_exact(write, split):
    model, loss, (more, world) = mlp(), writing(write), SPLITS[split]
    state = simulate(training(model, DATA, 8, *more, loss=loss), world).state
    assert_matches(state, plain(model, batches_of(DATA, 8), loss))


@pytest.mark.parametrize("split", SPLITS)
def test_any_other_is_made_once_a_step(split):
    model, loss, (more, world) = mlp(), writing(shrink), SPLITS[split]
    state = simulate(training(model, DATA, 8, *more, loss=loss), world).state
    assert_matches(state, plain(model, batches_of(DATA, 8), loss))


IN_ONE_PROCESS = [(run, [ddpfn.with_virtual_ranks(4)]), (simulate, [])]


def with_teacher(width):
    teacher = nn.Linear(width, width).double().requires_grad_(False)
    return nn.ModuleDict({"student": mlp(), "teacher": teacher})


@pytest.mark.parametrize("width", [5, 1500], ids=["copied", "mapped"])
@pytest.mark.parametrize(("runner", "more"), IN_ONE_PROCESS)
@pytest.mark.parametrize("world", [1, 2])
def test_a_write_to_a_frozen_weight_that_no_audit_sees_is_made_once(world, runner, more, width):
    def loss(model, batch):
        model.calls += 1
        if model.calls == 3:
            model["teacher"].weight.data.numpy()[:] += 1
        return mse(model["student"], batch) * model["teacher"].weight.mean()

    (model := with_teacher(width)).register_buffer("calls", torch.tensor(0))
    step = training(model, DATA, 8, *more, ddpfn.with_audit(False), loss=loss)
    assert_matches(runner(step, world).state, plain(model, batches_of(DATA, 8), loss))
    assert_matches(step.settings.state, model)


@pytest.mark.parametrize(("runner", "more"), IN_ONE_PROCESS)
@pytest.mark.parametrize("made_on_ranks", [False, True])
def test_a_step_may_write_to_a_frozen_state(made_on_ranks, runner, more):
    def step(states, batch):
        states[1].params["0.bias"].add_(1)
        state, metrics = ddpfn.train_step(mse)(states[0], batch)
        return [state, states[1]], metrics

    states = [state_of(mlp()), ddpfn.TrainState.create(frozen := mlp().requires_grad_(False))]
    start = ddpfn.with_state((lambda: states) if made_on_ranks else states)
    result = runner(ddpfn.compose(step, start, ddpfn.with_sharded_sampler(DATA, 8), *more), 2)
    close(result.state[1].params["0.bias"], frozen[0].bias + 3)


def test_a_state_in_extras_has_frozen_weights_of_its_own_too():
    def step(state, batch):
        state.extras["teacher"].params["0.bias"].add_(1)
        return ddpfn.train_step(mse)(state, batch)

    teacher = ddpfn.TrainState.create(frozen := mlp().requires_grad_(False))
    start = ddpfn.with_state(state_of(mlp()).replace(extras={"teacher": teacher}))
    state = simulate(ddpfn.compose(step, start, ddpfn.with_sharded_sampler(DATA, 8)), 2).state
    close(state.extras["teacher"].params["0.bias"], frozen[0].bias + 3)
    assert_matches(teacher, frozen)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_rank_keeps_no_file_open_for_its_frozen_weights():
    def loss(model, batch):
        return mse(model["student"], batch), {"open": ddpfn.Max(len(os.listdir("/proc/self/fd")))}

    step, before = training(with_teacher(1500), DATA, 24, loss=loss), os.listdir("/proc/self/fd")
    assert simulate(step, 12).metrics["open"] < len(before) + 6


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_ranks_in_one_process_do_not_each_hold_large_frozen_weights():
    def loss(model, batch):
        value = mse(model["student"], batch) * model["teacher"].weight.mean()
        text = Path("/proc/self/smaps_rollup").read_text()
        sizes = re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)
        return value, {"kB": ddpfn.Max(sum(map(int, sizes)))}

    def held(count):
        step = training(model, DATA, 8, ddpfn.with_virtual_ranks(count), loss=loss)
        return run(step, 1).metrics["kB"] << 10

    model = with_teacher(3000)
    assert held(8) - held(1) < model["teacher"].weight.nbytes


@pytest.mark.parametrize(("runner", "more"), [(run, []), *IN_ONE_PROCESS])
def test_a_momentum_teacher_moves_once_a_step(runner, more):
    def loss(model, batch):
        model["teacher"].weight.data.lerp_(model["student"][0].weight.data.mean(), 0.1)
        return mse(model["student"], batch) * model["teacher"].weight.mean()

    model = with_teacher(600)
    state = runner(step := training(model, DATA, 8, *more, loss=loss), 2).state
    assert_matches(state, plain(model, batches_of(DATA, 8), loss))
    assert_matches(step.settings.state, model)


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_that_the_first_forward_sets_are_set_once(frozen):
    """The check of the model's attributes runs a fresh copy, whose forward is a first one too."""

    def centring(model, batch):
        if not model.ready:
            model.ready = True
            model[0].bias.data.copy_(-(batch[0] @ model[0].weight.data.T).mean(0))
        return mse(model, batch)

    model = mlp()
    model.ready = False
    model[0].bias.requires_grad_(not frozen)
    with pytest.warns(UserWarning, match="carries model.ready"):
        state = run(training(model, DATA, 4, loss=centring), 1).state
    assert_matches(state, plain(model, batches_of(DATA, 4), centring))
