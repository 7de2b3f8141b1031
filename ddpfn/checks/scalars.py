"""Refuse a plain scalar of a user's own step that a mean by rows would get wrong.

A plain scalar among a step's metrics is averaged over the ranks by their rows. That is right for a
mean over the rows, and for a value that all ranks share. Inside a loss function it is counted, or
the plan changes. Outside one, all that can be done is to see how it was made from the batch.
"""

import enum
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpfn import metrics
from ddpfn.core.context import Context
from ddpfn.util import tree
from ddpfn.util.exceptions import SplitError
from ddpfn.util.watching import OwnStep

_SUMS = {"sum", "nansum", "count_nonzero"}
_MEANS = {"mean", "nanmean"}
_EXTREMES = {"max", "amax", "min", "amin"}
_OTHERS = {"std", "var", "median", "quantile", "logsumexp", "norm"}
_OTHERS |= {"linalg_norm", "linalg_vector_norm"}
_CURVES = {"sqrt", "exp", "log", "log2", "log10"}
_READS = {"item", "__float__", "__int__"}
_DIVISIONS = {"div", "div_", "__truediv__", "__itruediv__", "true_divide"}
_PRODUCTS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}


class Made(enum.IntEnum):
    """What a tensor from the batch is. One that is made from several is the last of theirs."""

    #: It has no rows any more, and nothing is known against it.
    SOUND = enum.auto()
    MEAN = enum.auto()
    SUM = enum.auto()
    EXTREME = enum.auto()
    RATIO = enum.auto()
    ACROSS = enum.auto()
    ROWS = enum.auto()
    #: Some of the rows, or of their elements.
    SELECTED = enum.auto()


#: For each that a mean by rows gets wrong, words for it and what to return instead.
_WRONG = {
    Made.SUM: ("a sum", "ddpfn.Sum(total)"),
    Made.EXTREME: ("an extreme", "ddpfn.Max(values) or ddpfn.Min(values)"),
    Made.RATIO: ("a ratio of sums", "ddpfn.Mean(total, count)"),
    Made.ACROSS: ("a function that is not linear", "ddpfn.Gather(values, then=function)"),
}


class Watch(OwnStep):
    def __init__(self, here: Context) -> None:
        super().__init__()
        self._here = here
        #: By id, the tensors that were made from the batch.
        self._made: dict[int, tuple[weakref.ref[Tensor], Made]] = {}
        #: The numbers that were read from such tensors.
        self._read: list[tuple[Any, Made]] = []

    def around(self, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        here, settings = self._here, self._here.settings
        is_split = here.run.group.size > 1 and not here.call.replicated
        if not is_split or not settings.audit or settings.local_statistics:
            return step

        def watched(state: Any, batch: Any) -> Any:
            self._note(batch, Made.ROWS)
            with self:
                result = step(state, batch)
            self._check(metrics.unpack(result)[1])
            return result

        return watched

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return out
        name, flat = getattr(func, "__name__", ""), (*args, *(kwargs or {}).values())
        given = [x for one in flat for x in (one if type(one) in (list, tuple) else [one])]
        if not (kinds := [kind for kind in map(self._kind_of, given) if kind is not None]):
            return out
        if name in _READS:
            self._read.append((out, max(kinds)))
        elif getattr(func, "__module__", None) == torch.distributed.all_reduce.__module__:
            self._made.pop(id(given[0]), None)  # It is global now.
        elif isinstance(first := out[0] if isinstance(out, tuple) and out else out, Tensor):
            self._note(out, _kind_after(name, given, kwargs or {}, kinds, first))
        return out

    def _note(self, value: Any, kind: Made) -> None:
        for _, leaf in tree.leaves(value):
            if isinstance(leaf, Tensor):
                self._made[id(leaf)] = weakref.ref(leaf), kind

    def _kind_of(self, value: Any) -> Made | None:
        known = self._made.get(id(value))
        return known[1] if known and known[0]() is value else None

    def _check(self, values: Mapping[str, Any]) -> None:
        mine = {}
        for key, value in values.items():
            if metrics.is_scalar(value):
                read = (kind for number, kind in self._read if number is value)
                mine[key] = self._kind_of(value) or next(read, None)
        group = self._here.run.group
        by_rank = group.gather_objects(
            "checking the step's scalars", mine if self._here.call.loaded != 0 else None
        )
        ranks = [one for one in by_rank if one is not None]
        for key in ranks[0] if len(ranks) > 1 else ():
            kinds = [one.get(key) for one in ranks]
            # A small integer that was read may be, by chance, one that has nothing to do with it.
            if all(kinds) and (wrong := next((_WRONG[k] for k in kinds if k in _WRONG), None)):
                raise SplitError(
                    f"The step's metric {key!r} is {wrong[0]} over this rank's rows, and as a "
                    f"plain number it would be averaged over the ranks. Return it as {wrong[1]}. "
                    "To keep the average, add ddpfn.with_local_statistics()."
                )


def _kind_after(
    name: str, given: list[Any], options: dict[str, Any], kinds: list[Made], out: Tensor
) -> Made:
    """What `out` is, from the function that made it and the kinds of its arguments."""
    kind = max(kinds)
    if kind >= Made.ROWS:
        return _of_rows(name, given, options, kind, out)
    if name in _DIVISIONS and kinds[0] is Made.SUM:
        return Made.RATIO if len(kinds) > 1 else Made.MEAN  # It is taken for the number of rows.
    is_scaled = any(isinstance(one, float) and not one.is_integer() for one in given)
    if name in _PRODUCTS and kinds == [Made.SUM] and is_scaled:
        return Made.MEAN
    return Made.ACROSS if name in _CURVES and kind is Made.MEAN else kind


def _of_rows(name: str, given: list[Any], options: dict[str, Any], kind: Made, out: Tensor) -> Made:
    source = given[0]
    if out.ndim:
        masks = (one for one in given[1:] if getattr(one, "dtype", None) == torch.bool)
        if name in ("__getitem__", "masked_select") and not all(mask.all() for mask in masks):
            return Made.SELECTED
        is_reduced = name in _SUMS | _MEANS | _EXTREMES | _OTHERS
        dims = (one for one in given[1:] if type(one) is int)
        return Made.SOUND if is_reduced and 0 in dims else kind
    if not getattr(source, "ndim", 0):
        return Made.SOUND
    if name in _SUMS or options.get("reduction") == "sum":
        return Made.SUM
    if name in _MEANS or options.get("reduction") == "mean":
        ignores = "ignore_index" in options and (given[1] == options["ignore_index"]).any()
        return Made.RATIO if kind is Made.SELECTED or ignores else Made.MEAN
    return Made.EXTREME if name in _EXTREMES else Made.ACROSS if name in _OTHERS else Made.SOUND
