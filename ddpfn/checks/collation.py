"""Check that it does no harm for each rank to collate its own rows.

A `collate_fn` may pad to the longest row, mix rows or draw random numbers, and then a share that is
collated by itself is no part of the global batch. Padding that the loss masks is harmless.
"""

import contextlib
import functools
from typing import Any

import torch

from ddpfn.checks import fitting
from ddpfn.checks.audit import MOST_ROWS
from ddpfn.checks.fitting import Tolerance
from ddpfn.checks.scratch import Scratch
from ddpfn.core.context import Collation
from ddpfn.core.rows import UnclearRows, to_device
from ddpfn.gradients.job import Job
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import LOSS
from ddpfn.state.state import TrainState
from ddpfn.util import rng, tree
from ddpfn.util.exceptions import summary
from ddpfn.util.still import Still

_APART = "The collate_fn gives other batches when each rank collates its own rows"
Slices = list[tuple[Any, int]]


def harm(plan: Plan, job: Job, state: TrainState, scratch: Scratch) -> str | None:
    """Why the global batch must be collated whole, if it must. A collective."""
    if (collation := job.here.call.collation) is None:
        return None
    experiment = functools.partial(_harm, collation, plan, job, scratch)
    return scratch.on_some_ranks(job, state, [0], experiment)[0]


def _harm(collation: Collation, plan: Plan, job: Job, scratch: Scratch) -> str | None:
    # An error in a row or in a collate_fn is for the step that loads it to report.
    with contextlib.suppress(Exception):
        rows, size = collation.rows(), plan.group_size
        groups = max(2, min(job.cut.largest, MOST_ROWS, len(rows)) // size)
        if len(rows) < groups * size:
            return None
        # The shortest and the longest are among them, and go to different parts.
        count, middle = groups * size, max(1, groups // 4) * size
        rows = [rows[n * (len(rows) - 1) // (count - 1)] for n in range(count)]
        whole, drew = _collated(collation, job, rows)
        apart = [_collated(collation, job, part)[0] for part in (rows[:middle], rows[middle:])]
        if not all(kept for _, kept in apart):
            return None
        cut = _cut_as(apart, whole, job)
        if cut is not None and not drew and _sums(cut) == _sums(apart):
            return None
        if cut is not None and drew:
            return "The collate_fn draws random numbers."
        is_exact = plan.whole is None and not plan.evidence.inexact
        if is_exact and job.share is job.here.call.batch:
            return _by_the_loss(plan, job, scratch, whole, apart, can_be_cut=cut is not None)
        # The step makes its own batch from the share, or the loss looks across rows.
        return None if cut is None else f"{_APART}."
    return None


def _collated(collation: Collation, job: Job, rows: list[Any]) -> tuple[tuple[Any, int], bool]:
    """The batch with its rows, and whether random numbers were drawn for it."""

    def generators() -> Any:
        return torch.get_rng_state().tolist(), rng.others()

    rng.reseed("audit")
    before = generators()
    batch, count = collation.collate(rows)
    return (to_device(batch, job.here.run.device), count), generators() != before


def _cut_as(apart: Slices, whole: tuple[Any, int], job: Job) -> Slices | None:
    """The parts of `whole` that have the rows of `apart`, or None if it cannot be cut."""
    middle, rule = apart[0][1], job.here.settings.rows
    try:
        bounds = (0, middle), (middle, rule.count(*whole))
        return [(rule.cut(*whole, a, b, True), b - a) for a, b in bounds]
    except UnclearRows:
        return None


def _sums(slices: Slices) -> list[Any]:
    leaves = tree.leaves(slices)
    return [(at, getattr(leaf, "shape", None), tree.fingerprint(leaf)) for at, leaf in leaves]


def _by_the_loss(
    plan: Plan, job: Job, scratch: Scratch, whole: tuple[Any, int], apart: Slices, can_be_cut: bool
) -> str | None:
    still = Still(alone=True)
    run_whole = functools.partial(scratch.run, plan, job, [whole], still)
    wanted = run_whole()
    try:
        got = scratch.run(plan, job, apart, still)
    except Exception as error:
        return (
            f"{_APART}, and the loss then fails with {summary(error)[:200]}."
            if can_be_cut
            else None
        )

    def differences(tolerance: Tolerance) -> dict[Any, str]:
        # A metric may count batches, so it alone is no reason to stop a run.
        declared = fitting.declared_differences(wanted, got, tolerance) if can_be_cut else {}
        plain = fitting.differences(wanted, got, {}, tolerance).items()
        return {
            k: f"{'the loss' if k == LOSS else repr(k)} differs: {v}" for k, v in plain
        } | declared

    tolerance = Tolerance.of(still.dtypes, job.here.run.device)
    found = differences(tolerance) and differences(tolerance.with_noise(run_whole))
    return f"{_APART}, and on {whole[1]} rows {next(iter(found.values()))}." if found else None
