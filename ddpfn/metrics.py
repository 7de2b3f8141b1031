"""Metrics: immutable values that are merged first and divided last."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from ddpfn import tree


class Metric(Protocol):
    """What ddpfn asks of a metric. Neither method may change the value it is called on."""

    def merge(self, other: Any, /) -> Any:
        """The metric of this one's rows followed by `other`'s."""

    def compute(self) -> Any:
        """The value to report."""


Metrics = dict[str, Any]


def _wide(value: Any) -> Any:
    """`value` out of its graph and in 64 bits. It stays on a GPU, where reading would wait."""
    if isinstance(value, np.ndarray | np.generic):
        value = torch.tensor(value)
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 0 and value.is_cpu:
        return value.item()
    dtype = torch.float64 if value.is_floating_point() else torch.int64
    return value.detach().to(dtype, copy=True)


def _plain(value: Any) -> Any:
    value = _wide(value)
    if isinstance(value, Tensor):
        return value.item() if value.ndim == 0 else value.cpu()
    return value


def _numeric(owner: Any, field: Any, value: Any) -> None:
    if not isinstance(value, Tensor | int | float | np.ndarray | np.generic):
        raise TypeError(
            f"{type(owner).__name__}: {field.name} must be a number or a tensor, "
            f"got {type(value).__name__}."
        )


@attrs.frozen
class Mean(tree.Leaf):
    """`total / count`, divided only after all ranks and steps are merged.

    As a loss, it is divided by the count of the global batch. A share whose count is 0 adds
    nothing, even if its total is NaN.

    Example:
        >>> Mean(3.0, 4).merge(Mean(1.0, 1)).compute()
        0.8
    """

    total: Any = attrs.field(validator=_numeric)
    count: Any = attrs.field(validator=_numeric)

    @classmethod
    def of(cls, values: Any, mask: Any = None) -> Self:
        """The mean of all elements of `values`, or of those that `mask` keeps.

        `mask` lines up with the leading dimensions, as in indexing. One that is not boolean
        holds weights.

        Example:
            >>> Mean.of(torch.tensor([1.0, 2.0, math.nan]), torch.tensor([1, 1, 0])).compute()
            1.5
        """
        values = _as_tensor(values)
        if mask is None:
            return cls(values.sum(dtype=torch.float64), values.numel())
        mask = _as_tensor(mask).to(values.device)
        if mask.ndim > values.ndim or any(
            m not in (1, v) for m, v in zip(mask.shape, values.shape, strict=False)
        ):
            raise ValueError(
                f"Mean.of: a mask of shape {tuple(mask.shape)} does not fit the leading "
                f"dimensions of values of shape {tuple(values.shape)}."
            )
        mask = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)).expand_as(values)
        kept = torch.where(mask != 0, values, torch.zeros_like(values))
        if mask.dtype != torch.bool:
            kept = kept * mask
        count = mask.sum(dtype=torch.float64 if mask.is_floating_point() else torch.int64)
        return cls(kept.sum(dtype=torch.float64), count)

    def _settled(self) -> "Mean":
        total, count = _wide(self.total), _wide(self.count)
        if isinstance(count, Tensor):
            total = torch.as_tensor(total, dtype=torch.float64, device=count.device)
            return Mean(torch.where(count == 0, 0.0, total), count)
        if count == 0:
            total = torch.zeros_like(total) if isinstance(total, Tensor) else 0.0
        return Mean(total, count)

    def merge(self, other: "Mean") -> "Mean":
        a, b = self._settled(), other._settled()
        return Mean(a.total + b.total, a.count + b.count)

    def compute(self) -> Any:
        """The mean, or NaN when nothing was counted."""
        settled = self._settled()
        total, count = _plain(settled.total), _plain(settled.count)
        if isinstance(total, Tensor):
            return total.double() / count
        return total / count if count else math.nan

    def __add__(self, other: Any) -> NoReturn:
        raise TypeError(
            "A Mean cannot be added to: each term of a loss needs its own global count. Get the "
            "counts with ddpfn.all_sum, and return Sum(a_total / a_count + b_total / b_count). "
            'The recipe is under "Two terms with different counts" in docs/losses.md. '
            "To combine two metrics, use a.merge(b)."
        )

    __radd__ = __add__


def _as_tensor(values: Any) -> Tensor:
    # Through NumPy, so that Python floats keep 64 bits.
    return values if isinstance(values, Tensor) else torch.tensor(np.asarray(values))


@attrs.frozen
class Sum(tree.Leaf):
    """A total that is never divided. It keeps its shape, so a confusion matrix is one `Sum`.

    Example:
        >>> Sum(2).merge(Sum(3)).compute()
        5
    """

    total: Any = attrs.field(validator=_numeric)

    def _settled(self) -> "Sum":
        return Sum(_wide(self.total))

    def merge(self, other: "Sum") -> "Sum":
        return Sum(_wide(self.total) + _wide(other.total))

    def compute(self) -> Any:
        return _plain(self.total)


def _at_most_one(values: Any, pick: Callable[[Tensor], Tensor]) -> Tensor:
    flat = _as_tensor(values).detach().reshape(-1)
    return pick(flat).reshape(1) if len(flat) else torch.empty(0, dtype=flat.dtype)


def _largest(values: Any) -> Tensor:
    return _at_most_one(values, torch.max)


def _smallest(values: Any) -> Tensor:
    return _at_most_one(values, torch.min)


def _both(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a, b.to(a.device)]) if len(a) and len(b) else a if len(a) else b


@attrs.frozen
class Max(tree.Leaf):
    """The largest element of `values`, or -inf when there is none."""

    values: Tensor = attrs.field(converter=_largest)

    def merge(self, other: "Max") -> "Max":
        return Max(_both(self.values, other.values))

    def compute(self) -> Any:
        return self.values.item() if len(self.values) else -math.inf


@attrs.frozen
class Min(tree.Leaf):
    """The smallest element of `values`, or inf when there is none."""

    values: Tensor = attrs.field(converter=_smallest)

    def merge(self, other: "Min") -> "Min":
        return Min(_both(self.values, other.values))

    def compute(self) -> Any:
        return self.values.item() if len(self.values) else math.inf


def _column(rows: Any) -> Any:
    if isinstance(rows, list | tuple):
        return list(rows)
    if isinstance(rows, Tensor | np.ndarray) and rows.ndim:
        return _as_tensor(rows).detach().clone()
    raise TypeError(
        f"Gather: each argument must hold rows (a tensor, array or list), got {rows!r}. "
        "Pass a function as then=, and use Mean or Sum for a scalar."
    )


def _join(a: tuple[Any, ...], b: tuple[Any, ...]) -> tuple[Any, ...]:
    if not len(a[0]) or not len(b[0]):
        return a if len(a[0]) else b
    if len(a) != len(b):
        raise ValueError(f"Gather: cannot join one of {len(a)} columns to one of {len(b)}.")
    for x, y in zip(a, b, strict=True):
        if isinstance(x, Tensor) and x.shape[1:] != y.shape[1:]:
            raise ValueError(
                f"Gather: cannot join rows of shapes {tuple(x.shape[1:])} and "
                f"{tuple(y.shape[1:])}. Pad them to one size, or gather a list: tensor.tolist()."
            )
    return tuple(
        torch.cat([x, y.to(x.device)]) if isinstance(x, Tensor) else x + y
        for x, y in zip(a, b, strict=True)
    )


@attrs.frozen(init=False)
class Gather(tree.Leaf):
    """Rows joined in the order one process would see them.

    Args:
        *tensors: Tensors, arrays or lists with a row for each example.
        then: Called once, at the end of the epoch, with the joined arguments. Without it the
            value is the joined tensor, or a tuple of them.

    Example:
        >>> Gather(torch.tensor([1, 2])).merge(Gather(torch.tensor([3]))).compute()
        tensor([1, 2, 3])
    """

    chunks: tuple[tuple[Any, ...], ...]
    then: Callable[..., Any] | None

    def __init__(self, *tensors: Any, then: Callable[..., Any] | None = None) -> None:
        if not tensors:
            raise TypeError("Gather: give at least one tensor.")
        self.__attrs_init__((tuple(map(_column, tensors)),), then)

    def merge(self, other: "Gather") -> "Gather":
        chunks = list(self.chunks)
        for chunk in other.chunks:
            # Chunks shrink geometrically, so a long epoch copies each row only log n times.
            while chunks and len(chunks[-1][0]) <= 2 * len(chunk[0]):
                chunk = _join(chunks.pop(), chunk)
            chunks.append(chunk)
        merged: Any = object.__new__(Gather)
        merged.__attrs_init__(tuple(chunks), other.then or self.then)
        return merged

    def compute(self) -> Any:
        joined = self.chunks[-1]
        for chunk in reversed(self.chunks[:-1]):
            joined = _join(chunk, joined)
        columns = [c.to("cpu", copy=True) if isinstance(c, Tensor) else list(c) for c in joined]
        if self.then is not None:
            return self.then(*columns)
        return columns[0] if len(columns) == 1 else tuple(columns)


@attrs.frozen
class TorchMetric(tree.Leaf):
    """A torchmetrics object as a value: its rows so far, and a blank copy to compute with."""

    rows: dict[str, Any]
    blank: Any

    @classmethod
    def take(cls, metric: Any) -> "TorchMetric":
        rows = tree.map_tensors(lambda t: t.detach().clone(), metric.metric_state)
        # An object that lives across steps would otherwise bring its earlier rows again.
        metric.reset()
        return cls(rows, metric.clone())

    def _filled(self) -> Any:
        metric = self.blank.clone()
        for name, value in self.rows.items():
            setattr(metric, name, value)
        return metric

    def merge(self, other: "TorchMetric") -> "TorchMetric":
        metric = other._filled()
        metric.merge_state(self.rows)
        return TorchMetric(metric.metric_state, other.blank)

    def compute(self) -> Any:
        metric = self._filled()
        metric.distributed_available_fn = lambda: False  # Its own sync would count rows again.
        metric._update_count = 1  # It warns when computed without an update.
        return _plain_tree(metric.compute())


@attrs.frozen
class Dormant(tree.Leaf):
    """A saved metric: its data without its code, which the next live one of its key brings."""

    kind: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, metric: Any) -> Any:
        if type(metric) in (Mean, Sum, Max, Min, Dormant):
            return metric
        # Functions and modules are code. Gather keeps `then` here only when it has none.
        return cls(type(metric).__name__, {k: v for k, v in _fields(metric) if not callable(v)})

    def woken(self, live: Any) -> Any:
        return tree.rebuild(live, [(k, self.fields.get(k, v)) for k, v in _fields(live)])

    def last_chance(self) -> Any:
        """The metric, if it needs no code of the user's. Otherwise None."""
        plain = self.kind == "Gather" and "then" in self.fields
        return self.woken(Gather([])) if plain else None


def _fields(metric: Any) -> list[tuple[str, Any]]:
    if isinstance(metric, tuple):
        return tree.children(metric) or []
    held: Any = object.__getstate__(metric)
    parts = held if isinstance(held, tuple) else (held,)  # Its __dict__, and its __slots__.
    return [pair for part in parts if part for pair in part.items()]


def _plain_tree(value: Any) -> Any:
    return tree.map_tensors(lambda t: t.item() if t.ndim == 0 else t.cpu(), value)


def settle(metrics: Any, rows: Callable[[], int], where: str) -> Metrics:
    """What user code returned, as mergeable values that hold no autograd graph."""
    if not isinstance(metrics, Mapping):
        raise TypeError(f"{where}: metrics must be a dict, got {type(metrics).__name__}.")
    settled: Metrics = {}
    taken: dict[int, TorchMetric] = {}
    for key, value in metrics.items():
        if isinstance(value, Mean | Sum):
            settled[key] = value._settled()
        elif hasattr(value, "merge") and hasattr(value, "compute"):
            settled[key] = value
        elif hasattr(value, "merge_state") and hasattr(value, "metric_state"):
            if id(value) not in taken:
                taken[id(value)] = TorchMetric.take(value)
            settled[key] = taken[id(value)]
        elif isinstance(value, int | float | np.number) or getattr(value, "shape", None) == ():
            count = rows()
            settled[key] = Mean(_wide(value) * count if count else 0.0, count)
        else:
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise TypeError(
                f"{where}: metric {key!r} is a {type(value).__name__}{shape}, which cannot be "
                "merged. Return a scalar, Mean.of(values), Sum, Max, Min, Gather(values), or an "
                "object with merge(other) and compute()."
            )
    return settled


def merge_into(total: Metrics, more: Metrics) -> None:
    for key, metric in more.items():
        if type(known := total.get(key)) is Dormant and known.kind == type(metric).__name__:
            total[key] = known.woken(metric)
        if known is None:
            total[key] = metric
        elif type(total[key]).__name__ != type(metric).__name__:
            raise TypeError(
                f"Metric {key!r} was a {type(total[key]).__name__} and is now a "
                f"{type(metric).__name__}. Use one kind for each key."
            )
        else:
            total[key] = total[key].merge(metric)


def merge_ranks(by_rank: Sequence[Metrics], replicated: bool) -> Metrics:
    """One step's global metrics. Ranks that saw the same rows (`replicated`) count once."""
    total: Metrics = {}
    first: dict[str, int] = {}
    for rank, metrics in enumerate(by_rank):
        for key, metric in metrics.items():
            if key not in total:
                total[key], first[key] = metric, rank
            elif type(total[key]).__name__ != type(metric).__name__:
                raise TypeError(
                    f"Metric {key!r} is a {type(total[key]).__name__} on rank {first[key]} and a "
                    f"{type(metric).__name__} on rank {rank}. Use one kind for each key."
                )
            elif not replicated:
                total[key] = total[key].merge(metric)
    return total


def scalars(metrics: Metrics) -> dict[str, Any]:
    """The values that are cheap and meaningful for a single step."""
    values = {k: m.compute() for k, m in metrics.items() if isinstance(m, Mean | Sum | Max | Min)}
    return {key: value for key, value in values.items() if not isinstance(value, Tensor)}
