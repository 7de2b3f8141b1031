"""A forward that writes to its weights through `.data`."""

import pytest
import torch
from support import assert_matches, batches_of, mlp, mse, plain, rows, run, training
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
def test_any_other_is_told_and_only_micro_batches_repeat_it(split):
    model, loss, (more, world) = mlp(), writing(shrink), SPLITS[split]
    with pytest.warns(ddpfn.SplitWarning, match=r"'0\.weight' through \.data"):
        state = simulate(training(model, DATA, 8, *more, loss=loss), world).state
    if split != "micro-batches":
        assert_matches(state, plain(model, batches_of(DATA, 8), loss))


IN_ONE_PROCESS = [(run, [ddpfn.with_virtual_ranks(4)]), (simulate, [])]


@pytest.mark.parametrize(("runner", "more"), IN_ONE_PROCESS)
def test_a_late_write_to_a_frozen_weight_that_ranks_share_is_told(runner, more):
    def loss(model, batch):
        model.calls += 1
        if model.calls == 3:
            shrink(model[0].weight)
        return mse(model, batch)

    model = mlp()
    model.register_buffer("calls", torch.tensor(0))
    model[0].requires_grad_(False)
    step = training(model, DATA, 8, *more, ddpfn.with_audit(False), loss=loss)
    with pytest.warns(UserWarning, match=r"frozen weight '0\.weight' was changed"):
        runner(step, 2)


@pytest.mark.parametrize(("runner", "more"), [(run, []), *IN_ONE_PROCESS])
def test_a_momentum_teacher_moves_once_a_step(runner, more):
    def loss(model, batch):
        model["teacher"].weight.data.lerp_(model["student"][0].weight.data.mean(), 0.1)
        return mse(model["student"], batch) * model["teacher"].weight.mean()

    teacher = nn.Linear(600, 600).double().requires_grad_(False)
    model = nn.ModuleDict({"student": mlp(), "teacher": teacher})
    with pytest.warns(ddpfn.SplitWarning, match=r"'teacher\.weight' through \.data") as warned:
        state = runner(step := training(model, DATA, 8, *more, loss=loss), 2).state
    assert_matches(state, plain(model, batches_of(DATA, 8), loss))
    assert_matches(step.settings.state, model)
    assert not [one for one in warned if "frozen weight" in str(one.message)]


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
    with pytest.warns(UserWarning, match="carries 'ready'"):
        state = run(training(model, DATA, 4, loss=centring), 1).state
    assert_matches(state, plain(model, batches_of(DATA, 4), centring))
