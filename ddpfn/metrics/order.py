"""Put gathered rows back in the dataset's order, after the plan Dealt has sorted them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ddpfn.metrics.foreign import TorchMetric
from ddpfn.metrics.values import BY_STEP, Gather


class Placed(NamedTuple):
    """A rank's `Gather`, with the place of each of its rows in the global batch."""

    gather: Gather
    places: list[int]


def allows_any_order(metric: Any, rows: int) -> bool:
    """Whether it comes out the same however its `rows` were sorted, or can be made to."""
    if isinstance(metric, Gather):
        return set(map(sum, zip(*(map(len, chunk) for chunk in metric.chunks), strict=True))) == {
            rows
        }
    if isinstance(metric, TorchMetric):
        return not metric.keeps_rows
    return isinstance(metric, BY_STEP)


def in_order(metric: Any, places: Sequence[int]) -> Any:
    """`metric` with its rows, if it has any, sorted by their `places`."""
    if not isinstance(metric, Gather):
        return metric
    order = np.argsort(places).tolist()
    return metric._with_columns(
        tuple(
            column[order] if isinstance(column, Tensor) else [column[n] for n in order]
            for column in metric._columns()
        )
    )
