"""Read what a step returned, and merge it over slices, ranks and steps."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ddpfn.comm.group import Group, merging
from ddpfn.metrics.dormant import Dormant
from ddpfn.metrics.foreign import TorchMetric
from ddpfn.metrics.order import Placed, allows_any_order, in_order
from ddpfn.metrics.values import BY_STEP, Gather, Max, Mean, Metrics, Min, Sum, is_mergeable, wide
from ddpfn.util import tree
from ddpfn.util.exceptions import SplitError

#: A rank and its metrics, or the first of some neighbouring ranks and their merged metrics.
_OfARank = tuple[int, Metrics]


class Ledger:
    """The metrics of one step that are global already, and so must not be merged over ranks."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._values: dict[int, Any] = {}
        self._from_updates: Metrics = {}
        #: The keys of other metrics, which tell of slices and not of rows.
        self.without_order: set[str] = set()

    def marked(self, values: Metrics) -> Metrics:
        self._keys.update(values)
        self._values.update({id(value): value for value in values.values()})
        return values

    def is_global(self, value: Any) -> bool:
        return id(value) in self._values

    def was_global(self, key: str) -> bool:
        return key in self._keys

    def hold(self, values: Mapping[str, Any]) -> None:
        """Keep an update's metrics until the step returns. Each update has the same weight."""
        merge_into(self._from_updates, as_metrics(values, lambda: 1, "with_update"))

    def join(self, values: Mapping[str, Any]) -> Metrics:
        """A step's metrics, with those of its updates."""
        held, self._from_updates = self._from_updates, {}
        if taken := [key for key in held if key in values]:
            raise ValueError(
                f"The step and its update both report {taken[0]!r}. Rename that metric."
            )
        return {**values, **self.marked(held)}


def unpack(result: Any, who: str = "A step") -> tuple[Any, Any]:
    if type(result) is tuple and len(result) == 2 and type(result[1]) is dict:
        return result
    if not (isinstance(result, tuple | list) and len(result) == 2):
        size = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        hint = " To make a step from a loss, use ddpfn.train_step(loss_fn)." * (who == "A step")
        raise TypeError(
            f"{who} must return (state, metrics), but returned a {type(result).__name__}{size}. "
            f"Return {{}} for no metrics.{hint}"
        )
    if not isinstance(result[1], Mapping):
        raise TypeError(
            f"{who} must return (state, metrics) with metrics a dict, but they were a "
            f"{type(result[1]).__name__}. Return {{}} for no metrics."
        )
    return result[0], result[1]


def is_scalar(value: Any) -> bool:
    plain = isinstance(value, int | float | complex | np.number)
    return plain or (isinstance(value, Tensor | np.ndarray | np.generic) and value.shape == ())


def as_metrics(
    metrics: Any, rows: Callable[[], int], where: str, ledger: Ledger | None = None
) -> Metrics:
    """What user code returned, as mergeable values that hold no autograd graph.

    A global metric stays the object that it is, since that is how the ledger knows it.
    """
    if type(metrics) is not dict and not isinstance(metrics, Mapping):
        raise TypeError(f"{where}: metrics must be a dict, got {type(metrics).__name__}.")
    read: Metrics = {}
    taken: dict[int, TorchMetric] = {}
    for key, value in metrics.items():
        if ledger is not None and ledger.is_global(value):
            read[key] = value
        elif isinstance(value, (Mean, Sum)):
            read[key] = value._detached()
        elif is_mergeable(value):
            read[key] = value
        elif hasattr(value, "metric_state") and hasattr(value, "reset"):
            if id(value) not in taken:
                taken[id(value)] = TorchMetric.take(value, key)
            read[key] = taken[id(value)]
        elif is_scalar(value):
            count = rows()
            read[key] = Mean(wide(value) * count if count else 0.0, count)
        else:
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise TypeError(
                f"{where}: metric {key!r} is a {type(value).__name__}{shape}, which cannot be "
                "merged. Return a scalar, Mean.of(values), Sum, Max, Min, Gather(values), or an "
                "object with merge(other) and compute()."
            )
    return read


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


class _Copy(NamedTuple):
    """Stands for a value that should be the same as rank 0's."""

    fingerprint: int | None


def own(values: Metrics, ledger: Ledger, rank: int, places: list[int] | None = None) -> Metrics:
    """What a rank adds to the global metrics, given those that are global already.

    A transform may have renamed one of those, or made a new value from it under the same key.
    Means and extremes come out the same however many ranks add them. `places` are those of the
    rank's rows in the global batch, if they are not contiguous.
    """
    if places is not None:
        values = {
            key: value
            if ledger.is_global(value) or ledger.was_global(key) or key in ledger.without_order
            else _placed(key, value, places)
            for key, value in values.items()
        }
    if not rank:
        return values
    return {
        key: _Copy(tree.fingerprint(value))
        if ledger.was_global(key) and not isinstance(value, Mean | Max | Min)
        else value
        for key, value in values.items()
        if not ledger.is_global(value)
    }


def _placed(key: str, metric: Any, places: list[int]) -> Any:
    if not allows_any_order(metric, len(places)):
        raise SplitError(
            f"The step's metric {key!r} may depend on the order of the rows, which lengths= has "
            "changed. Return a Gather with one entry for each row of the batch, or make the metric "
            "in the loss function, or leave out lengths."
        )
    return Placed(metric, places) if isinstance(metric, Gather) else metric


def merge_ranks(by_rank: Iterable[_OfARank], replicated: bool) -> Metrics:
    """One step's global metrics. Ranks that saw the same rows (`replicated`) count once."""
    total: Metrics = {}
    first: dict[str, int] = {}
    places: dict[str, list[int]] = {}
    for rank, metrics in by_rank:
        for key, metric in metrics.items():
            if type(metric) is Placed:
                places.setdefault(key, []).extend(metric.places)
                metric = metric.gather
            if type(metric) is _Copy:
                if metric.fingerprint != tree.fingerprint(total.get(key)):
                    raise ValueError(
                        f"Metric {key!r} was global, and a transform replaced it with a value that "
                        f"differs on rank {rank}. Return a rank's own value under another key."
                    )
            elif key not in total:
                total[key], first[key] = metric, rank
            elif type(total[key]).__name__ != type(metric).__name__:
                raise TypeError(
                    f"Metric {key!r} is a {type(total[key]).__name__} on rank {first[key]} and a "
                    f"{type(metric).__name__} on rank {rank}. Use one kind for each key."
                )
            elif not replicated:
                total[key] = total[key].merge(metric)
    return total | {key: in_order(total[key], found) for key, found in places.items()}


def over_ranks(
    values: Metrics, ledger: Ledger, group: Group, replicated: bool, places: list[int] | None = None
) -> Metrics:
    """One step's global metrics, on every rank. A collective."""
    mine = group.rank, own(values, ledger, group.rank, places)
    shorten = merging(functools.partial(_as_one, replicated))
    by_rank = group.gather_objects("with_allreduce_metrics", mine, "metrics", shorten)
    return ledger.marked(merge_ranks(by_rank, replicated))


def _as_one(replicated: bool, by_rank: list[_OfARank]) -> list[_OfARank]:
    """A copy needs rank 0's value, and rows can be put in their places only once all have come."""
    if any(type(one) in (_Copy, Placed) for _, values in by_rank for one in values.values()):
        return by_rank
    return [(by_rank[0][0], merge_ranks(by_rank, replicated))]


def by_text(values: Mapping[Any, Any], where: str) -> dict[str, Any]:
    """`values` with each key as text, in which form `1` and `"1"` would be one name."""
    keys: dict[str, Any] = {}
    for key in values:
        if (first := keys.setdefault(str(key), key)) is not key:
            raise ValueError(
                f"{where}: the metrics {first!r} and {key!r} would get one name. Rename one."
            )
    return {text: values[key] for text, key in keys.items()}


def scalars(metrics: Metrics) -> dict[str, Any]:
    """The values that are cheap and meaningful for a single step."""
    values = {k: m.compute() for k, m in metrics.items() if isinstance(m, BY_STEP)}
    return {key: value for key, value in values.items() if not isinstance(value, Tensor)}
