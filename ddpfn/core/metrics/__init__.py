"""Metrics: immutable values that are merged first and divided last."""

from ddpfn.core.metrics.dormant import Dormant
from ddpfn.core.metrics.merging import by_text, merge_into, merge_ranks, own, scalars, settle
from ddpfn.core.metrics.values import Gather, Max, Mean, Metrics, Min, Sum

__all__ = [
    "Dormant",
    "Gather",
    "Max",
    "Mean",
    "Metrics",
    "Min",
    "Sum",
    "by_text",
    "merge_into",
    "merge_ranks",
    "own",
    "scalars",
    "settle",
]
