"""Optimizers that evaluate other weights than they train."""

import copy

import pytest
import schedulefree
import torch
from support import (
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    per_block,
    rows,
    run,
    state_of,
    training,
    validating,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn

DATA, HELD_OUT = rows(23), rows(9)


def free(params):
    return schedulefree.AdamWScheduleFree(params, lr=0.05)


def plainly(model, epochs):
    """For each epoch, the model in eval mode."""
    optimizer, models = free((model := copy.deepcopy(model)).parameters()), []
    for _ in range(epochs):
        optimizer.train()
        for batch in batches_of(DATA, 5):
            optimizer.zero_grad()
            mse(model, batch).backward()
            optimizer.step()
        optimizer.eval()
        models.append(copy.deepcopy(model))
    return models


@pytest.mark.parametrize("wrapper", [None, DDP, per_block])
def test_validation_the_best_state_and_exports_use_the_evaluation_weights(wrapper, tmp_path):
    model, wrap = mlp(), [ddpfn.wrap_with(wrapper)] if wrapper else []
    more = (
        validating(mse, HELD_OUT),
        ddpfn.with_best_state(),
        ddpfn.with_checkpoints(tmp_path, every=3),
    )
    for epochs in (1, 3):
        result = run(training(model, DATA, 5, *more, *wrap, optimizer=free, epochs=epochs), 2)
    models = plainly(model, 3)
    losses = [mse(one, HELD_OUT.tensors).item() for one in models]
    best = models[losses.index(min(losses))]
    close([epoch["val_loss"] for epoch in result.epochs], losses)
    assert_matches(result.best_state, best)
    for got, expected in (
        (result.state.to_module(), models[-1]),
        (result.best_state.to_module(), best),
        (ddpfn.load_weights(tmp_path, mlp()), models[-1]),
        (ddpfn.load_weights(tmp_path, mlp(), best=True), best),
    ):
        close(got.state_dict(), expected.state_dict())


def test_direct_calls_and_training_on_from_a_best_state():
    model = mlp()
    step = training(model, DATA, 5, ddpfn.with_best_state("loss"), optimizer=free)
    state = ddpfn.testing.simulate(step, 2).best_state
    for batch in batches_of(DATA, 5):
        state, _ = ddpfn.train_step(mse)(state, batch)
    before, expected = copy.deepcopy(state.params), plainly(model, 2)[1]
    loss = ddpfn.eval_step(mse)(state, HELD_OUT.tensors)[1]["loss"].compute()
    close(loss, mse(expected, HELD_OUT.tensors).item())
    close(state.params, before, 0)
    assert not torch.allclose(state.params["0.weight"], expected[0].weight)
    assert_matches(state_of(state.to_module(), free), expected)


def test_a_layer_that_is_frozen_between_two_runs_in_one_folder(tmp_path):
    model = mlp()
    optimizer = free((expected := copy.deepcopy(model)).parameters())
    optimizer.train()
    for epochs in (1, 2):
        for one in (model, expected):
            one[0].requires_grad_(epochs == 1)
        saves = ddpfn.with_checkpoints(tmp_path, every=3)
        step = training(model, DATA, 5, saves, optimizer=free, epochs=epochs)
        state = ddpfn.testing.simulate(step, 2).state
        for batch in batches_of(DATA, 5):
            optimizer.zero_grad()
            mse(expected, batch).backward()
            optimizer.step()
    assert_matches(state, expected)
    optimizer.eval()
    for got in (state.to_module(), state.to_module(), ddpfn.load_weights(tmp_path, mlp())):
        close(got.state_dict(), expected.state_dict())


def test_weights_that_come_without_the_optimizer_are_evaluated_as_they_are():
    state = ddpfn.testing.simulate(training(mlp(), DATA, 5, optimizer=free), 2).state
    other = mlp()
    state = state.replace(params=dict(other.state_dict()), opt_state=None)
    close(state.to_module().state_dict(), other.state_dict(), 0)
    loss = ddpfn.eval_step(mse)(state, HELD_OUT.tensors)[1]["loss"].compute()
    close(loss, mse(other, HELD_OUT.tensors).item())
