"""Refuse a plain scalar of a user's own step that a mean by rows would get wrong.

A plain scalar among a step's metrics is averaged over the ranks by their rows. That is right for a
mean over the rows, and for a value that all ranks share. Inside a loss function it is counted, or
the plan changes. Outside one, all that can be done is to see how it was made from the batch.
"""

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
_EXTREMES = {"max", "amax", "min", "amin"}
_OTHERS = {"std", "var", "median", "quantile", "norm", "logsumexp"}
_READS = {"item", "__float__", "__int__"}
_DIVISIONS = {"div", "__truediv__", "true_divide"}
#: For a tensor that was made from the batch and is no reduction of it, or is a mean over its rows.
_SOUND = ""
_ADVICE = {
    "a sum": "ddpfn.Sum(total)",
    "an extreme": "ddpfn.Max(values) or ddpfn.Min(values)",
    "a ratio of sums": "ddpfn.Mean(total, count)",
    "a function across rows": "ddpfn.Gather(values, then=function)",
}


class Watch(OwnStep):
    def __init__(self, here: Context) -> None:
        super().__init__()
        self._here = here
        #: By id, the tensors that were made from the batch, each with words for what it is.
        self._made: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        #: The numbers that were read from such tensors.
        self._read: list[tuple[Any, str]] = []

    def around(self, step: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        here, settings = self._here, self._here.settings
        is_split = here.run.group.size > 1 and not here.call.replicated
        if not is_split or not settings.audit or settings.local_statistics:
            return step

        def watched(state: Any, batch: Any) -> Any:
            self._note(batch, _SOUND)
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
        kind = max(kinds)
        if name in _READS:
            self._read.append((out, kind))
        elif getattr(func, "__module__", None) == torch.distributed.all_reduce.__module__:
            self._made.pop(id(given[0]), None)  # It is global now.
        elif isinstance(out, Tensor | tuple):
            is_scalar = isinstance(out, Tensor) and out.ndim == 0
            self._note(out, _kind_after(name, given, kinds) if is_scalar else _SOUND)
        return out

    def _note(self, value: Any, kind: str) -> None:
        for _, leaf in tree.leaves(value):
            if isinstance(leaf, Tensor):
                self._made[id(leaf)] = weakref.ref(leaf), kind

    def _kind_of(self, value: Any) -> str | None:
        known = self._made.get(id(value))
        return known[1] if known and known[0]() is value else None

    def _check(self, values: Mapping[str, Any]) -> None:
        mine = {}
        for key, value in values.items():
            if metrics.is_scalar(value):
                read = (kind for number, kind in self._read if number is value)
                mine[key] = self._kind_of(value) or next(read, _SOUND)
        group = self._here.run.group
        by_rank = group.gather_objects(
            "checking the step's scalars", mine if self._here.call.loaded != 0 else None
        )
        ranks = [one for one in by_rank if one is not None]
        for key, kind in ranks[0].items() if len(ranks) > 1 else ():
            # A small integer that was read may be, by chance, one that has nothing to do with it.
            if kind and all(one.get(key) for one in ranks):
                raise SplitError(
                    f"The step's metric {key!r} is {kind} over this rank's rows, and as a plain "
                    f"number it would be averaged over the ranks. Return it as {_ADVICE[kind]}. To "
                    "keep the average, add ddpfn.with_local_statistics()."
                )


def _kind_after(name: str, given: list[Any], kinds: list[str]) -> str:
    """What a scalar is, from the function that made it and the kinds of its arguments."""
    reduces = getattr(given[0], "ndim", 0) > 0
    if reduces and name in _SUMS:
        return "a sum"
    if reduces and name in _EXTREMES:
        return "an extreme"
    if name in _OTHERS and reduces:
        return "a function across rows"
    if name in _DIVISIONS and kinds[0] == "a sum":
        # A plain divisor is taken for the number of rows.
        return "a ratio of sums" if len(kinds) > 1 else _SOUND
    return max(kinds)
