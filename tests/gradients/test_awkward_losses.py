"""Losses and models that are awkward to split, and mistakes in them that are noticed."""

import math

import pytest
import torch
from support import (
    assert_matches,
    batches_of,
    close,
    every_transport,
    mlp,
    mse,
    plain,
    rows,
    run,
    state_of,
    training,
    validating,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import ddpfn
from ddpfn import Mean, Sum
from ddpfn.testing import simulate

both_engines = pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])


class Merging(nn.Linear):
    """It folds an adapter into its weight for evaluation, as loralib's layers do."""

    def __init__(self):
        super().__init__(4, 2, dtype=torch.float64)
        self.adapter, self.merged = nn.Parameter(torch.randn(2, 4).double()), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight + self.adapter * (not self.merged), self.bias)


@both_engines
def test_a_model_with_its_own_train_method_survives_validation(wrap):
    model, data = Merging(), rows(11)
    result = run(training(model, data, 4, validating(mse, data), *wrap, epochs=3), 2)
    assert_matches(result.state, expected := plain(model, batches_of(data, 4, 3)))
    close(result.metrics["val_loss"], mse(expected, data[:]).item())
    ddpfn.testing.assert_pure(ddpfn.eval_step(mse), result.state, data[:])


@every_transport
def test_the_model_from_outside_is_refused_in_one_term_and_in_evaluation(runner):
    net, data = mlp(), rows(7)

    def penalised(model, batch):
        return mse(model, batch) + net[0].weight.square().sum()

    def against_the_start(model, batch):
        return mse(model, batch) + (model[0].weight - net[0].weight.detach()).square().sum()

    with pytest.raises(ValueError, match="first argument"):
        runner(training(net, data, 4, loss=penalised), 2)
    with pytest.raises(ValueError, match="variable 'net'"):
        runner(training(net, data, 4, validating(lambda model, batch: mse(net, batch), data)), 2)
    step = training(net, data, 4, validating(against_the_start, data), loss=against_the_start)
    assert_matches(runner(step, 2).state, plain(net, batches_of(data, 4), against_the_start))


def test_a_lambda_in_a_list_follows_the_model():
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(1)
            self.inner = mlp()
            self.operations = [lambda x: self.inner(x)]

        def forward(self, x):
            return self.operations[0](x)

    model, data = Listed(), rows(7)
    state = run(training(model, data, 4), 2).state
    assert_matches(
        ddpfn.TrainState.create(state.to_module().inner), plain(model.inner, batches_of(data, 4))
    )


@pytest.mark.parametrize(
    ("slip", "text"),
    [
        (lambda model, loss: loss.backward(retain_graph=True), r"called backward\(\)"),
        (lambda model, loss: model[0].requires_grad_(False), "changed requires_grad"),
    ],
)
def test_what_a_loss_must_leave_to_the_step(slip, text):
    def loss(model, batch):
        slip(model, value := mse(model, batch))
        return value

    state, batch = state_of(model := mlp()), rows(3)[:]
    with pytest.raises(RuntimeError, match=text):
        ddpfn.train_step(loss)(state, batch)
    assert_matches(ddpfn.train_step(mse)(state, batch)[0], plain(model, [batch]))


@both_engines
def test_a_loss_may_pop_from_its_batch_or_be_a_constant_zero(wrap):
    def loss(model, batch):
        if (targets := batch.pop("y")).isnan().all():
            return torch.tensor(0.0, requires_grad=True)
        return F.mse_loss(model(batch["x"]), targets)

    model, data = mlp(), rows(10)
    data.tensors[1][3:6] = math.nan
    named = torch.utils.data.StackDataset(x=data.tensors[0], y=data.tensors[1])
    state = run(training(model, named, 3, ddpfn.with_no_sync(2), *wrap, loss=loss), 2).state
    batches = [{"x": x, "y": y} for x, y in batches_of(data, 3)]
    assert_matches(state, plain(model, batches, loss))


def masked(loss):
    def whole(model, batch):
        mean = loss(model, batch)
        return mean.total / mean.count

    return whole


@both_engines
@pytest.mark.parametrize(("world", "micro"), [(1, 2), (2, 1)])
def test_a_head_that_only_masked_rows_reach_gets_a_zero_gradient(wrap, world, micro):
    def loss(model, batch):
        outputs = torch.stack([model[head](x) for x, head in zip(batch[0], batch[2], strict=True)])
        return Mean.of((outputs - batch[1]).square(), batch[3])

    model = nn.ModuleList([mlp(), mlp()])
    heads, kept = torch.tensor([0, 1, 0, 1, 0, 0, 1, 1]), torch.arange(8) < 6
    data = TensorDataset(*rows(8).tensors, heads, kept)
    state = run(training(model, data, 4, ddpfn.with_no_sync(micro), *wrap, loss=loss), world).state
    assert_matches(state, plain(model, batches_of(data, 4), masked(loss)))


@both_engines
def test_a_nan_share_that_counts_nothing_still_serves_a_collective(wrap):
    def loss(model, batch):
        out = model(batch[0])
        errors = (out - ddpfn.all_gather(out).mean(0) - batch[1])[batch[2]].square()
        return Mean(errors.mean() * errors.numel(), errors.numel())

    model, data = mlp(), TensorDataset(*rows(8).tensors, torch.arange(8) % 4 < 2)
    state = run(training(model, data, 4, *wrap, loss=loss), 2).state
    assert_matches(state, plain(model, batches_of(data, 4), masked(loss)))


def test_reentrant_checkpointing_after_a_first_share_that_counts_nothing():
    def loss(model, batch):
        out = checkpoint(model[2], model[:2](batch[0]), use_reentrant=True)
        return Mean.of((out - batch[1]).square(), batch[2])

    model, data = mlp(), TensorDataset(*rows(8).tensors, torch.tensor([1, 1, 0, 0, 1, 1, 1, 1]) > 0)
    state = run(training(model, data, 4, loss=loss), 2).state
    assert_matches(state, plain(model, batches_of(data, 4), masked(loss)))


@both_engines
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_empty_rank_follows_the_others_backward(wrap, reentrant):
    def loss(model, batch):
        out = checkpoint(model[1:], model[0](batch[0]), use_reentrant=reentrant)
        ddpfn.all_gather(out)  # As for a metric: no gradient comes back through it.
        return F.mse_loss(out, batch[1])

    model, data = mlp(nn.BatchNorm1d(6)), rows(9)
    state = run(training(model, data, 7, ddpfn.with_sync_batchnorm(), *wrap, loss=loss), 3).state
    assert_matches(state, plain(model, batches_of(data, 7), loss))


def test_a_sum_over_gathered_rows_and_a_count_from_the_collate_fn():
    def gathered(model, batch):
        return Sum(ddpfn.all_gather(model(batch[0])).square().sum())

    model, data = mlp(), rows(4)
    expected = plain(model, [data[:]], lambda *given: gathered(*given).total)
    assert_matches(simulate(training(model, data, 4, loss=gathered), 2).state, expected)

    def collate(samples):
        return {"x": torch.stack([x for x, _ in samples]), "n": len(samples)}

    def counted(model, batch):
        return Mean(model(batch["x"]).sum(), batch["n"])

    step = training(model, data, 4, ddpfn.with_no_sync(2), loss=counted, collate_fn=collate)
    for world in (1, 2):
        assert_matches(
            simulate(step, world).state, plain(model, [collate(list(data))], masked(counted))
        )


@every_transport
def test_a_collective_in_the_loss_of_only_one_rank(runner):
    def loss(model, batch):
        return mse(model, batch) * (ddpfn.all_sum(1) if ddpfn.rank() else 1)

    with pytest.raises(RuntimeError, match=r"(?s)Ranks disagree.*rank 1: all_sum"):
        runner(training(mlp(), rows(4), 4, loss=loss), 2)
