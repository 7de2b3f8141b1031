"""Check by experiment that slices add up to the whole batch.

The trace of a loss shows its terms, but not whether a divisor is a count or a temperature, nor that
a value came from other rows. So at a few steps, some ranks make the experiment of `auditor.py`.
This module chooses those ranks and their rows.
"""

import functools
import math

from ddpfn.checks.auditor import MOST_ROWS, Auditor, Finding
from ddpfn.checks.scratch import Scratch
from ddpfn.core.rows import to_device
from ddpfn.core.sizes import size_of
from ddpfn.gradients import joining
from ddpfn.gradients.cut import Cut
from ddpfn.gradients.job import Job
from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import LOSS
from ddpfn.state.state import TrainState

_AUDITORS, _LARGEST_GROUP, _FEW_ROWS = 4, 8, 4
#: A loss that fails on fewer rows is tried on a whole global batch, if that is no larger.
LARGEST_BATCH = 1024
#: A trial on more rows than a slice has may make a tensor of so many bytes.
_ROOM = 256 << 20
_UNCOUNTED = "a batch whose rows cannot be counted (see ddpfn.with_rows)"


def audit(plan: Plan, job: Job, state: TrainState, scratch: Scratch) -> list[Finding]:
    """The findings of the ranks that audit. There are none if the batch is not split."""
    here, group = job.here, job.here.run.group
    sizes = None if job.cut.unclear else [rows for _, rows in job.cut.slices]
    row_size = size_of(job.share) // max(1, job.cut.rows)
    told = group.gather_objects(f"{job.name}, before its audit", (sizes, row_size))
    by_rank = [one for one, _ in (told[:1] if here.call.replicated else told)]
    if None in by_rank:
        return [Finding(obstacle=_UNCOUNTED)] * (len(by_rank) > 1)
    if sum(map(len, by_rank)) < 2:
        return []
    common = math.gcd(*(rows for one in by_rank for rows in one))
    group_sizes = [n for n in range(1, _LARGEST_GROUP + 1) if common % n == 0]
    shares, lent = list(map(sum, by_rank)), None
    auditors = [rank for rank, rows in enumerate(shares) if rows][:_AUDITORS]
    if len(auditors) > 1 and min(shares[rank] for rank in auditors) < 2 * group_sizes[-1]:
        lends = group.rank in auditors and job.cut.rows <= MOST_ROWS
        mine = (job.share, job.cut.rows) if lends else None
        offers = group.gather_objects(f"{job.name}, lending rows to its audit", mine)
        others = [offers[rank] for rank in auditors if rank != group.rank and offers[rank]]
        lent = to_device(others[0], here.run.device) if others else None
    auditor, own = Auditor(plan, job, scratch), _on_short_rows(job)
    on_own_rows = functools.partial(
        Auditor(plan, own, scratch).finding, own.share, own.cut.rows, lent, group_sizes
    )
    findings = scratch.on_some_ranks(job, state, auditors, on_own_rows)

    def on_the_first(rows: int, gradients: bool) -> list[Finding]:
        """One rank's finding on the first rows of the global batch."""
        needed = sum(shares[: group.rank]) < rows or here.call.replicated
        try:
            batch, size, _ = joining.joined(job.share, job.cut.rows * needed, here, pad=True)
        except Exception:  # Not every kind of batch can be joined.
            return []
        experiment = functools.partial(auditor.finding, batch, size, None, group_sizes, rows)
        return scratch.on_some_ranks(job, state, auditors[:1], experiment, gradients)

    # A few rows may hold no triplet, or too few for a top-k. Then rank 0 takes more.
    total, largest = sum(shares), max(map(max, filter(None, by_rank)))
    widest = max(size for _, size in told)
    for rows in sorted({min(total, MOST_ROWS, max(8 * largest, 16)), total}):
        all_failed = all(one.obstacle for one in findings)
        needs_all = all_failed and rows <= LARGEST_BATCH
        if any(one.is_conclusive for one in findings) or (rows > MOST_ROWS and not needs_all):
            break
        for one in on_the_first(rows, gradients=True):
            failure = Finding(rows, wrong={LOSS: f"it fails with {one.obstacle}"})
            findings.append(failure if one.fails_on_a_part else one)

    # A loss may look across rows only once it has enough of them, as `topk(min(32, len(x)))` does,
    # or only if a rare row is among them.
    if _leaves_room_for_doubt(plan, findings):
        room = min(int(_ROOM / (one.growth * widest or 1)) for one in findings if one.rows)
        if (rows := min(total, LARGEST_BATCH, room)) > max(one.rows for one in findings):
            findings += [one for one in on_the_first(rows, gradients=False) if one.wrong]
    return findings


def _on_short_rows(job: Job) -> Job:
    """Of a deal, the slice with the most rows, which cost least. `collation.py` tries long ones."""
    batch, rows = max(job.cut.slices, key=lambda one: one[1], default=(None, 0))
    if job.cut.order is None or rows < _FEW_ROWS:
        return job
    return job._replace(share=batch, cut=Cut([(batch, rows)], rows, job.cut.most))


def _leaves_room_for_doubt(plan: Plan, findings: list[Finding]) -> bool:
    """Whether the loss has passed, but in a new form or on very few rows."""
    if any(one.wrong or one.calls_distributed for one in findings):
        return False
    if not any(one.has_values for one in findings):
        return False
    is_new = any(not one.form <= plan.evidence.form for one in findings)
    return is_new or 0 < max(one.rows for one in findings) < _FEW_ROWS
