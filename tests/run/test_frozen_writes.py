"""A write to a frozen weight stays in the state where it was made."""

import pytest
import torch
from support import assert_matches, close, mlp, mse, rows, run, state_of
from torch import nn

import ddpfn
from ddpfn.testing import simulate

DATA = rows(24)
WIDTHS = pytest.mark.parametrize("width", [5, 1500], ids=["small", "large"])
RUNS = [(run, []), (run, [ddpfn.with_virtual_ranks(4)]), (simulate, [])]


def with_teacher(width):
    teacher = nn.Linear(width, width).double().requires_grad_(False)
    return nn.ModuleDict({"student": mlp(), "teacher": teacher})


def loss(model, batch):
    return mse(model["student"], batch)


@WIDTHS
@pytest.mark.parametrize(("runner", "more"), RUNS)
@pytest.mark.parametrize("made_on_ranks", [False, True])
def test_two_states_that_begin_with_the_same_weights(made_on_ranks, runner, more, width):
    def step(states, batch):
        state, metrics = ddpfn.train_step(loss)(states[0], batch)
        state.params["teacher.weight"].add_(1)
        return [state, *states[1:]], metrics

    def states():
        first = state_of(model)
        views = {name: weight.detach() for name, weight in first.params.items()}
        return [first, first.replace(opt_state=None), state_of(model).replace(params=views)]

    model = with_teacher(width)
    start = ddpfn.with_state(states if made_on_ranks else states())
    result = runner(ddpfn.compose(step, start, ddpfn.with_sharded_sampler(DATA, 8), *more), 2)
    trained, *references = result.state
    close(trained.params["teacher.weight"], model["teacher"].weight + 3)
    for reference in references:
        assert_matches(reference, model)


def best_at_step_2(model, first_write, *more, steps=4):
    """From step `first_write` on, each step adds 1 to the teacher, in a way that leaves no mark."""

    def step(state, batch):
        state, metrics = ddpfn.train_step(loss)(state, batch)
        if state.step >= first_write:
            state.params["teacher.weight"].data.add_(1)
        return state, metrics

    return ddpfn.compose(
        step,
        ddpfn.with_state(state_of(model)),
        ddpfn.with_sharded_sampler(DATA, 4, steps=steps),
        ddpfn.with_hook(lambda _, moment: moment.log({"val_loss": abs(moment.step - 2)}), every=1),
        ddpfn.with_best_state(),
        *more,
    )


@WIDTHS
@pytest.mark.parametrize(("runner", "more"), RUNS)
def test_the_best_state_has_the_teacher_of_its_own_step(runner, more, width):
    result = runner(best_at_step_2(model := with_teacher(width), 1, *more), 2)
    close(result.best_state.params["teacher.weight"], model["teacher"].weight + 2)
    close(result.state.params["teacher.weight"], model["teacher"].weight + 4)


@pytest.mark.parametrize("resumed", [False, True])
def test_a_small_weight_may_be_first_written_after_the_best_step(resumed, tmp_path):
    model, saving = with_teacher(200), ddpfn.with_checkpoints(tmp_path, every=1)
    if resumed:
        run(best_at_step_2(model, 4, saving, steps=3), 2)
    result = run(best_at_step_2(model, 4, saving), 2)
    assert torch.equal(result.best_state.params["teacher.weight"], model["teacher"].weight)
    close(result.state.params["teacher.weight"], model["teacher"].weight + 1)


@pytest.mark.parametrize("runner", [run, simulate])
def test_a_large_weight_that_is_first_written_after_the_best_step_is_reported(runner):
    with pytest.warns(UserWarning, match="'teacher.weight' was first changed in place after"):
        runner(best_at_step_2(with_teacher(1500), 3), 2)
