"""Metrics: immutable values that are merged first and divided last."""

from ddpfn.core.metrics.dormant import Dormant
from ddpfn.core.metrics.merging import (
    Ledger,
    by_text,
    is_scalar,
    merge_into,
    merge_ranks,
    over_ranks,
    own,
    scalars,
    settle,
    unpack,
)
from ddpfn.core.metrics.values import Gather, Max, Mean, Metrics, Min, Sum

__all__ = [
    "Dormant",
    "Gather",
    "Ledger",
    "Max",
    "Mean",
    "Metrics",
    "Min",
    "Sum",
    "by_text",
    "is_scalar",
    "merge_into",
    "merge_ranks",
    "over_ranks",
    "own",
    "scalars",
    "settle",
    "unpack",
]
