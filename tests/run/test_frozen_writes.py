"""A write to a frozen weight stays in the state where it was made."""

import pytest
import torch
from support import assert_matches, close, mlp, mse, per_block, rows, run, state_of
from torch import nn
from torch.distributed.tensor import distribute_tensor

import ddpfn
from ddpfn.testing import simulate

DATA = rows(24)
WIDTHS = pytest.mark.parametrize("width", [5, 1500], ids=["small", "large"])
RUNS = [(run, []), (run, [ddpfn.with_virtual_ranks(4)]), (simulate, [])]


class Taught(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.student = mlp()
        self.teacher = nn.Linear(width, width).double().requires_grad_(False)

    def forward(self, x):
        return self.student(x)


@WIDTHS
@pytest.mark.parametrize(("runner", "more"), RUNS)
@pytest.mark.parametrize("made_on_ranks", [False, True])
def test_two_states_that_begin_with_the_same_weights(made_on_ranks, runner, more, width):
    def step(states, batch):
        state, metrics = ddpfn.train_step(mse)(states[0], batch)
        state.params["teacher.weight"].add_(1)
        return [state, *states[1:]], metrics

    def states():
        first = state_of(model)
        views = {name: weight.detach() for name, weight in first.params.items()}
        return [first, first.replace(opt_state=None), state_of(model).replace(params=views)]

    model = Taught(width)
    start = ddpfn.with_state(states if made_on_ranks else states())
    result = runner(ddpfn.compose(step, start, ddpfn.with_sharded_sampler(DATA, 8), *more), 2)
    trained, *references = result.state
    close(trained.params["teacher.weight"], model.teacher.weight + 3)
    for reference in references:
        assert_matches(reference, model)


def add_in_place(state):
    state.params["teacher.weight"].data.add_(1)  # It leaves no mark.
    return state


def add_then_replace(state):
    params = add_in_place(state).params
    return state.replace(params=params | {"teacher.weight": params["teacher.weight"].clone()})


def best_at_step_3(model, writes, *more, write=add_in_place, steps=5):
    def step(state, batch):
        state, metrics = ddpfn.train_step(mse)(state, batch)
        return write(state) if state.step in writes else state, metrics

    return ddpfn.compose(
        step,
        ddpfn.with_state(state_of(model)),
        ddpfn.with_sharded_sampler(DATA, 4, steps=steps),
        ddpfn.with_hook(lambda _, moment: moment.log({"val_loss": abs(moment.step - 3)}), every=1),
        ddpfn.with_best_state(),
        *more,
    )


def assert_teachers(result, model, best, last):
    close(result.best_state.params["teacher.weight"], model.teacher.weight + best)
    close(result.state.params["teacher.weight"], model.teacher.weight + last)


@WIDTHS
@pytest.mark.parametrize(("runner", "more"), RUNS)
def test_the_best_state_has_the_teacher_of_its_own_step(runner, more, width):
    model = Taught(width)
    assert_teachers(runner(best_at_step_3(model, range(9), *more), 2), model, 3, 5)


@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize(("width", "writes"), [(200, [5]), (1500, [1, 5])], ids=["small", "large"])
def test_a_resume_does_not_change_the_best_states_teacher(width, writes, stop, tmp_path):
    model, saving = Taught(width), ddpfn.with_checkpoints(tmp_path, every=1)
    run(best_at_step_3(model, writes, saving, steps=stop), 2)
    result = run(best_at_step_3(model, writes, saving), 2)
    assert_teachers(result, model, len(writes) - 1, len(writes))


def test_a_change_that_only_one_ranks_shard_has():
    def write(state):
        old = state.params["teacher.weight"]
        more = distribute_tensor(first_row, old.device_mesh, old.placements, src_data_rank=None)
        return state.replace(params=state.params | {"teacher.weight": old + more})

    model, first_row = Taught(1500), torch.zeros(1500, 1500, dtype=torch.float64)
    first_row[0] = 1
    step = best_at_step_3(model, [1], ddpfn.wrap_with(per_block), write=write)
    assert_teachers(run(step, 2, timeout=20), model, first_row, first_row)


@pytest.mark.parametrize("write", [add_in_place, add_then_replace])
@pytest.mark.parametrize("runner", [run, simulate])
def test_a_large_weight_that_is_first_written_after_the_best_step(runner, write):
    model = Taught(1500)
    assert_teachers(runner(best_at_step_3(model, [4], write=write), 2), model, 0, 1)


def test_a_weight_that_is_given_the_values_of_another_states_after_the_best_step():
    def step(states, batch):
        first, metrics = ddpfn.train_step(mse)(states[0], batch)
        if first.step == 3:
            states[1].params["teacher.weight"].copy_(first.params["teacher.weight"])
        return [first, states[1]], metrics | {"score": ddpfn.Max(first.step)}

    other = Taught(1500)
    other.teacher.weight.add_(1)
    start = ddpfn.with_state([state_of(Taught(1500)), state_of(other)])
    feed = ddpfn.with_sharded_sampler(DATA, 24, epochs=3)
    best = ddpfn.with_best_state("score", mode="min")
    result = run(ddpfn.compose(step, start, feed, best), 2)
    close(result.best_state[1].params["teacher.weight"], other.teacher.weight, 0)
    close(*(state.params["teacher.weight"] for state in result.state), 0)
