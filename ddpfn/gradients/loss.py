"""Read what a loss function returned."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.core import metrics
from ddpfn.core.metrics import Mean, Sum


class Kind(enum.IntEnum):
    NONE = 0
    SCALAR = 1
    MEAN = 2
    SUM = 3

    def __str__(self) -> str:
        return ("no loss", "a scalar tensor", "a Mean", "a Sum")[self]


@attrs.frozen
class Term:
    """One call of a loss function. It adds `weight * value` to the total, `count` to the count."""

    kind: Kind
    value: Tensor | None
    weight: float
    count: float
    metrics: metrics.Metrics


def read(result: Any, rows: Callable[[], int], train: bool) -> Term:
    where = "loss_fn" if train else "eval_step"
    if not train and isinstance(result, Mapping):
        return Term(Kind.NONE, None, 0, 0, metrics.settle(result, rows, where))
    paired = isinstance(result, tuple) and len(result) == 2
    loss, extra = result if paired else (result, {})
    values = metrics.settle(extra, rows, where) if paired else {}
    value = loss.total if isinstance(loss, Mean | Sum) else loss
    if isinstance(loss, Mean | Sum) and not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.float64)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{where}: expected a loss or (loss, metrics), got a {type(loss).__name__}. The loss "
            "is a scalar tensor, Mean(total, count) or Sum(total)."
        )
    if value.numel() != 1:
        raise ValueError(
            f"{where}: the loss must be a scalar, but has shape {tuple(value.shape)}. Return its "
            "mean over the rows, or Mean.of(losses, mask)."
        )
    if value.ndim:
        value = value.reshape(())
    if value.itemsize < 4:
        value = value.float()  # A loss scale does not fit in half precision.
    metric: Any
    if isinstance(loss, Sum):
        kind, weight, count, metric = Kind.SUM, 1, 1.0, Sum(value)
    elif isinstance(loss, Mean):
        count = _count(loss.count, where)
        kind, weight, metric = Kind.MEAN, 1, Mean(value, count)
    else:
        kind, weight, count, metric = Kind.SCALAR, rows(), rows(), value
    reported = metrics.settle({"loss": metric}, rows, where)
    if "loss" in values and not _same(values["loss"], reported["loss"]):
        raise ValueError(
            f"{where}: 'loss' is the name under which the loss is reported. Rename that metric."
        )
    return Term(kind, value, weight, count, reported | values | reported)


def _same(theirs: Any, ours: Any) -> bool:
    return isinstance(theirs, Mean | Sum) and repr(theirs.compute()) == repr(ours.compute())


def _count(count: Any, where: str) -> float:
    if isinstance(count, Tensor):
        if count.numel() != 1 or count.requires_grad:
            raise ValueError(
                f"{where}: the count of a Mean loss must be one number without a gradient, got "
                f"{count!r}. Use mask.sum(). For a count that learns, divide by all_sum(count) "
                "and return a Sum."
            )
        return count.item()
    return count.item() if hasattr(count, "item") else count
