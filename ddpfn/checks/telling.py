"""Tell the user of a loss or a metric that depends on how its batch is split."""

import warnings
from collections.abc import Mapping
from typing import Any

from ddpfn.core.context import Run
from ddpfn.loss.rules import LOSS
from ddpfn.step import name_of
from ddpfn.util.exceptions import SplitWarning

_FOR_A_LOSS = (
    "If it looks across rows, join them first with ddpfn.all_gather(x), or add up their totals "
    "with ddpfn.all_sum(total): both work under with_no_sync. If it is a total over a count, "
    "return ddpfn.Mean(total, count). If rows come in pairs, make each pair one row."
)
_FOR_A_METRIC = (
    "Return it as ddpfn.Mean(total, count), Sum, Max or Min, or as Gather(..., then=...) if it "
    "looks across rows."
)


def warn_of(fn: Any, inexact: Mapping[Any, str], run: Run) -> None:
    """Once a run for each scalar. Every rank warns, so that a strict filter stops them all."""
    code = id(getattr(fn, "__code__", fn))
    names = [name for name in inexact if run.first_time(f"split {code} {name!r}")]
    parts = []
    for name in sorted(names, key=lambda name: name != LOSS):
        what = "The loss" if name == LOSS else f"The metric {name!r}"
        parts.append(f"{what} of {name_of(fn)} depends on how the batch is split. {inexact[name]}")
        parts += [_FOR_A_LOSS] if name == LOSS else []
    if names:
        parts += [_FOR_A_METRIC] if names != [LOSS] else []
        # Only rank 0's is shown. Recording the others still lets a filter make them errors.
        with warnings.catch_warnings(record=run.world.rank > 0):
            text = " ".join([*parts, "To accept this, add ddpfn.with_audit(False)."])
            warnings.warn(text, SplitWarning, stacklevel=2)
