"""A step is pure, and a state is a value."""

import copy
import random

import numpy as np
import pytest
import torch
from support import (
    adamw,
    assert_matches,
    assert_same_bits,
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

OPTIMIZERS = [
    *(torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.ASGD),
    *(torch.optim.Adagrad, torch.optim.Adadelta, torch.optim.NAdam, torch.optim.Rprop),
    *(torch.optim.Adamax, torch.optim.RAdam, torch.optim.Adafactor),
]


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_optimizer_is_pure_and_gives_its_own_result(kind):
    def optimizer(params):
        return kind(params, lr=0.01)

    model, data = mlp(), rows(11)
    states = [state_of(model, optimizer)]
    for batch in batches_of(data, 4):
        states.append(ddpfn.train_step(mse)(states[-1], batch)[0])
    assert_same_bits(ddpfn.train_step(mse)(states[1], data[4:8])[0], states[2])
    expected = plain(model, batches_of(data, 4), optimizer=optimizer)
    assert_matches(states[-1], expected)
    assert_matches(simulate(training(model, data, 4, optimizer=optimizer), 1).state, expected)


def test_an_optimizer_that_has_already_stepped_goes_on():
    model, data = mlp(), rows(8)
    expected = plain(model, batches_of(data, 4), optimizer=adamw)
    optimizer = adamw(model.parameters())
    mse(model, data[:4]).backward()
    optimizer.step()
    state = ddpfn.TrainState.create(model, optimizer)
    assert_matches(ddpfn.train_step(mse)(state, data[4:])[0], expected)


def test_a_step_changes_nothing_of_the_callers_even_when_it_raises():
    def noisy(model, batch):
        return mse(model, batch) * (random.random() + np.random.rand())

    def failing(model, batch):
        mse(model, batch)
        raise KeyError("late")

    def generators():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    model, batch = mlp(nn.BatchNorm1d(6), nn.Dropout()), rows(5)[:]
    state, original, before = state_of(model), copy.deepcopy(model), generators()
    first, _ = ddpfn.train_step(noisy)(state, batch)
    with pytest.raises(KeyError):
        ddpfn.train_step(failing)(state, batch)
    assert_same_bits(ddpfn.train_step(noisy)(state, batch)[0], first)
    assert generators() == before
    assert_matches(state, original, 0)
    close(model.state_dict(), original.state_dict(), 0)
    assert all(p.grad is None for p in model.parameters())


def test_to_module_is_a_copy_and_the_state_is_frozen():
    state = state_of(model := mlp())
    with torch.no_grad():
        state.to_module()[0].weight.zero_()
    assert_matches(state, model, 0)
    with pytest.raises(AttributeError):
        state.step = 3
    assert state.replace(extras={"a": 1}).extras == {"a": 1} and state.extras == {}


def test_eval_step_uses_eval_mode_without_gradients_and_training_resumes():
    def look(model, batch):
        return {"training": int(model.training), "grad": int(torch.is_grad_enabled())}

    state, batch = state_of(mlp(nn.Dropout())), rows(3)[:]
    same, metrics = ddpfn.eval_step(look)(state, batch)
    assert same is state and [m.compute() for m in metrics.values()] == [0, 0]
    _, metrics = ddpfn.train_step(lambda *a: (mse(*a), look(*a)))(state, batch)
    assert metrics["training"].compute() == metrics["grad"].compute() == 1


def keeping(kept):
    def transform(step):
        def wrapped(state, batch):
            kept.append(state)
            return step(state, batch)

        return wrapped

    return transform


def test_a_run_leaves_old_states_whole_unless_they_are_donated():
    model, data, kept = mlp(), rows(12), []
    simulate(training(model, data, 4, keeping(kept)), 1)
    for count, state in enumerate(kept):
        assert_matches(state, plain(model, batches_of(data, 4)[:count]))
    step = training(model, data, 4, keeping(kept), ddpfn.with_donation())
    assert_matches(simulate(step, 1).state, plain(model, batches_of(data, 4)))
    with pytest.raises(RuntimeError, match="donated"):
        kept[-1].to_module()
    assert_matches(step.settings.state, model, 0)
    step(state := state_of(model), data[:4])
    assert_matches(state, model, 0)


def test_a_built_in_step_updates_in_place():
    def loss(model, batch):
        return mse(model, batch), {"at": ddpfn.Max(model[0].weight.data_ptr())}

    history = run(training(mlp(), rows(16), 4, loss=loss), 1).history
    assert len({row["at"] for row in history}) == 1


def test_donation_spares_tensors_that_extras_hold():
    def step(state, batch):
        return ddpfn.train_step(mse)(state.replace(extras={"old": state.params}), batch)

    model, data = mlp(), rows(12)
    parts = ddpfn.with_state(state_of(model)), ddpfn.with_sharded_sampler(data, 4)
    result = simulate(ddpfn.compose(step, ddpfn.with_donation(), *parts), 2)
    close(result.state.extras["old"], plain(model, batches_of(data, 4)[:2]).state_dict())


def test_donation_spares_a_target_network_and_its_noise_moves():
    noise = ddpfn.eval_step(lambda model, batch: {"noise": ddpfn.Max(torch.rand(1))})

    def step(state, batch):
        online, _ = ddpfn.train_step(mse)(state[0], batch)
        target = state[1].replace(params=online.params) if online.step == 2 else state[1]
        return (online, target), noise(target, batch)[1]

    model, data = mlp(), rows(16)
    start = ddpfn.with_state((state_of(model), state_of(model)))
    composed = ddpfn.compose(
        step, start, ddpfn.with_sharded_sampler(data, 4), ddpfn.with_donation()
    )
    result = simulate(composed, 2)
    assert_matches(result.state[1], plain(model, batches_of(data, 4)[:2]))
    assert len({row["noise"] for row in result.history}) == 4
