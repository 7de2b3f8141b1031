"""A backward that clips a gradient must start from the true count, and not from a guess."""

import copy
import functools
from unittest import mock

import pytest
import torch
from support import (
    RUNNERS,
    assert_matches,
    batches_of,
    contrastive,
    mlp,
    per_block,
    plain,
    rows,
    run,
    sequences,
    sgd,
    token_mean,
    training,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate

#: In the sixth batch the mean is over few tokens, so their gradients are large.
LENGTHS = [23, 9, 31, 17] * 10 + [1] * 8 + [23, 2] * 8


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, most):
        ctx.most = most
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-ctx.most, ctx.most), None


def by_hook(x, most):
    if x.requires_grad:
        x.register_hook(lambda grad: grad.clamp(-most, most))
    return x


def clipping(clip, most):
    def loss(model, batch):
        logits = model[1](clip(model[0](batch[0]), most))
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())

    return loss


class Clipped(nn.Module):
    def forward(self, x):
        return Clip.apply(x, 1e-3)


@pytest.mark.parametrize("slices", [1, 2, 4])
@pytest.mark.parametrize("most", [1e-3, 0.02], ids=["always", "once"])
@pytest.mark.parametrize("clip", [by_hook, Clip.apply], ids=["hook", "function"])
def test_a_clip_of_an_activations_gradient(clip, most, slices):
    (model, data), loss = sequences(LENGTHS), clipping(clip, most)
    step = training(model, data, 8, ddpfn.with_no_sync(slices), loss=loss)
    for world in (1, 3):
        assert_matches(simulate(step, world).state, plain(model, batches_of(data, 8), loss))


@pytest.mark.parametrize(
    "more",
    [
        [],
        [ddpfn.with_audit(False)],
        [ddpfn.wrap_with(DDP)],
        [ddpfn.wrap_with(DDP), ddpfn.with_no_sync(2)],
    ],
    ids=["plain", "no audit", "DDP", "DDP in slices"],
)
def test_on_real_ranks(more):
    (model, data), loss = sequences(LENGTHS), clipping(by_hook, 1e-3)
    result = RUNNERS["gloo"](training(model, data, 8, *more, loss=loss), 3)
    assert_matches(result.state, plain(model, batches_of(data, 8), loss))


def test_a_parameter_that_is_never_used_does_not_prolong_the_search():
    def calls_of_the_loss(model):
        with mock.patch.object(F, "cross_entropy", wraps=F.cross_entropy) as entropy:
            simulate(training(model, data, 8, loss=clipping(lambda x, _: x, 0)), 2)
        return entropy.call_count

    model, data = sequences(LENGTHS)
    assert calls_of_the_loss(model) == calls_of_the_loss(model.append(nn.Linear(2, 2)))


def test_under_fsdp():
    model, data = mlp(Clipped()), rows(23)
    result = run(training(model, data, 7, ddpfn.wrap_with(per_block)), 2)
    assert_matches(result.state, plain(model, batches_of(data, 7)))


def test_behind_a_layer_that_starts_at_zero():
    (model, data), loss = sequences(LENGTHS), clipping(by_hook, 1e-5)
    nn.init.zeros_(model[1].weight)
    result = simulate(training(model, data, 8, loss=loss), 2)
    assert_matches(result.state, plain(model, batches_of(data, 8), loss))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("clip", [by_hook, Clip.apply], ids=["hook", "function"])
def test_a_clip_that_begins_between_two_audits(clip, traced):
    model, data = sequences(LENGTHS)
    data.tensors = (*data.tensors, torch.arange(len(data)))

    def loss(model, batch):
        value = clipping(clip if batch[2][0] >= 48 else lambda x, _: x, 1e-3)(model, batch)
        return value * 2 if traced else value

    result = simulate(training(model, data, 8, loss=loss), 2)
    assert_matches(result.state, plain(model, batches_of(data, 8), loss))


def test_a_gradient_that_underflows_is_not_taken_for_a_clip():
    def loss(model, batch):
        return contrastive(model, batch, gather=lambda rows: rows) * 1e-43

    model, data = mlp(dtype=torch.float32), rows(16, torch.float32)
    result = simulate(training(model, data, 8, loss=loss), 2)
    assert_matches(result.state, plain(model, batches_of(data, 8), loss))


def test_with_a_loss_across_rows_it_stops():
    def loss(model, batch):
        return contrastive(model, batch, gather=lambda rows: by_hook(rows, 1e-3))

    with pytest.raises(ddpfn.SplitError, match="as a clip in a hook does"):
        simulate(training(mlp(), rows(16), 8, loss=loss), 2)


def test_under_fsdp_behind_a_weight_too_large_for_the_audit():
    _, data = sequences(LENGTHS[:24])
    model = nn.Sequential(nn.Embedding(10_000, 32), Clipped(), nn.Linear(32, 7)).double()
    result = run(training(model, data, 8, ddpfn.wrap_with(per_block), loss=token_mean), 2)
    assert_matches(result.state, plain(model, batches_of(data, 8), token_mean))


@pytest.mark.parametrize("slices", [1, 2])
def test_behind_a_layer_that_a_warm_up_leaves_at_zero(slices):
    (model, data), loss = sequences(LENGTHS[24:]), clipping(by_hook, 1e-5)
    nn.init.zeros_(model[1].weight)

    def warming_up(model):
        optimizer = sgd(model.parameters())
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)

    optimizer, scheduler = warming_up(wanted := copy.deepcopy(model))
    for batch in batches_of(data, 8):
        optimizer.zero_grad()
        loss(wanted, batch).backward()
        optimizer.step()
        scheduler.step()
    step = ddpfn.compose(
        ddpfn.train_step(loss),
        ddpfn.with_state(ddpfn.TrainState.create(model, *warming_up(model))),
        ddpfn.with_sharded_sampler(data, 8),
        ddpfn.with_no_sync(slices),
    )
    assert_matches(simulate(step, 2).state, wanted)


def by_norm(x, most):
    if x.requires_grad:
        x.register_hook(lambda grad: grad * (most / grad.norm().clamp(min=most)))
    return x


def with_a_spike():
    """A clip at 5 is idle in the two batches that are audited first."""
    data = rows(32)
    data.tensors[1][16:24] *= 100
    return data


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, batch: F.mse_loss(by_norm(model(batch[0]), 5), batch[1]),
        lambda model, batch: F.mse_loss(
            by_hook(ddpfn.all_gather(model(batch[0])), 5), ddpfn.all_gather(batch[1])
        ),
    ],
    ids=["by norm", "after all_gather"],
)
def test_an_idle_clip_that_depends_on_the_split_stops_ranks_and_is_exact_in_slices(loss):
    model, data = mlp(), with_a_spike()
    with pytest.raises(ddpfn.SplitError, match="a clip in its backward gives another gradient"):
        simulate(training(model, data, 8, loss=loss), 2)
    result = simulate(training(model, data, 8, ddpfn.with_no_sync(2), loss=loss), 1)
    assert_matches(result.state, plain(model, batches_of(data, 8), loss))


def test_an_idle_clip_before_all_gather_is_exact():
    def loss(model, batch):
        return F.mse_loss(*map(ddpfn.all_gather, (by_hook(model(batch[0]), 5), batch[1])))

    model, data = mlp(), with_a_spike()
    result = simulate(training(model, data, 8, loss=loss), 3)
    assert_matches(result.state, plain(model, batches_of(data, 8), loss))


@pytest.mark.parametrize("more", [[], [ddpfn.with_autocast(torch.bfloat16)]], ids=["32", "16"])
def test_rounding_does_not_make_a_clip_by_value_depend_on_the_split(more):
    model, data = mlp(nn.LayerNorm(6), Clipped(), dtype=torch.float32), rows(64, torch.float32)
    assert simulate(training(model, data, 16, *more), 2).state.step == 4


@pytest.mark.parametrize("first", [16, 32], ids=["between audits", "at an audit"])
def test_a_loss_across_rows_that_begins_to_clip_stops(first):
    def loss(model, batch):
        clip = functools.partial(by_hook, most=1e-3) if batch[2][0] >= first else lambda x: x
        return contrastive(model, batch[:2], gather=clip)

    model, data = mlp(), rows(48)
    data.tensors = (*data.tensors, torch.arange(48))
    with pytest.raises(ddpfn.SplitError, match="as a clip in a hook does") as caught:
        simulate(training(model, data, 8, loss=loss), 2)
    assert_matches(caught.value.result.state, plain(model, batches_of(data, 8)[: first // 8], loss))


def test_a_gradient_that_overflows_is_not_taken_for_a_clip():
    def loss(model, batch):
        """Its backward passes through a number near 1e30."""
        return (contrastive(model, batch, gather=lambda rows: rows) * 1e-30 + 0) * 1e30

    model, data = mlp(dtype=torch.float32), rows(16, torch.float32)
    result = simulate(training(model, data, 8, loss=loss), 2)
    wanted = plain(model, batches_of(data, 8), loss)
    torch.testing.assert_close(result.state.to_module().state_dict(), wanted.state_dict())


def test_a_hook_that_refuses_a_huge_gradient_is_no_fault_of_the_split():
    def refuse(grad):
        if grad.norm() > 100:
            raise RuntimeError("exploding gradient")

    def loss(model, batch):
        (out := model(batch[0])).register_hook(refuse)
        return F.mse_loss(out, batch[1]), {"rows": ddpfn.Max(len(out))}

    model, data = mlp(), rows(24)
    result = simulate(training(model, data, 8, loss=loss), 2)
    assert result.metrics["rows"] == 4
    assert_matches(result.state, plain(model, batches_of(data, 8)))
