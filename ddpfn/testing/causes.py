"""Find out why a step differs, by experiments on the batch where it first did."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddpfn import metrics
from ddpfn.core.context import Call, Context, Run, Usage
from ddpfn.state import walks
from ddpfn.step import Step, enter
from ddpfn.testing.trace import Frame, Mismatch, Tolerance, changes, flat, observed
from ddpfn.util import rng, tree
from ddpfn.util.cuts import even_parts

_MISSING_SUM = (
    "a missing all_sum. Ranks made different updates, each from its own rows. Take gradients "
    "from ddpfn.grad, or sum totals and counts with ddpfn.all_sum before dividing."
)
_BATCHNORM = (
    "BatchNorm, which under with_local_statistics() takes its statistics from one slice of the "
    "batch. Add with_sync_batchnorm() (without with_no_sync)."
)
_RANDOM = (
    "random numbers from NumPy, from Python or of a kind that this test cannot hold still, which "
    "may hide another cause. Draw them with torch.rand or torch.randn, or switch them off here."
)
_MASK = (
    "a mean over an uncounted mask. The loss divides by a count that ddpfn could not see, as it "
    "cannot before a sum, or in TorchScript. Return Mean.of(losses, mask) or "
    "Mean(total, count), with a total that is a sum and not a mean."
)
_SUMMED = "the loss is a sum over rows that ddpfn could not see as one. Return ddpfn.Sum(loss)."
_ACROSS = (
    "a loss across rows, such as a contrastive one, which sees only its own slice. Join the rows "
    "with ddpfn.all_gather first, or add up their totals with ddpfn.all_sum."
)
_METRIC = (
    "that metric is a scalar whose count ddpfn could not see. If it is masked or weighted, "
    "return Mean.of(values, mask); for a count, Sum; for an extreme, Max or Min; and for one that "
    "looks across rows, Gather(..., then=...)."
)
_WRAPPER = "the wrapper or the mesh, since ddpfn's own reduction of the same shares would agree."


class _SpotBatchNorm(TorchFunctionMode):
    seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.batch_norm and (kwargs or {}).get("training"):
            self.seen = True
        return func(*args, **(kwargs or {}))


def _trial(step: Step, frame: Frame, batch: Any, rows: Any, idle: int) -> tuple[Any, list[Any]]:
    """One process's first gradients, or else its change to the state; and all that it returned."""
    seen: list[dict[str, Tensor]] = []

    def keep(grads: dict[str, Tensor]) -> dict[str, Tensor]:
        seen.append({name: grad.detach().clone() for name, grad in grads.items()})
        return grads

    call = Call(batch, rows, clock=walks.clock(frame.before), idle=idle, usage=Usage())
    watched = Step(lambda state, data: observed(step, state, data, keep), step.text)
    with rng.preserved():
        new, values = enter(watched, Context(step.settings, Run(active=True), call), frame.before)
    update = seen[0] if seen else changes(frame.before, new)
    marks = [
        tree.checksum(leaf) for _, leaf in tree.leaves((seen, update, metrics.scalars(values)))
    ]
    return update, marks


def explain(
    found: Mismatch, plain: Step, subject: Step, frame: Frame, size: int, tolerance: Tolerance
) -> str:
    settings = subject.innermost_settings()
    with _SpotBatchNorm() as spotter:
        whole, marks = _trial(plain, frame, frame.batch, frame.loaded, frame.idle)
    batchnorm = spotter.seen and settings.local_statistics and not settings.sync_batchnorm
    random = marks != _trial(plain, frame, frame.batch, frame.loaded, frame.idle + 1)[1]
    if found.kind == "replicas":
        return _MISSING_SUM + " It may also be each rank's own random numbers." * frame.still.drew
    if batchnorm or random:
        return "\nAlso: ".join([_BATCHNORM] * batchnorm + [_RANDOM] * random)
    if found.kind == "metrics":
        return _METRIC
    cause = _by_weights(plain, frame, whole, size, settings.slicing.count, tolerance)
    if found.factor is not None and cause in (None, _ACROSS):
        return (
            f"the update is off by a constant factor of {found.factor:.4g}. Look for a sum over "
            "ranks that should be a mean, a division by world_size(), or an all_sum of gradients "
            "that ddpfn.grad has already summed."
        )
    if cause is None and (settings.wrap or settings.mesh):
        return _WRAPPER
    return cause or (
        "none of the usual ones. Shares may be combined with the wrong weights, as in a mean of "
        "the ranks' means: sum totals and counts with all_sum, then divide. Or the step depends "
        "on rank(), or a rank's batch is not a part of one process's: look for padding that is "
        "not masked, and for a dataset or collate_fn with random numbers of its own."
    )


def _by_weights(
    step: Step, frame: Frame, whole: Any, size: int, micro: int, tolerance: Tolerance
) -> str | None:
    """If rows are independent, the whole batch's gradient is a weighted sum of its slices'."""
    rule = step.settings.rows
    whole = {name: tensor for name, tensor in whole.items() if tensor.ndim}
    try:
        rows = rule.count(frame.batch, frame.loaded)
        bounds = [
            (first + start, first + stop)
            for first, last in even_parts(rows, size)
            for start, stop in even_parts(last - first, micro)
            if stop > start
        ]
        parts = [
            _trial(step, frame, rule.cut(frame.batch, rows, a, b), b - a, frame.idle)[0]
            for a, b in bounds
        ]
    except (ValueError, RuntimeError, IndexError):
        return None
    target = flat(whole, whole)
    columns = torch.stack([flat(part, whole) for part in parts], 1).nan_to_num(0, 0, 0)

    def fits(weights: Tensor) -> bool:
        return bool((columns @ weights - target).norm() <= 2 * tolerance.rtol * target.norm())

    if fits(torch.tensor([(b - a) / rows for a, b in bounds], dtype=torch.float64)):
        return None
    if fits(torch.ones(len(bounds), dtype=torch.float64)):
        return _SUMMED if frame.grads else None
    best = torch.linalg.lstsq(columns, target[:, None], driver="gelsd").solution[:, 0]
    # Counts give weights that add up to 1. A function of a mean, such as its root, does not.
    return _MASK if fits(best) and abs(best.sum() - 1) <= tolerance.rtol else _ACROSS
