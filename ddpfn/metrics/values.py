"""The metrics that users build."""

import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from ddpfn.util import devices, tree

Metrics = dict[str, Any]
_NUMPYS = np.ndarray, np.generic
_NUMERIC = (float, int, Tensor, complex, np.ndarray, np.generic)


def is_mergeable(value: Any) -> bool:
    return hasattr(value, "merge") and hasattr(value, "compute")


def _widest(values: Tensor) -> torch.dtype:
    widest = devices.widest_float(values.device)
    return torch.promote_types(widest, torch.complex64) if values.is_complex() else widest


def _narrowest(values: Tensor) -> torch.dtype:
    return torch.complex64 if values.is_complex() else torch.float32


def wide(value: Any) -> Any:
    """`value` out of its graph and in 64 bits. It stays on a GPU, where reading would wait."""
    if type(value) in (float, int):
        return value
    if isinstance(value, _NUMPYS):
        value = torch.tensor(value)
    if not isinstance(value, Tensor):
        return value
    if value.ndim == 0 and value.is_cpu:
        return value.item()
    dtype = _widest(value) if value.is_floating_point() or value.is_complex() else torch.int64
    return value.detach().to(dtype, copy=True)


def _plain(value: Any) -> Any:
    value = wide(value)
    if isinstance(value, Tensor):
        return value.item() if value.ndim == 0 else value.cpu()
    return value


# Metrics write their own __init__ with this, because torch.compile cannot trace that of attrs.
def _set_number(owner: Any, name: str, value: Any) -> None:
    if not isinstance(value, _NUMERIC):
        raise TypeError(
            f"{type(owner).__name__}: {name} must be a number or a tensor, "
            f"got {type(value).__name__}."
        )
    object.__setattr__(owner, name, value)


def _made(like: Any, *fields: Any) -> Any:
    """A metric of the same class, which may be a subclass with an `__init__` of its own."""
    new = object.__new__(type(like))
    new.__attrs_init__(*fields)
    return new


@attrs.frozen(init=False)
class Mean(tree.Leaf):
    """`total / count`, divided only after all ranks and steps are merged.

    As a loss, it is divided by the count of the global batch. A share whose count is 0 adds
    nothing, even if its total is NaN.

    Examples:
        >>> Mean(3.0, 4).merge(Mean(1.0, 1)).compute()
        0.8
    """

    total: Any
    count: Any

    def __init__(self, total: Any, count: Any) -> None:
        _set_number(self, "total", total)
        _set_number(self, "count", count)

    @classmethod
    def of(cls, values: Any, mask: Any = None) -> Self:
        """The mean of all elements of `values`, or of those that `mask` keeps.

        `mask` lines up with the leading dimensions, as in indexing. One that is not boolean
        holds weights.

        Examples:
            >>> Mean.of(torch.tensor([1.0, 2.0, math.nan]), torch.tensor([1, 1, 0])).compute()
            1.5
        """
        values = _as_tensor(values)
        if mask is None:
            return cls(values.sum(dtype=_widest(values)), values.numel())
        mask = _as_tensor(mask).to(values.device, non_blocking=not values.is_cpu)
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
        count = mask.sum(dtype=_widest(mask) if mask.is_floating_point() else torch.int64)
        return cls(kept.sum(dtype=_widest(kept)), count)

    def _detached(self) -> "Mean":
        if type(self.total) is float and type(self.count) in (int, float) and self.count:
            return self
        total, count = wide(self.total), wide(self.count)
        if isinstance(count, Tensor):
            total = _as_tensor(total)
            total = total.to(count.device, torch.promote_types(_widest(count), _narrowest(total)))
            return _made(self, torch.where(count == 0, 0.0, total), count)
        if count == 0:
            total = torch.zeros_like(total) if isinstance(total, Tensor) else 0.0
        return _made(self, total, count)

    def merge(self, other: "Mean") -> "Mean":
        a, b = self._detached(), other._detached()
        return _made(self, a.total + b.total, a.count + b.count)

    def compute(self) -> Any:
        """The mean, or NaN when nothing was counted."""
        settled = self._detached()
        total, count = _plain(settled.total), _plain(settled.count)
        if isinstance(total, Tensor):
            return total.to(_widest(total)) / count
        return total / count if count else math.nan

    def __add__(self, other: Any) -> NoReturn:
        raise TypeError(
            "A Mean cannot be added to: each term of a loss needs its own global count. Add the "
            "terms as plain tensors, a_total / a_count + b_total / b_count, and each will get it. "
            'See "Two terms with different counts" in docs/losses.md. '
            "To combine two metrics, use a.merge(b)."
        )

    __radd__ = __add__


def _as_tensor(values: Any) -> Tensor:
    # Through NumPy, so that Python floats keep 64 bits.
    return values if isinstance(values, Tensor) else torch.tensor(np.asarray(values))


@attrs.frozen(init=False)
class Sum(tree.Leaf):
    """A total that is never divided. It keeps its shape, so a confusion matrix is one `Sum`.

    Examples:
        >>> Sum(2).merge(Sum(3)).compute()
        5
    """

    total: Any

    def __init__(self, total: Any) -> None:
        _set_number(self, "total", total)

    def _detached(self) -> "Sum":
        return _made(self, wide(self.total))

    def merge(self, other: "Sum") -> "Sum":
        return _made(self, wide(self.total) + wide(other.total))

    def compute(self) -> Any:
        return _plain(self.total)


def _at_most_one(values: Any, pick: Callable[[Tensor], Tensor]) -> Tensor:
    flat = _as_tensor(values).detach().reshape(-1)
    return pick(flat).reshape(1) if len(flat) else torch.empty(0, dtype=flat.dtype)


def _both(a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a, b.to(a.device)]) if len(a) and len(b) else a if len(a) else b


@attrs.frozen(init=False)
class Max(tree.Leaf):
    """The largest element of `values`, or -inf when there is none."""

    values: Tensor

    def __init__(self, values: Any) -> None:
        object.__setattr__(self, "values", _at_most_one(values, torch.max))

    def merge(self, other: "Max") -> "Max":
        return _made(self, _at_most_one(_both(self.values, other.values), torch.max))

    def compute(self) -> Any:
        return self.values.item() if len(self.values) else -math.inf


@attrs.frozen(init=False)
class Min(tree.Leaf):
    """The smallest element of `values`, or inf when there is none."""

    values: Tensor

    def __init__(self, values: Any) -> None:
        object.__setattr__(self, "values", _at_most_one(values, torch.min))

    def merge(self, other: "Min") -> "Min":
        return _made(self, _at_most_one(_both(self.values, other.values), torch.min))

    def compute(self) -> Any:
        return self.values.item() if len(self.values) else math.inf


def _column(rows: Any) -> Any:
    if isinstance(rows, (list, tuple)):  # Older compilers cannot trace a union.
        return list(rows)
    if isinstance(rows, (Tensor, np.ndarray)) and rows.ndim:
        return _as_tensor(rows).detach().clone()
    raise TypeError(
        f"Gather: each argument must hold rows (a tensor, array or list), got {rows!r}. "
        "Pass a function as then=, use Mean or Sum for a scalar, and give each entry of a dict a "
        "Gather of its own."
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

    Examples:
        >>> Gather(torch.tensor([1, 2])).merge(Gather(torch.tensor([3]))).compute()
        tensor([1, 2, 3])
    """

    chunks: tuple[tuple[Any, ...], ...]
    then: Callable[..., Any] | None

    def __init__(self, *tensors: Any, then: Callable[..., Any] | None = None) -> None:
        if not tensors:
            raise TypeError("Gather: give at least one tensor.")
        object.__setattr__(self, "chunks", (tuple(map(_column, tensors)),))
        object.__setattr__(self, "then", then)

    def merge(self, other: "Gather") -> "Gather":
        chunks = list(self.chunks)
        for chunk in other.chunks:
            # Chunks shrink geometrically, so a long epoch copies each row only log n times.
            while chunks and len(chunks[-1][0]) <= 2 * len(chunk[0]):
                chunk = _join(chunks.pop(), chunk)
            chunks.append(chunk)
        return _made(self, tuple(chunks), other.then or self.then)

    def _columns(self) -> tuple[Any, ...]:
        joined = self.chunks[-1]
        for chunk in reversed(self.chunks[:-1]):
            joined = _join(chunk, joined)
        return joined

    def _with_columns(self, columns: tuple[Any, ...]) -> "Gather":
        return _made(self, (columns,), self.then)

    def compute(self) -> Any:
        joined = self._columns()
        columns = [c.to("cpu", copy=True) if isinstance(c, Tensor) else list(c) for c in joined]
        if self.then is not None:
            return self.then(*columns)
        return columns[0] if len(columns) == 1 else tuple(columns)


#: The metrics that are cheap to compute at every step. Checkpoints store them by their fields.
BY_STEP = (Mean, Sum, Max, Min)
