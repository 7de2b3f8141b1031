"""A loss across rows that calls `torch.autograd.grad` itself, as for a gradient penalty."""

import pytest
import torch
from support import assert_matches, batches_of, mlp, plain, rows, run, training
from torch.nn import functional as F

import ddpfn
from ddpfn.testing import simulate


def matching(out, targets):
    return F.cross_entropy(out @ targets.T, torch.arange(len(out)))


def penalised(model, batch):
    out = model(x := batch[0].clone().requires_grad_())
    [grad] = torch.autograd.grad(out.sum(), x, create_graph=True)
    return matching(out, batch[1]) + (grad.norm(dim=1) - 1).square().mean()


def adversarial(model, batch):
    x = batch[0].clone().requires_grad_()
    [grad] = torch.autograd.grad(matching(model(x), batch[1]), x)
    return matching(model(batch[0] + 0.3 * grad.sign()), batch[1])


def flat(model, batch):
    loss = matching(model(batch[0]), batch[1])
    grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + 0.1 * sum(grad.square().sum() for grad in grads)


def now_and_then(model, batch):
    """The audit of step 5 sees no penalty, and by step 6 the penalty is no longer new."""
    is_due = batch[2][0] // 8 % 3 == 2
    return penalised(model, batch) if is_due else matching(model(batch[0]), batch[1])


def functional_now_and_then(model, batch):
    loss = matching(model(batch[0]), batch[1])
    if batch[2][0] // 8 % 3 != 2:
        return loss
    return loss + torch.func.grad(lambda x: model(x).sum())(batch[0]).square().mean()


def gathered(model, batch):
    x, targets = batch[0].clone().requires_grad_(), ddpfn.all_gather(batch[1])
    [grad] = torch.autograd.grad(matching(ddpfn.all_gather(model(x)), targets), x)
    return matching(ddpfn.all_gather(model(batch[0] + grad)), targets)


@pytest.mark.parametrize(("world", "slices"), [(3, 1), (2, 2), (1, 2)])
@pytest.mark.parametrize(
    "loss", [penalised, adversarial, flat, now_and_then, functional_now_and_then, gathered]
)
def test_it_is_exact(loss, world, slices):
    model, data = mlp(), rows(56)
    data.tensors = (*data.tensors, torch.arange(56))
    result = simulate(training(model, data, 8, ddpfn.with_no_sync(slices), loss=loss), world)
    assert_matches(result.state, plain(model, batches_of(data, 8), loss))


def test_on_real_ranks():
    model, data = mlp(), rows(23)
    result = run(training(model, data, 8, loss=penalised), 2)
    assert_matches(result.state, plain(model, batches_of(data, 8), penalised))


def test_a_module_that_it_does_not_differentiate_is_still_split(capsys):
    model, data = torch.nn.Sequential(mlp(), torch.nn.PReLU()).double(), rows(24)

    def loss(model, batch):
        features = model[0](batch[0])
        out = model[1](features)
        [grad] = torch.autograd.grad(out.sum(), features, create_graph=True)
        return matching(out, batch[1]) + grad.square().mean()

    result = run(training(model, data, 8, loss=loss), 2, progress=True)
    assert_matches(result.state, plain(model, batches_of(data, 8), loss))
    assert "the ranks split only the calls of 0." in capsys.readouterr().err
