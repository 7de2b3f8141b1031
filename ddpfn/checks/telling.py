"""Words for a loss or a metric that depends on how its batch is split."""

import warnings
from collections.abc import Mapping
from typing import Any

from ddpfn.core.context import Run
from ddpfn.loss.plan import Whole
from ddpfn.loss.rules import LOSS
from ddpfn.util.exceptions import SplitWarning

CHANGED_BATCH = "The step changes its batch before the loss gets it."
WHOLE_AND_NOT_LINEAR = (
    "To be exact, every rank would run it on the global batch, but its backward changes a gradient "
    "in a way that depends on its size, as a clip in a hook does. Clip with max_grad_norm instead, "
    "or add ddpfn.with_local_statistics()."
)
OTHER_FIELDS = "The collate_fn gives some ranks' rows other fields than it gives others'."
METRIC_IN_ORDER = (
    "A metric may depend on the order of the rows, and is no Gather with one entry for each row."
)


def _subject(scalar: Any, fn: str) -> str:
    return f"The loss of {fn}" if scalar == LOSS else f"The metric {scalar!r} of {fn}"


def reason(fn: str, inexact: Mapping[Any, str]) -> str:
    """For the loss, or else for the first metric. `fn` is the loss function's name."""
    scalar = LOSS if LOSS in inexact else next(iter(inexact))
    return f"{_subject(scalar, fn)} depends on how the batch is split. {inexact[scalar]}"


def warn(text: str, run: Run) -> None:
    """Once a run. Every rank warns, so that a strict filter stops them all."""
    if run.first_time(text):
        # Only rank 0's is shown. Recording the others still lets a filter make them errors.
        with warnings.catch_warnings(record=run.world.rank > 0):
            warnings.warn(text, SplitWarning, stacklevel=2)


def warn_of_unchecked(fn: str, unchecked: Mapping[Any, str], run: Run) -> None:
    for scalar, why in unchecked.items():
        warn(
            f"{_subject(scalar, fn)} may depend on how the batch is split. {why} To be sure, "
            "return ddpfn.Mean(total, count), and look across rows only with ddpfn.all_gather and "
            "ddpfn.all_sum. To accept this, add ddpfn.with_local_statistics().",
            run,
        )


def warn_of_earlier_steps(why: str, count: int, run: Run) -> None:
    steps = "step" if count == 1 else f"{count} steps"
    warn(f"{why} The run is exact from here on, but its last {steps} may have been off.", run)


def remark_on_a_refused_deal(why: str, run: Run) -> None:
    if run.first_time(f"refused: {why}"):
        run.remarks.append(f"{why} So rows are not sorted by length, and slices keep more padding.")


def remark_on(whole: Whole, run: Run) -> None:
    names = sorted({name or "the model" for name, _ in whole.calls})
    if not run.first_time(whole.reason):
        return
    cheaper = "For less work, join only what it compares, with ddpfn.all_gather or ddpfn.all_sum."
    if names:
        listed = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
        run.remarks.append(
            f"{whole.reason} So every rank runs it on the global batch, and the ranks split only "
            f"the calls of {listed}. {cheaper}"
        )
    else:
        run.remarks.append(
            f"{whole.reason} So every rank runs all of it on the global batch, since it calls no "
            f"module that treats rows apart. {cheaper}"
        )
