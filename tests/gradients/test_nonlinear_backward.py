"""A backward that clips a gradient must start from the true count, and not from a guess."""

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
    training,
)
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


class Clipped(torch.nn.Module):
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


@pytest.mark.parametrize("slices", [1, 2])
def test_where_every_rank_has_the_whole_batch(slices):
    (model, data), loss = sequences(LENGTHS), clipping(by_hook, 1e-3)
    step = training(model, data, 8, ddpfn.with_no_sync(slices), loss=loss, replicate=True)
    assert_matches(simulate(step, 3).state, plain(model, batches_of(data, 8), loss))


def test_a_parameter_that_is_never_used_does_not_prolong_the_search():
    def calls_of_the_loss(model):
        with mock.patch.object(F, "cross_entropy", wraps=F.cross_entropy) as entropy:
            simulate(training(model, data, 8, loss=clipping(lambda x, _: x, 0)), 2)
        return entropy.call_count

    model, data = sequences(LENGTHS)
    assert calls_of_the_loss(model) == calls_of_the_loss(model.append(torch.nn.Linear(2, 2)))


def test_under_fsdp():
    model, data = mlp(Clipped()), rows(23)
    result = run(training(model, data, 7, ddpfn.wrap_with(per_block)), 2)
    assert_matches(result.state, plain(model, batches_of(data, 7)))


def test_behind_a_layer_that_starts_at_zero():
    (model, data), loss = sequences(LENGTHS), clipping(by_hook, 1e-5)
    torch.nn.init.zeros_(model[1].weight)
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
