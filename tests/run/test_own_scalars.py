"""A plain scalar that a step of the user's returns is right, or the run stops."""

import pytest
import torch
from support import mlp, rows, training
from torch.nn import functional as F

import ddpfn
from ddpfn.testing import simulate

SCALARS = {
    "a sum": (lambda x: (x > 0).sum(), "Sum"),
    "a sum that is read": (lambda x: torch.ones_like(x).sum().item(), "Sum"),
    "a largest value": (lambda x: x.abs().max(), "Max"),
    "a masked mean": (lambda x: x.relu().sum() / (x > 0).sum(), "Mean"),
    "a spread": (lambda x: float(x.std()), "Gather"),
    "a summed loss": (lambda x: F.l1_loss(x, 0 * x, reduction="sum"), "Sum"),
    "a sum in percent": (lambda x: 100.0 * (x > 0).sum(), "Sum"),
    "a norm": (torch.linalg.norm, "Gather"),
    "a root of a mean": (lambda x: x.square().mean().sqrt(), "Gather"),
    "a mean of a selection": (lambda x: x[x > 0].mean(), "Mean"),
    "ignored targets": (lambda x: F.cross_entropy(x, torch.where(x[:, 0] > 0, -100, 1)), "Mean"),
}


def with_a_scalar(make):
    def transform(step):
        def reporting(state, batch):
            state, metrics = step(state, batch)
            return state, {**metrics, "mine": make(batch[0])}

        return reporting

    return transform


@pytest.mark.parametrize("name", SCALARS)
def test_a_steps_own_scalar_that_is_no_mean_by_rows_stops_the_run(name):
    make, remedy = SCALARS[name]
    with pytest.raises(ddpfn.SplitError, match=rf"metric 'mine'.*ddpfn\.{remedy}"):
        simulate(training(mlp(), rows(8), 8, with_a_scalar(make)), 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.mean(),
        lambda x: (x.sum() / len(x)).item(),
        lambda x: ddpfn.all_sum(x.sum()),
        lambda x: ddpfn.all_gather(x).max().item(),
        lambda x: 0.25,
        lambda x: x.sum() * (1 / len(x)),
        lambda x: x.square().mean(0).sum(),
        lambda x: x.square().sum(1).sqrt().mean(),
        lambda x: torch.stack([x.mean(), x.square().mean()]).sum(),
        lambda x: F.cross_entropy(x, x.argmin(1)),
        lambda x: x[x.isfinite()].mean(),
    ],
)
def test_a_steps_own_scalar_that_is_a_mean_or_global(make):
    data = rows(7)
    got = simulate(training(mlp(), data, 7, with_a_scalar(make)), 3).metrics["mine"]
    assert got == pytest.approx(float(make(data.tensors[0])), abs=1e-12)
