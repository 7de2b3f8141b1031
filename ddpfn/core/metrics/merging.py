"""Read what a step returned, and merge it over slices, ranks and steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ddpfn.core.metrics.dormant import Dormant
from ddpfn.core.metrics.foreign import TorchMetric
from ddpfn.core.metrics.values import Max, Mean, Metrics, Min, Sum, is_mergeable, wide
from ddpfn.util import tree

#: The metrics that are global already, each with the key that it had.
_Merged = Sequence[tuple[str, Any]]


def settle(metrics: Any, rows: Callable[[], int], where: str, merged: _Merged = ()) -> Metrics:
    """What user code returned, as mergeable values that hold no autograd graph.

    Those in `merged` stay the objects that they are, since `own` knows them by that.
    """
    if not isinstance(metrics, Mapping):
        raise TypeError(f"{where}: metrics must be a dict, got {type(metrics).__name__}.")
    settled: Metrics = {}
    taken: dict[int, TorchMetric] = {}
    same = {id(value) for _, value in merged}
    for key, value in metrics.items():
        if id(value) in same:
            settled[key] = value
        elif isinstance(value, Mean | Sum):
            settled[key] = value._settled()
        elif is_mergeable(value):
            settled[key] = value
        elif hasattr(value, "metric_state") and hasattr(value, "reset"):
            if id(value) not in taken:
                taken[id(value)] = TorchMetric.take(value, key)
            settled[key] = taken[id(value)]
        elif (
            isinstance(value, int | float | complex | np.number)
            or getattr(value, "shape", None) == ()
        ):
            count = rows()
            settled[key] = Mean(wide(value) * count if count else 0.0, count)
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


class _Copy(NamedTuple):
    """Stands for a value that should be the same as rank 0's."""

    fingerprint: int | None


def own(values: Metrics, merged: _Merged, rank: int) -> Metrics:
    """What a rank adds to the global metrics, when those in `merged` are global already.

    A transform may have renamed one of those, or made a new value from it under the same key.
    Means and extremes come out the same however many ranks add them.
    """
    if not rank or not merged:
        return values
    keys, same = {key for key, _ in merged}, {id(value) for _, value in merged}
    return {
        key: _Copy(tree.fingerprint(value))
        if key in keys and not isinstance(value, Mean | Max | Min)
        else value
        for key, value in values.items()
        if id(value) not in same
    }


def merge_ranks(by_rank: Sequence[Metrics], replicated: bool) -> Metrics:
    """One step's global metrics. Ranks that saw the same rows (`replicated`) count once."""
    total: Metrics = {}
    first: dict[str, int] = {}
    for rank, metrics in enumerate(by_rank):
        for key, metric in metrics.items():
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
    return total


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
    values = {k: m.compute() for k, m in metrics.items() if isinstance(m, Mean | Sum | Max | Min)}
    return {key: value for key, value in values.items() if not isinstance(value, Tensor)}
