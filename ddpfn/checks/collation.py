"""Check that it does no harm to collate a share or a slice by itself, or to sort rows by length.

A `collate_fn` may pad to the longest row, mix rows or draw random numbers, and then rows that are
collated by themselves are no part of the global batch. Padding that the loss masks is harmless.
"""

import contextlib
import functools
from typing import Any, NamedTuple

from torch import Tensor

from ddpfn.checks import fitting, telling
from ddpfn.checks.auditor import MOST_ROWS
from ddpfn.checks.fitting import Tolerance
from ddpfn.checks.scratch import Scratch, Trial
from ddpfn.core.context import Collation
from ddpfn.core.rows import UnclearRows, to_device
from ddpfn.core.sizes import outline_of, size_of
from ddpfn.gradients.cut import Slices
from ddpfn.gradients.job import Job
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import LOSS
from ddpfn.state.state import TrainState
from ddpfn.util import tree
from ddpfn.util.exceptions import is_out_of_memory, summary
from ddpfn.util.still import Still

_APART = "The collate_fn gives other batches when each rank collates its own rows"
_SORTED = "The result changes when rows are sorted by length and collated in slices"
_DRAWS = "The collate_fn draws random numbers."
#: Each is padded to the longest row, so a few cost as much as a whole slice of a deal.
_DEALT_ROWS = 4
_MOST_FIELDS = 16


def harm(plan: Plan, job: Job, state: TrainState, scratch: Scratch) -> str | None:
    """Why the global batch must be collated whole, if it must. A collective."""
    if (collation := job.here.call.collation) is None or job.here.run.group.size == 1:
        return None
    experiment = functools.partial(_harm, collation, plan, job, scratch)
    return scratch.on_some_ranks(job, state, [0], experiment)[0]


class Verdict(NamedTuple):
    #: Why the plan cannot be Dealt.
    reason: str | None = None
    #: As in `Plan`.
    shape_metrics: frozenset[Any] = frozenset()


def on_a_deal(
    plan: Plan, job: Job, state: TrainState, scratch: Scratch, has_passed: bool
) -> Verdict | None:
    """None if this batch is not dealt. A collective.

    Unless the loss `has_passed` before, a check that cannot be made refuses the deal.
    """
    call, group = job.here.call, job.here.run.group
    if not job.deals or call.collation is None:
        return None
    dealt = group.gather_objects(f"{job.name}, checking its deal", job.cut.order is not None)
    if not any(dealt) and call.places is None:
        return None
    if plan.group_size > 1:
        return Verdict(f"The loss takes its rows in groups of {plan.group_size}.")
    if job.here.settings.local_statistics:
        return Verdict()
    if plan.lockstep or plan.evidence.obstacle:
        return Verdict("The loss could not be audited.")
    if plan.evidence.inexact:
        return Verdict("The loss or a metric depends on which rows are run together.")
    # A rank whose own slices were worth sorting is sure to have a long row and a short one.
    experiment = functools.partial(_on_a_deal, call.collation, plan, job, scratch, has_passed)
    return scratch.on_some_ranks(job, state, [dealt.index(max(dealt))], experiment)[0]


def _spaced(rows: list[Any], count: int) -> list[Any]:
    """The shortest and the longest are among them, and at its two ends."""
    return [rows[n * (len(rows) - 1) // (count - 1)] for n in range(count)]


def _harm(collation: Collation, plan: Plan, job: Job, scratch: Scratch) -> str | None:
    # An error in a row or in a collate_fn is for the step that loads it to report.
    with contextlib.suppress(Exception):
        rows, size = collation.rows(), plan.group_size
        groups = max(2, min(job.cut.largest, MOST_ROWS, len(rows)) // size)
        if len(rows) < groups * size:
            return None
        rows, middle = _spaced(rows, groups * size), max(1, groups // 4) * size
        whole, drew = _collated(collation, job, rows)
        apart = [_collated(collation, job, part)[0] for part in (rows[:middle], rows[middle:])]
        if not all(kept for _, kept in apart):
            return None
        cut = _cut_as(apart, whole, job)
        if cut is not None and not drew and outline_of(cut) == outline_of(apart):
            return None
        if cut is not None and drew:
            return _DRAWS
        is_exact = plan.whole is None and not plan.evidence.inexact
        if is_exact and job.here.is_as_loaded(job.share):
            found, _ = _differences(plan, job, scratch, whole, apart, None, cut is not None)
            return f"{_APART}, and {next(iter(found.values()))}." if found else None
        # The step makes its own batch from the share, or the loss looks across rows.
        return None if cut is None else f"{_APART}."
    return None


def _on_a_deal(
    collation: Collation, plan: Plan, job: Job, scratch: Scratch, has_passed: bool
) -> Verdict:
    problem = telling.CHANGED_BATCH
    counts = {max(2, min(job.cut.largest, _DEALT_ROWS)), 2}
    for count in sorted(counts, reverse=True) if job.here.is_as_loaded(job.share) else ():
        try:
            return _sorted_and_apart(collation, plan, job, scratch, count)
        except Exception as error:
            problem = f"A check of rows sorted by length failed with {summary(error)[:200]}."
            if not is_out_of_memory(error):
                break
    return Verdict(None if has_passed else problem)


def _sorted_and_apart(
    collation: Collation, plan: Plan, job: Job, scratch: Scratch, count: int
) -> Verdict:
    if len(rows := collation.rows()) < 2:
        return Verdict()
    count = len(rows := _telling(rows, min(count, len(rows))))
    # In the batch that one process would run, rows have other places and other neighbours.
    shuffled = [*range(1, count, 2), *range(0, count, 2)]
    verdict, has_metrics = _in_this_order(collation, plan, job, scratch, rows, shuffled)
    if count == 2 and has_metrics and not verdict.reason:  # A collate_fn may sort them that way.
        return _in_this_order(collation, plan, job, scratch, rows, [0, 1])[0]
    return verdict


def _telling(rows: list[Any], count: int) -> list[Any]:
    """`count` of them, and the largest by any field in which those are all smaller."""
    chosen = _spaced(list(range(len(rows))), count)
    fields = [dict(tree.children(row) or ()) for row in rows]
    for key in list(fields[0])[:_MOST_FIELDS]:
        sizes = [size_of(one.get(key)) for one in fields]
        if len({sizes[number] for number in chosen}) == 1 and max(sizes) > sizes[chosen[0]]:
            chosen.append(sizes.index(max(sizes)))
    return [rows[number] for number in sorted(chosen)]


def _in_this_order(
    collation: Collation,
    plan: Plan,
    job: Job,
    scratch: Scratch,
    rows: list[Any],
    shuffled: list[int],
) -> tuple[Verdict, bool]:
    """Compare the rows in two sorted slices with them `shuffled`. Also, whether it has metrics."""
    count, middle = len(rows), len(rows) // 2
    whole, drew = _collated(collation, job, [rows[number] for number in shuffled])
    if drew:
        return Verdict(_DRAWS), False
    apart = [_collated(collation, job, part)[0] for part in (rows[:middle], rows[middle:])]
    if whole[1] < count:
        raise ValueError("the collate_fn has dropped one of them")
    order = list(map(shuffled.index, range(count)))
    found, wanted = _differences(plan, job, scratch, whole, apart, order, can_be_cut=True)
    of_shapes = frozenset[Any]()
    if LOSS not in found and found.keys() & wanted.declared.keys():
        # A count of padded tokens is meant to change. Other rows of this shape leave it alone.
        alike = _collated(collation, job, rows[-1:] * count)[0]
        other = scratch.run(plan, job, [alike], Still(alone=True)).declared
        same = (name for name, one in wanted.declared.items() if _equal(one, other.get(name, {})))
        of_shapes = frozenset(found.keys() & same)
    how = next((text for name, text in found.items() if name not in of_shapes), None)
    return Verdict(how and f"{_SORTED}: {how}.", of_shapes), bool(wanted.declared)


def _equal(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[at].equal(second[at]) for at in first)


def _collated(collation: Collation, job: Job, rows: list[Any]) -> tuple[tuple[Any, int], bool]:
    """The batch with its rows, and whether random numbers were drawn for it."""
    batch, count, drew = collation.collate(rows)
    return (to_device(batch, job.here.run.device), count), drew


def _cut_as(apart: Slices, whole: tuple[Any, int], job: Job) -> Slices | None:
    """The parts of `whole` that have the rows of `apart`, or None if it cannot be cut."""
    middle, rule = apart[0][1], job.here.settings.rows
    try:
        bounds = (0, middle), (middle, rule.count(*whole))
        return [(rule.cut(*whole, a, b, True), b - a) for a, b in bounds]
    except UnclearRows:
        return None


def _differences(
    plan: Plan,
    job: Job,
    scratch: Scratch,
    whole: tuple[Any, int],
    apart: Slices,
    order: list[int] | None,
    can_be_cut: bool,
) -> tuple[dict[Any, str], Trial]:
    """Words for each value that differs on `apart`, and the trial of `whole`.

    `order` is as in `Cut`.
    """
    still = Still(alone=True)
    run_whole = functools.partial(scratch.run, plan, job, [whole], still)
    wanted = run_whole()
    try:
        got = scratch.run(plan, job, apart, still, order=order)
    except Exception as error:
        return {
            None: f"the loss then fails with {summary(error)[:200]}"
        } if can_be_cut else {}, wanted

    def differences(tolerance: Tolerance) -> dict[Any, str]:
        # A metric may count batches, so it alone is no reason to stop a run.
        declared = fitting.declared_differences(wanted, got, tolerance) if can_be_cut else {}
        plain = fitting.differences(wanted, got, {}, tolerance).items()
        return {
            k: f"{'the loss' if k == LOSS else repr(k)} differs: {v}" for k, v in plain
        } | declared

    tolerance = Tolerance.of(still.dtypes, job.here.run.device)
    found = differences(tolerance) and differences(tolerance.with_noise(run_whole))
    return {name: f"on {whole[1]} rows {text}" for name, text in found.items()}, wanted
