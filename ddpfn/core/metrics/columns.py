"""Merge the metrics of many steps at once, if all are means of plain numbers, as is usual on a CPU.

It adds in the order that merging step by step would, and so gives the same bits.
"""

import functools
import operator
from collections.abc import Iterable
from typing import Any

from ddpfn.core.metrics.values import Mean, Metrics

#: For each metric, the total and the count of each step.
Columns = dict[str, tuple[list[Any], list[Any]]]
#: One rank's metrics of several steps.
Packed = Columns | list[Metrics]


def _is_plain(metric: Any) -> bool:
    plain = type(metric) is Mean and type(metric.total) is float
    return plain and type(metric.count) in (int, float) and metric.count > 0


def packed(steps: list[Metrics]) -> Packed:
    keys = list(steps[0])
    if keys and all(list(one) == keys and all(map(_is_plain, one.values())) for one in steps):
        return {k: ([one[k].total for one in steps], [one[k].count for one in steps]) for k in keys}
    return steps


def unpacked(steps: Packed) -> list[Metrics]:
    if isinstance(steps, list):
        return steps
    means = [map(Mean, *column) for column in steps.values()]
    return [dict(zip(steps, one, strict=True)) for one in zip(*means, strict=True)]


def merged(by_rank: list[Packed], total: Metrics, replicated: bool) -> list[dict[str, Any]]:
    """Each step's values, once they are added to `total`. Empty if they must go step by step."""
    keys = list(first) if isinstance(first := by_rank[0], dict) else []
    tables = [one for one in by_rank if isinstance(one, dict) and list(one) == keys]
    if len(tables) < len(by_rank) or not all(_is_plain(total[k]) for k in keys if k in total):
        return []
    values = []
    for key in keys:
        fields = zip(*(one[key] for one in (tables[:1] if replicated else tables)), strict=True)
        totals, counts = (list(map(_sum, zip(*field, strict=True))) for field in fields)
        values.append(list(map(operator.truediv, totals, counts)))
        if key in total:
            totals, counts = [total[key].total, *totals], [total[key].count, *counts]
        total[key] = Mean(_sum(totals), _sum(counts))
    return [dict(zip(keys, one, strict=True)) for one in zip(*values, strict=True)]


def _sum(numbers: Iterable[Any]) -> Any:
    """From Python 3.12, the built-in `sum` corrects its rounding, which gives other bits."""
    return functools.reduce(operator.add, numbers)
