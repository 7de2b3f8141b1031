"""Tests to copy. Put in your own model, loss and a few rows of data, and run pytest."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ddpfn
from ddpfn.testing import assert_equivalent, assert_pure, simulate


def loss_fn(model, batch):
    tokens, targets = batch
    return F.cross_entropy(model(tokens).transpose(1, 2), targets)


@pytest.fixture
def state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))
    return ddpfn.TrainState.create(model, torch.optim.AdamW(model.parameters(), lr=0.05))


@pytest.fixture
def data():
    """An awkward size, and rows of different lengths: even data hides most faults."""
    tokens = torch.randint(20, (23, 12), generator=torch.Generator().manual_seed(0))
    padding = torch.arange(12) > torch.arange(23)[:, None] % 12
    return torch.utils.data.TensorDataset(tokens, tokens.masked_fill(padding, -100))


def training(loss_fn, state, data):
    return ddpfn.compose(
        ddpfn.train_step(loss_fn, max_grad_norm=1.0),
        ddpfn.with_state(state),
        ddpfn.with_sharded_sampler(data, batch_size=11, epochs=3),
        ddpfn.with_no_sync(2),
    )


def test_the_step_is_pure(state, data):
    assert_pure(ddpfn.train_step(loss_fn), state, data[:5])


def test_any_world_size_gives_one_answer(state, data):
    assert_equivalent(training(loss_fn, state, data), world_sizes=(2, 3, 8))


def test_it_learns_with_one_reduction_an_update(state, data):
    result = simulate(training(loss_fn, state, data), world_size=4)
    assert result.epochs[-1]["loss"] < result.epochs[0]["loss"]
    assert sum(c.kind == "gradients" for c in result.collectives) == result.state.step


def test_what_a_fault_looks_like(state, data):
    def forgetting_the_other_ranks(step):
        def counting(state, batch):
            state, metrics = step(state, batch)
            return state.replace(extras={"rows": len(batch[0])}), metrics

        return counting

    train = ddpfn.compose(training(loss_fn, state, data), forgetting_the_other_ranks)
    with pytest.raises(AssertionError, match="missing all_sum"):
        assert_equivalent(train)
