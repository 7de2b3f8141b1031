"""Read what a loss function returned."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn import metrics
from ddpfn.loss.rules import LOSS
from ddpfn.loss.terms import Number, Scalars, Term
from ddpfn.metrics import Mean, Sum


class Kind(enum.IntEnum):
    NONE = 0
    SCALAR = 1
    MEAN = 2
    SUM = 3

    def __str__(self) -> str:
        return ("no loss", "a scalar tensor", "a Mean", "a Sum")[self]


@attrs.frozen
class Output:
    """What one call of a loss function gave."""

    kind: Kind
    #: The loss, or its total. `count` is that of a `Mean`.
    value: Tensor | None
    count: Number | None
    #: The plain scalars by name, the loss among them, each with its terms.
    scalars: dict[Any, tuple[Any, list[Term]]]
    #: Every name in order, with its metric, or with None for a plain scalar.
    metrics: dict[Any, Any]


def read_output(result: Any, made: Scalars, rows: Callable[[], int], train: bool) -> Output:
    where = "loss_fn" if train else "eval_step"
    if not train and isinstance(result, Mapping):
        return Output(Kind.NONE, None, None, *_sorted(result, made, rows, where))
    loss, extra = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    scalars, others = ({}, {}) if loss is result else _sorted(extra, made, rows, where)
    total = loss.total if isinstance(loss, Mean | Sum) else loss
    value = _scalar(total, loss, where)
    if LOSS in others:
        both = (metrics.as_metrics({LOSS: one}, rows, where)[LOSS] for one in (extra[LOSS], loss))
        if not _same(*both):
            raise ValueError(
                f"{where}: 'loss' is the name under which the loss is reported. Rename that metric."
            )
        del others[LOSS]
        scalars.pop(LOSS, None)
    if not isinstance(loss, Mean | Sum):
        terms = [
            attrs.evolve(t, value=_wide(t.value)) if _odd(t.value) else t for t in made.terms(loss)
        ]
        return Output(
            Kind.SCALAR, value, None, {LOSS: (value, terms)} | scalars, {LOSS: None} | others
        )
    count = _count(loss.count, where) if isinstance(loss, Mean) else None
    reported = metrics.as_metrics(
        {LOSS: Sum(value) if count is None else Mean(value, count)}, rows, where
    )
    return Output(
        Kind.SUM if count is None else Kind.MEAN, value, count, scalars, reported | others
    )


def _sorted(
    values: Any, made: Scalars, rows: Callable[[], int], where: str
) -> tuple[dict[Any, tuple[Any, list[Term]]], dict[Any, Any]]:
    if not isinstance(values, Mapping):
        raise TypeError(f"{where}: metrics must be a dict, got {type(values).__name__}.")
    scalars = {k: (v, made.terms(v)) for k, v in values.items() if metrics.is_scalar(v)}
    others = metrics.as_metrics({k: v for k, v in values.items() if k not in scalars}, rows, where)
    return scalars, {name: others.get(name) for name in values}


def _scalar(value: Any, loss: Any, where: str) -> Tensor:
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
    return _wide(value) if _odd(value) else value


def _odd(value: Tensor) -> bool:
    return bool(value.ndim) or value.itemsize < 4


def _wide(value: Tensor) -> Tensor:
    """With no dimension, and in float32 at least: a loss scale does not fit in half precision."""
    return value.reshape(()).to(torch.promote_types(value.dtype, torch.float32))


def _same(theirs: Any, ours: Any) -> bool:
    return isinstance(theirs, Mean | Sum) and repr(theirs.compute()) == repr(ours.compute())


def _count(count: Any, where: str) -> Number:
    if isinstance(count, Tensor) and (count.numel() != 1 or count.requires_grad):
        raise ValueError(
            f"{where}: the count of a Mean loss must be one number without a gradient, got "
            f"{count!r}. Use mask.sum(). For a count that learns, divide by all_sum(count) "
            "and return a Sum."
        )
    return metrics.values.wide(count.reshape(()) if hasattr(count, "reshape") else count)
