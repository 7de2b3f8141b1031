"""What a pass notes of its rows' order and widths, by which the plan Dealt is kept or refused."""

import re
from typing import Any

from torch import Tensor

from ddpfn import metrics
from ddpfn.core.sizes import fields_of
from ddpfn.gradients import notes
from ddpfn.gradients.job import Job
from ddpfn.loss.plan import Plan
from ddpfn.util import rng, tree


def is_reordered(job: Job) -> bool:
    """Whether this rank's rows are out of the dataset's order."""
    return job.deals and (job.cut.order is not None or job.here.call.places is not None)


def form_of(job: Job) -> set[int]:
    """Each field that is first padded to different widths is a change of form."""
    widths = [_widths_of(batch) for batch, _ in job.cut.slices]
    shared = set.intersection(*map(set, widths)) if widths else ()
    ragged = (at for at in shared if len({one[at] for one in widths}) > 1)
    # A list of rows has a path for each, and would bring a new form with each length.
    return {notes.REORDERED, *(rng.mix(re.sub(r"(?<=.)\[\d+\]", "", at)) for at in ragged)}


def has_changed_its_batch(job: Job) -> bool:
    """Whether a step of the user's has worked on rows that `lengths` have chosen."""
    call = job.here.call
    may_have = call.outline is not None and call.places is not None and job.cut.order is None
    return may_have and not job.here.is_as_loaded(job.share)


def can_be_put_in_order(values: dict[Any, Any], rows: int, plan: Plan) -> bool:
    """`values` has None for each plain scalar."""
    return all(
        metric is None or name in plan.shape_metrics or metrics.allows_any_order(metric, rows)
        for name, metric in values.items()
    )


def kind_of_row(job: Job) -> tuple[int, int] | None:
    """As `Note.widths`."""
    call = job.here.call
    if call.collation is None or not job.cut.slices or job.answer:
        return None
    return hash(frozenset(_widths_of(job.share).values())), rng.mix(fields_of(call.batch))


def _widths_of(batch: Any) -> dict[str, tuple[int, ...]]:
    leaves = tree.leaves(batch)
    return {at: tuple(leaf.shape[1:]) for at, leaf in leaves if isinstance(leaf, Tensor)}
