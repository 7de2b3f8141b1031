"""Metrics: immutable values that are merged first and divided last."""

from ddpfn.metrics.dormant import Dormant
from ddpfn.metrics.merging import (
    Ledger,
    as_metrics,
    by_text,
    is_scalar,
    merge_into,
    merge_ranks,
    over_ranks,
    own,
    scalars,
    unpack,
)
from ddpfn.metrics.order import allows_any_order, in_order
from ddpfn.metrics.values import Gather, Max, Mean, Metrics, Min, Sum

__all__ = [
    "Dormant",
    "Gather",
    "Ledger",
    "Max",
    "Mean",
    "Metrics",
    "Min",
    "Sum",
    "allows_any_order",
    "as_metrics",
    "by_text",
    "in_order",
    "is_scalar",
    "merge_into",
    "merge_ranks",
    "over_ranks",
    "own",
    "scalars",
    "unpack",
]
