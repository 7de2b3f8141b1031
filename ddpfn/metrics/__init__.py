"""Metrics: immutable values that are merged first and divided last."""

from ddpfn.metrics.dormant import Dormant
from ddpfn.metrics.merging import by_text, merge_into, merge_ranks, own, scalars, settle
from ddpfn.metrics.values import Gather, Max, Mean, Metrics, Min, Sum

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
