"""One call is one update on the global batch, however it is split."""

import copy
import itertools
import random

import pytest
import torch
from support import (
    F64,
    adamw,
    assert_matches,
    batches_of,
    close,
    contrastive,
    every_transport,
    functional_step,
    mlp,
    mse,
    plain,
    rows,
    run,
    sequences,
    sgd,
    state_of,
    token_loss,
    token_mean,
    training,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import TensorDataset

import ddpfn
from ddpfn.testing import simulate

bare_and_ddp = pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])


@every_transport
@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_ragged_batches_give_the_plain_parameters(runner, world):
    model, data, losses = mlp(), rows(41), []
    expected = plain(model, batches_of(data, 12), losses=losses)
    for micro in range(1, 6):
        result = runner(training(model, data, 12, ddpfn.with_no_sync(micro)), world)
        assert_matches(result.state, expected)
        assert [row["loss"] for row in result.history] == pytest.approx(losses, abs=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_any_rows_batch_size_micro_batches_and_world_size(seed):
    draw = random.Random(seed)
    count, size, micro = draw.randint(1, 40), draw.randint(1, 20), draw.randint(1, 6)
    model, data, clip = mlp(), rows(count), draw.choice([None, 0.3])
    step = training(model, data, size, ddpfn.with_no_sync(micro), epochs=2, clip=clip)
    expected = plain(model, batches_of(data, size, 2), clip=clip)
    assert_matches(simulate(step, seed % 8 + 1).state, expected)


@bare_and_ddp
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_fewer_rows_than_ranks_or_micro_batches(wrap, backend):
    def loss(model, batch):
        assert len(batch[0])
        return mse(model, batch)

    model, data = mlp(), rows(2)
    step = training(model, data, 2, ddpfn.with_no_sync(5), *wrap, loss=loss, epochs=2)
    assert_matches(run(step, 3, backend=backend).state, plain(model, batches_of(data, 2, 2)))


@every_transport
@pytest.mark.parametrize(("world", "micro"), [(2, 1), (3, 2), (4, 4)])
def test_tokens_are_weighted_globally_and_a_masked_batch_moves_nothing(runner, world, micro):
    model, data = sequences([0, 40, 3, 17, 1, 29, 8, 2] + [0] * 8 + [0, 0, 0, 0, 5, 0, 0, 9])
    result = runner(training(model, data, 8, ddpfn.with_no_sync(micro), loss=token_loss), world)
    assert_matches(result.state, plain(model, [data[:8], data[16:]], token_mean))
    assert result.metrics["loss"] > 0


@pytest.mark.parametrize("micro", [1, 4])
def test_masked_shares_under_ddp(micro):
    model, data = sequences([0, 0, 0, 0, 5, 0, 40, 9] + [0] * 8 + [3] * 5)
    step = training(
        model, data, 8, ddpfn.with_no_sync(micro), ddpfn.wrap_with(DDP), loss=token_loss
    )
    assert_matches(run(step, 2).state, plain(model, [data[:8], data[16:]], token_mean))


@every_transport
def test_a_sum_is_not_divided(runner):
    def total(model, batch):
        return (model(batch[0]) - batch[1]).square().sum() / 20

    model, data = mlp(), rows(11)
    step = training(model, data, 7, ddpfn.with_no_sync(2), loss=lambda *a: ddpfn.Sum(total(*a)))
    assert_matches(runner(step, 3).state, plain(model, batches_of(data, 7), total))


@every_transport
def test_two_terms_with_different_counts(runner):
    def terms(model, batch):
        logits = model(batch[0])
        tokens = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten(), reduction="sum")
        return tokens, logits.mean((1, 2)).square().sum()

    def step(state, batch):
        tokens, count = ddpfn.all_sum(((batch[1] != -100).sum(), len(batch[1])))

        def loss(model, part):
            a, b = terms(model, part)
            return ddpfn.Sum(a / tokens.clamp(min=1) + b / count)

        return ddpfn.train_step(loss)(state, batch)

    def whole(model, batch):
        a, b = terms(model, batch)
        return a / (batch[1] != -100).sum() + b / len(batch[1])

    model, data = sequences([0, 40, 3, 17, 1, 29, 8, 2, 6])
    data_and_state = ddpfn.with_sharded_sampler(data, 7), ddpfn.with_state(state_of(model))
    result = runner(ddpfn.compose(step, ddpfn.with_no_sync(2), *data_and_state), 3)
    assert_matches(result.state, plain(model, batches_of(data, 7), whole))
    with pytest.raises(TypeError, match="Two terms with different counts"):
        ddpfn.Mean(1.0, 2) + ddpfn.Mean(1.0, 3)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = nn.Embedding(7, 4, sparse=True)
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.first = self.again = nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.unused, self.rare = nn.Linear(4, 4), nn.Linear(4, 4)

    def loss(self, batch):
        ids, targets = batch
        x = self.frozen(self.again(self.first(self.embed(ids) + self.sparse(ids)).tanh()))
        if (ids == 0).any():
            x = torch.where((ids == 0)[:, None], self.rare(x), x)
        return F.cross_entropy(self.head(x), targets)


def awkward():
    ids = torch.tensor([1, 2, 3, 4, 0, 5, 6, 1, 2, 3, 0])
    return Awkward().double(), TensorDataset(ids, ids.roll(1))


@every_transport
def test_tied_shared_sparse_frozen_and_unused_weights(runner):
    model, data = awkward()
    before = copy.deepcopy(model.state_dict())
    result = runner(training(model, data, 5, ddpfn.with_no_sync(2), loss=Awkward.loss), 3)
    assert_matches(result.state, plain(model, batches_of(data, 5), Awkward.loss))
    trained = result.state.to_module()
    assert type(trained) is Awkward and trained.head.weight is trained.embed.weight
    assert trained.first is trained.again and not trained.frozen.weight.requires_grad
    close(model.state_dict(), before, 0)


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}], ids=str)
def test_the_same_weights_under_ddp(options):
    model, data = awkward()
    wrap = ddpfn.wrap_with(DDP, **options)
    result = run(training(model, data, 5, ddpfn.with_no_sync(2), wrap, loss=Awkward.loss), 3)
    assert_matches(result.state, plain(model, batches_of(data, 5), Awkward.loss))


@every_transport
def test_channels_last_weights_with_a_fused_optimizer(runner):
    def fused(params):
        return torch.optim.SGD(params, lr=0.1, momentum=0.9, fused=True)

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2)).double()
    model = model.to(memory_format=torch.channels_last)
    data = TensorDataset(torch.randn(9, 3, 4, 4, dtype=F64), torch.randn(9, 2, dtype=F64))
    result = runner(training(model, data, 4, optimizer=fused), 2)
    assert_matches(result.state, plain(model, batches_of(data, 4)))


@every_transport
def test_gradients_larger_than_a_bucket_or_a_slot(runner):
    model = nn.Sequential(nn.Linear(4, 700), nn.Tanh(), nn.Linear(700, 801), nn.Linear(801, 2))
    model, data = model.double(), rows(7)
    expected = plain(model, batches_of(data, 5), clip=0.1)
    for world in (1, 2, 3):
        assert_matches(runner(training(model, data, 5, clip=0.1), world).state, expected)
    alone = training(model, data, 5, ddpfn.with_virtual_ranks(1), clip=0.1)
    assert_matches(runner(alone, 1).state, expected)


@every_transport
@pytest.mark.parametrize("world", [2, 3])
def test_a_loss_on_gathered_rows_even_with_a_rank_left_empty(runner, world):
    model, data = mlp(), rows(9)
    expected = plain(model, batches_of(data, 7), lambda *a: contrastive(*a, gather=lambda t: t))
    assert_matches(runner(training(model, data, 7, loss=contrastive), world).state, expected)


def test_a_loss_on_gathered_rows_under_ddp_and_under_accumulation():
    model, data = mlp(), rows(9)
    expected = plain(model, batches_of(data, 7), lambda *a: contrastive(*a, gather=lambda t: t))
    result = run(training(model, data, 7, ddpfn.wrap_with(DDP), loss=contrastive), 3)
    assert_matches(result.state, expected)
    result = run(training(model, data, 7, ddpfn.with_no_sync(2), loss=contrastive), 2)
    assert_matches(result.state, expected)


def test_batchnorm_with_local_statistics_keeps_buffers_equal():
    def step(state, batch):
        state, metrics = ddpfn.train_step(mse)(state, batch)
        both = ddpfn.all_gather(state.buffers["1.running_var"][None])
        assert torch.equal(both[0], both[1])
        return state, metrics

    parts = (
        ddpfn.with_state(state_of(mlp(nn.BatchNorm1d(6)))),
        ddpfn.with_sharded_sampler(rows(23), 8),
    )
    result = run(ddpfn.compose(step, *parts, ddpfn.with_local_statistics()), 2)
    assert result.state.buffers["1.num_batches_tracked"] == 3


@pytest.mark.parametrize("more", [[], [ddpfn.with_virtual_ranks(4)]], ids=["ranks", "virtual"])
def test_batchnorm_takes_the_global_batch_unasked(more):
    model, data = mlp(nn.BatchNorm1d(6)), rows(18)
    assert_matches(run(training(model, data, 8, *more), 3).state, plain(model, batches_of(data, 8)))


def test_batchnorm_under_with_no_sync_stops_unless_it_is_frozen_or_local():
    def by_slices(model, batch):
        return sum(mse(model, half) for half in zip(*(t.chunk(2) for t in batch), strict=True)) / 2

    model, data, sliced = mlp(nn.BatchNorm1d(6)), rows(16), ddpfn.with_no_sync(2)
    with pytest.raises(ddpfn.SplitError, match=r"remove with_no_sync.*with_local_statistics"):
        simulate(training(model, data, 8, sliced), 2)
    local = simulate(training(model, data, 8, sliced, ddpfn.with_local_statistics()), 1).state
    assert_matches(local, plain(model, batches_of(data, 8), by_slices))
    model[1].eval()
    frozen = simulate(training(model, data, 8, sliced), 2).state
    assert_matches(frozen, plain(model, batches_of(data, 8)))


@every_transport
@pytest.mark.parametrize("momentum", [0.1, None])
def test_sync_batchnorm_gives_the_plain_run(runner, momentum):
    model, data = mlp(nn.BatchNorm1d(6, momentum=momentum)), rows(16)
    result = runner(training(model, data, 7, ddpfn.with_sync_batchnorm()), 3)
    assert_matches(result.state, plain(model, batches_of(data, 7)))


def test_sync_batchnorm_under_ddp_and_under_accumulation():
    model, data, sync = mlp(nn.BatchNorm1d(6)), rows(16), ddpfn.with_sync_batchnorm()
    result = run(training(model, data, 7, sync, ddpfn.wrap_with(DDP)), 3)
    assert_matches(result.state, plain(model, batches_of(data, 7)))
    with pytest.raises(ValueError, match="needs all rows"):
        run(training(model, data, 7, sync, ddpfn.with_no_sync(2)), 2)


@every_transport
def test_a_nan_on_one_rank_is_skipped_by_all(runner):
    model, data = mlp(nn.BatchNorm1d(6)), rows(30)
    data.tensors[0][16, 0] = torch.nan
    remedies = ddpfn.with_skip_nonfinite(), ddpfn.with_sync_batchnorm()
    result = runner(training(model, data, 6, *remedies), 2)
    batches = batches_of(data, 6)
    assert_matches(result.state, plain(model, batches[:2] + batches[3:]))
    assert [row["skipped"] for row in result.history] == [0, 0, 1, 0, 0]
    assert (result.state.step, result.metrics["skipped"]) == (4, 1)
    assert result.metrics["loss"] > 0


@every_transport
def test_a_step_on_torch_func_needs_its_all_sum(runner):
    model, data = nn.Linear(4, 2, bias=False).double(), rows(9)
    parts = ddpfn.with_state({"weight": model.weight.detach()}), ddpfn.with_sharded_sampler(data, 7)
    expected = plain(model, batches_of(data, 7), optimizer=lambda p: torch.optim.SGD(p, lr=0.1))
    result = runner(ddpfn.compose(functional_step(True), *parts), 3)
    close(result.state["weight"], expected.weight.detach())
    with pytest.raises(RuntimeError, match=r"Replicas differ.*state\['weight'\]"):
        runner(ddpfn.compose(functional_step(False), *parts), 3)


def test_dropout_differs_by_rank_step_and_micro_batch_and_repeats():
    def loss(model, batch):
        mask = F.dropout(torch.ones(len(batch[0]), 64))
        return mse(model, batch), {"masks": ddpfn.Gather(mask)}

    data = TensorDataset(torch.ones(8, 4, dtype=F64), torch.ones(8, 2, dtype=F64))
    step = training(mlp(), data, 4, ddpfn.with_no_sync(2), loss=loss)
    first, *others = (runner(step, 2).metrics["masks"] for runner in (run, run, simulate))
    assert len(first.unique(dim=0)) == 8
    close(others, [first, first], 0)


def test_transforms_work_in_any_order_and_round_a_closure():
    def closure(step):
        return lambda state, batch: step(state, batch)

    model, data = mlp(), rows(9)
    expected, sizes = plain(model, batches_of(data, 8)), set()

    def loss(model, batch):
        sizes.add(len(batch[0]))
        return mse(model, batch)

    transforms = (
        *(ddpfn.with_state(state_of(model)), ddpfn.with_sharded_sampler(data, 8)),
        *(ddpfn.with_no_sync(2), ddpfn.with_allreduce_metrics(), closure),
    )
    for order in itertools.permutations(transforms):
        assert_matches(simulate(ddpfn.compose(ddpfn.train_step(loss), *order), 2).state, expected)
    assert sizes == {1, 2}


def test_one_reduction_an_update_with_four_micro_batches():
    model = mlp()
    sent = simulate(training(model, rows(24), 8, ddpfn.with_no_sync(4)), 2).collectives
    size = sum(p.nbytes for p in model.parameters())
    assert [(c.step, c.bytes) for c in sent if c.kind == "gradients"] == [
        (n, size) for n in (1, 2, 3)
    ]


def test_torch_distributed_sees_one_reduction_an_update():
    def counted(step):
        def wrapped(state, batch):
            calls, real = [], torch.distributed.all_reduce
            torch.distributed.all_reduce = lambda *a, **k: calls.append(a) or real(*a, **k)
            state, _ = step(state, batch)
            torch.distributed.all_reduce = real
            return state, {"reductions": len(calls)}

        return wrapped

    result = run(training(mlp(), rows(24), 8, ddpfn.with_no_sync(4), counted), 2, backend="gloo")
    assert result.history == [{"reductions": 1}] * 3


def test_optimizer_groups_and_a_scheduler():
    def build(model):
        groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[2].parameters()}]
        optimizer = adamw(groups)
        steps = torch.optim.lr_scheduler
        parts = [
            steps.LinearLR(optimizer, 0.1, total_iters=2),
            steps.LambdaLR(optimizer, lambda n: 0.5**n),
        ]
        return model, optimizer, steps.SequentialLR(optimizer, parts, [2])

    data, state = rows(23), ddpfn.TrainState.create(*build(model := mlp()))
    parts = ddpfn.with_state(state), ddpfn.with_sharded_sampler(data, 5)
    result = run(ddpfn.compose(ddpfn.train_step(mse), *parts), 2)
    model, optimizer, scheduler = build(model)
    for batch in batches_of(data, 5):
        optimizer.zero_grad()
        mse(model, batch).backward()
        optimizer.step()
        scheduler.step()
    assert_matches(result.state, model)


def test_ranks_whose_factories_differ_start_from_rank_zero():
    def build(seed):
        torch.manual_seed(seed)
        return mlp()

    data = rows(9)
    parts = (
        ddpfn.with_state(lambda: state_of(build(ddpfn.rank()), sgd)),
        ddpfn.with_sharded_sampler(data, 4),
    )
    result = run(ddpfn.compose(ddpfn.train_step(mse), *parts), 3)
    assert_matches(result.state, plain(build(0), batches_of(data, 4)))


class Assigning(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data = param.data - 0.1 * param.grad


def own_step(step):
    return lambda state, batch: step(state, batch)


@pytest.mark.parametrize("extra", [[], [own_step]], ids=["own", "copy"])
def test_an_optimizer_that_assigns_to_data(extra):
    model, data = mlp(), rows(11)
    state = ddpfn.testing.simulate(training(model, data, 4, *extra, optimizer=Assigning), 2).state
    assert_matches(state, plain(model, batches_of(data, 4), optimizer=Assigning))


def test_assigning_to_a_shard_is_refused_and_writing_to_it_is_exact():
    class Writing(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data -= 0.1 * param.grad

    model, data, sharded = mlp(), rows(11), ddpfn.wrap_with(fully_shard)
    with pytest.raises(RuntimeError, match=r"sharded parameter '0\.weight'.*copy_"):
        run(training(model, data, 4, sharded, optimizer=Assigning), 2)
    state = run(training(model, data, 4, sharded, optimizer=Writing), 2).state
    assert_matches(state, plain(model, batches_of(data, 4), optimizer=Writing))


class Optimistic(torch.optim.SGD):
    """It keeps the gradient itself, as it may where `zero_grad` drops it."""

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param -= 0.1 * (2 * param.grad - self.state[param].get("last", param.grad))
            self.state[param]["last"] = param.grad


def clamping_in_a_hook(params):
    def clamp(optimizer, *_):
        for param in optimizer.param_groups[0]["params"]:
            param.grad.data = param.grad.data.clamp(-0.1, 0.1)

    optimizer = torch.optim.AdamW(params, lr=0.1)
    optimizer.register_step_pre_hook(clamp)
    return optimizer


def slight(model, batch):
    return mse(model, batch) / 100


WAYS = {
    "bare": [],
    "own step": [own_step],
    "donated": [own_step, ddpfn.with_donation()],
    "virtual": [ddpfn.with_virtual_ranks(4)],
    "ddp": [ddpfn.wrap_with(DDP)],
    "ddp's views": [ddpfn.wrap_with(DDP, gradient_as_bucket_view=True)],
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("optimizer", [Optimistic, clamping_in_a_hook])
def test_an_optimizer_that_keeps_or_replaces_a_gradient(optimizer, way):
    model, data = mlp(), rows(48)
    state = run(training(model, data, 4, *WAYS[way], optimizer=optimizer), 2).state
    assert_matches(state, plain(model, batches_of(data, 4), optimizer=optimizer))


@pytest.mark.parametrize("way", ["bare", "own step", "virtual"])
@pytest.mark.parametrize("optimizer", [Optimistic, lambda p: torch.optim.AdamW(p, fused=True)])
def test_the_small_gradients_of_a_large_model_are_each_steps_own(optimizer, way):
    """Their memory is used again. In the last step of an epoch, a rank has no rows to fill it."""
    model, data = mlp(nn.Linear(6, 401), nn.Linear(401, 397), nn.Linear(397, 6)), rows(13)
    job = training(model, data, 4, *WAYS[way], optimizer=optimizer, loss=slight, epochs=2)
    expected = plain(model, batches_of(data, 4, 2), slight, optimizer=optimizer)
    assert_matches(run(job, 2).state, expected)


@pytest.mark.parametrize("how", ["in place", "assigned", "only moved"])
def test_a_loss_that_writes_to_a_parameter_is_refused(how):
    def loss(model, batch):
        bias = model[0].bias
        if how == "in place":
            bias.detach().add_(1)
        else:
            bias.data = bias.data + (how == "assigned")
        return mse(model, batch)

    model, data = mlp(), rows(11)
    step = training(model, data, 4, loss=loss)
    if how == "only moved":
        assert_matches(ddpfn.testing.simulate(step, 2).state, plain(model, batches_of(data, 4)))
    else:
        with pytest.raises(RuntimeError, match="changed a parameter in place"):
            ddpfn.testing.simulate(step, 2)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("hooked", [False, True])
def test_fused_adam_gives_the_bits_of_its_own_step(kind, hooked):
    def loss(model, batch):
        return mse(model[:3], batch) + (model[3](batch[0]).mean() if len(batch[0]) < 4 else 0)

    def halve(optimizer, *_):
        optimizer.param_groups[1]["lr"] /= 2

    model, data = mlp().append(nn.Linear(4, 1)).float(), rows(11, torch.float32)
    first = {"params": model[0].parameters(), "amsgrad": True, "betas": (0.5, 0.9), "eps": 0.1}
    second = {"params": model[2:].parameters(), "maximize": True}
    optimizer = kind([first, second], lr=0.1, weight_decay=0.3, fused=True)
    if hooked:
        optimizer.register_step_post_hook(halve)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    step = ddpfn.compose(
        ddpfn.train_step(loss),
        ddpfn.with_state(ddpfn.TrainState.create(model, optimizer, scheduler)),
        ddpfn.with_sharded_sampler(data, 4, epochs=3),
    )
    state = ddpfn.testing.simulate(step, 1).state
    for batch in batches_of(data, 4, 3):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
        scheduler.step()
    assert_matches(state, model, 0)


def test_a_step_that_drops_rows_on_one_rank_only():
    def dropping(step):
        def wrapped(state, batch):
            return step(state, [part[1:] for part in batch] if ddpfn.rank() else batch)

        return wrapped

    model, data = mlp(), rows(6)
    state = run(training(model, data, 6, dropping, epochs=3), 2).state
    assert_matches(state, plain(model, [data[[0, 1, 2, 4, 5]]] * 3))
