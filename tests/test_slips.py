"""Code that is unusual or slightly wrong gives the plain result, or a message."""

import collections
import math

import numpy as np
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
    sgd,
    state_of,
    training,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import ddpfn
from ddpfn import Gather, Mean, Sum
from ddpfn.testing import assert_equivalent, simulate

both_engines = pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])


def validating(fn, data):
    return ddpfn.with_validation(ddpfn.with_sharded_sampler(data, 6)(ddpfn.eval_step(fn)))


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


def test_a_sum_over_gathered_rows_and_a_count_from_the_collate_fn_are_warned_of():
    def gathered(model, batch):
        return Sum(ddpfn.all_gather(model(batch[0])).square().sum())

    with pytest.warns(UserWarning, match="same Sum"):
        simulate(training(mlp(), rows(4), 4, loss=gathered), 2)

    def collate(samples):
        return {"x": torch.stack([x for x, _ in samples]), "n": len(samples)}

    def counted(model, batch):
        return Mean(model(batch["x"]).sum(), batch["n"])

    step = training(mlp(), rows(4), 4, ddpfn.with_no_sync(2), loss=counted, collate_fn=collate)
    with pytest.warns(UserWarning, match=r"count equals batch\['n'\]"):
        simulate(step, 1)


def test_an_error_in_a_slice_says_that_it_was_one():
    step = training(mlp(), rows(5), 5, ddpfn.with_no_sync(2), loss=lambda model, batch: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="3 of this rank's 5 rows"):
        simulate(step, 1)


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_list_of_rows_as_long_as_each_row(rebuilt):
    def loss(model, batch):
        return model(torch.stack(batch)).square().mean()

    def rebuilding(step):
        return lambda state, batch: step(state, [row + 0 for row in batch] if rebuilt else batch)

    model, data = mlp(), rows(14).tensors[0]
    step = training(model, data, 7, ddpfn.with_no_sync(2), rebuilding, loss=loss, collate_fn=list)
    expected = plain(model, [list(data[:7]), list(data[7:])], loss)
    assert_matches(simulate(step, 2).state, expected)
    with pytest.raises(ValueError, match="may be rows or fields"):
        ddpfn.train_step(loss)(state_of(model), list(data))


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


class Box:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("hold", [Box, Sum, lambda t: collections.deque([t]), lambda t: {t.item()}])
def test_drift_is_found_inside_any_object(hold):
    def holding(total):
        data = ddpfn.with_sharded_sampler(torch.arange(5), 5)
        return ddpfn.compose(lambda state, batch: (hold(total(batch.sum())), {}), data)

    simulate(holding(ddpfn.all_sum), 2)
    with pytest.raises(RuntimeError, match="Replicas differ"):
        simulate(holding(lambda own: own), 2)


def test_a_stream_of_objects_that_shards_itself_is_refused():
    class Boxes(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Box, range(torch.distributed.get_rank(), 8, 2))

    data = ddpfn.with_sharded_sampler(Boxes(), 4, collate_fn=list)
    with pytest.raises(RuntimeError, match="with_batches"):
        run(ddpfn.compose(lambda state, batch: (state, {}), data), 2)


def test_a_dataset_with_a_generator_of_its_own_is_warned_of():
    class Noisy(list):
        def __getitem__(self, index):
            return self.rng.random()

    data = Noisy(range(4))
    data.rng = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="its own generator, rng"):
        run(ddpfn.with_sharded_sampler(data, 4)(lambda state, batch: (state, {})), 2)


def test_a_setting_behind_a_closure_is_not_ignored():
    def hiding(transform):
        inner = transform(lambda state, batch: (state, {}))
        return ddpfn.with_sharded_sampler([1, 2], 2)(lambda state, batch: inner(state, batch))

    with pytest.raises(ValueError, match="hidden inside"):
        simulate(hiding(ddpfn.with_virtual_ranks(2)), 2)
    with pytest.raises(ValueError, match="would do nothing"):
        simulate(hiding(ddpfn.with_no_sync(2)), 2)


@pytest.mark.parametrize("order", [1, -1])
def test_a_skip_counts_once_on_either_side_of_allreduce(order):
    (data := rows(7)).tensors[0][0] = math.nan
    both = [ddpfn.with_skip_nonfinite(), ddpfn.with_allreduce_metrics()][::order]
    assert simulate(training(mlp(), data, 4, *both), 3).metrics["skipped"] == 1


def test_a_global_metric_that_a_closure_replaces():
    inner = ddpfn.with_allreduce_metrics()(lambda state, batch: (state, {"n": Sum(len(batch))}))

    def replacing(new):
        def step(state, batch):
            return state, {"n": Sum(new(inner(state, batch)[1]["n"].compute(), batch))}

        return simulate(ddpfn.with_sharded_sampler(range(7), 7)(step), 3).metrics["n"]

    assert replacing(lambda total, batch: 2 * total) == 14
    with pytest.raises(ValueError, match="was global"):
        replacing(lambda total, batch: len(batch))


def test_a_subclass_of_mean_and_a_metric_made_of_metrics_survive_a_resume(tmp_path):
    class Perplexity(Mean):
        def compute(self):
            return math.exp(super().compute())

    class Median:
        def __init__(self, rows):
            self.rows = rows

        def merge(self, other):
            return Median(self.rows.merge(other.rows))

        def compute(self):
            return self.rows.compute().median().item()

    def step(state, batch):
        return state, {"perplexity": Perplexity.of(batch), "median": Median(Gather(batch))}

    for steps in (1, 3):
        data = ddpfn.with_sharded_sampler(torch.arange(7.0), 3, steps=steps)
        result = simulate(ddpfn.compose(step, data, ddpfn.with_checkpoints(tmp_path, every=1)), 2)
    assert result.metrics == {"perplexity": math.exp(3), "median": 3}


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


def test_assert_equivalent_checks_the_validation_too():
    def weighted(model, batch):
        labels = (batch[1][:, 0] > 0).long()
        return F.cross_entropy(model(batch[0]), labels, torch.tensor([1.0, 9.0]).double())

    with pytest.raises(AssertionError, match=r"(?s)In with_validation.*masked or weighted"):
        assert_equivalent(training(mlp(), rows(7), 4, validating(weighted, rows(11))))


def test_a_metric_that_is_no_loss_needs_its_direction():
    with pytest.raises(ValueError, match='mode="min" or "max"'):
        ddpfn.with_best_state("val_accuracy")


@every_transport
def test_a_collective_in_the_loss_of_only_one_rank(runner):
    def loss(model, batch):
        return mse(model, batch) * (ddpfn.all_sum(1) if ddpfn.rank() else 1)

    with pytest.raises(RuntimeError, match=r"(?s)Ranks disagree.*rank 1: all_sum"):
        runner(training(mlp(), rows(4), 4, loss=loss), 2)


def test_a_leaf_that_was_cut_by_chance_is_named():
    def loss(model, batch):
        return (model(batch["x"]) * batch["class weights"][None].expand(-1, 2)).view(-1, 4).mean()

    batch = {"x": rows(2)[:][0], "class weights": torch.ones(2)}
    with pytest.raises(RuntimeError) as caught:
        ddpfn.with_no_sync(2)(ddpfn.train_step(loss))(state_of(mlp()), batch)
    assert "batch['class weights']" in (note := caught.value.__notes__[0]) and "with_rows" in note
