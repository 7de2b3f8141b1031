"""Check, on a sample of the first gradients, what a wrapper really does to them."""

import enum

import torch
from torch import Tensor

from ddpfn.core import context

# Loose enough for gradients compressed to bfloat16, and far from the other readings.
_TOLERANCE = 0.05


class Reduction(enum.Enum):
    MEAN = "every rank gets the mean"
    SUM = "every rank gets the sum"
    OWNER = "one rank gets the mean of each parameter"


def classify(
    local: dict[str, Tensor],
    reduced: dict[str, Tensor],
    owned: set[str],
    run: context.Run,
    wrapper: str,
) -> tuple[Reduction, bool]:
    """How the samples of `local` became `reduced`, and whether this step was enough to tell.

    With a sharded optimizer, only the gradients that this rank has `owned` need be right.
    """
    mine = {name: values for name, values in reduced.items() if name in owned}
    ranks = run.group.gather_objects("checking the wrapper", (local, reduced, mine))
    like = {name: values for pair in ranks for side in pair for name, values in side.items()}
    if not like:
        return Reduction.MEAN, False
    before, after, owners = (
        torch.stack([torch.cat([p[i].get(n, v * 0) for n, v in like.items()]) for p in ranks])
        for i in range(3)
    )
    mean, size = before.mean(0), before.norm(dim=1).mean()
    if not (size > 0 and before.isfinite().all() and after.isfinite().all()):
        return Reduction.MEAN, False
    decisive = bool((before - before[0]).norm() > _TOLERANCE * size)
    readings = {Reduction.OWNER: owners.sum(0)}
    if (after - after[0]).norm() <= 1e-4 * size:
        readings = {Reduction.MEAN: after[0], Reduction.SUM: after[0] / len(ranks)}
    best = min(readings, key=lambda reading: float((readings[reading] - mean).norm()))
    if (readings[best] - mean).norm() <= _TOLERANCE * size:
        return best, decisive
    if best is Reduction.OWNER:
        raise RuntimeError(
            f"wrap_with: {wrapper} did not reduce the gradients: after backward, ranks still have "
            "different ones. Reduce them in a backward hook, or in a finish_grad_sync() method, "
            "which ddpfn calls after backward. Without wrap_with, ddpfn reduces them itself."
        )
    run.warn_once(
        f"wrap_with: {wrapper} gives neither the mean nor the sum of the ranks' gradients, so the "
        "result will differ from that of one process. Its gradients are used as a mean."
    )
    return Reduction.MEAN, True
