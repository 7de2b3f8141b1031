"""Check by experiment that slices add up to the whole batch.

The trace of a loss shows its terms, but not whether a divisor is a count or a temperature, nor that
a value came from other rows. So at a few steps, some ranks compute some of their rows whole and in
two uneven slices. That picks each term's rule, and finds the scalars that no rule makes exact.
"""

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.checks import fitting
from ddpfn.checks.fitting import Tolerance
from ddpfn.checks.scratch import Scratch, Trial, whole_weights
from ddpfn.core.rows import to_device
from ddpfn.gradients.job import Job
from ddpfn.loss.plan import Place, Plan
from ddpfn.loss.rules import LOSS, Key, Rule
from ddpfn.state.state import TrainState
from ddpfn.state.walks import params_of
from ddpfn.util import captured, rng, tree
from ddpfn.util.still import Still

_AUDITORS, _MOST_ROWS, _LARGEST_GROUP, _RERUNS = 4, 32, 8, 3
# A uniform draw is held low and then high, since either may empty a random mask.
_LEVELS = (0.03, 0.97)


@attrs.frozen
class Finding:
    """One rank's result."""

    rows: int = 0
    #: The rules that fit each term, and as `Plan.has_fixed_term_count`.
    fits: dict[Key, set[Rule]] = attrs.Factory(dict)
    has_fixed_term_count: Mapping[Place, bool] = attrs.Factory(dict)
    #: As `Plan.over_targets`.
    over_targets: frozenset[Key] = frozenset()
    #: For each scalar that is not exact, words for how far off it is.
    wrong: dict[Any, str] = attrs.Factory(dict)
    #: The loss is exact only on slices whose rows are a multiple of this.
    group_size: int = 1
    rehearses: bool = False
    calls_distributed: bool = False
    #: Why the experiment could not be made.
    obstacle: str | None = None
    #: The name of a weight that each call of the loss changes again.
    rewrites: str | None = None
    #: In how many of the two slices each term was not zero. Zeros fit any rule.
    live: dict[Key, int] = attrs.Factory(dict)


def audit(plan: Plan, job: Job, share: Any, state: TrainState, scratch: Scratch) -> list[Finding]:
    """The findings of the ranks that audit. There are none if the batch is not split."""
    here = job.here
    group, sizes = here.run.group, [rows for _, rows in job.cut.slices]
    by_rank = group.gather_objects(
        f"{job.name}, before its audit", None if job.cut.unclear else sizes
    )
    if None in by_rank or sum(map(len, by_rank[:1] if here.call.replicated else by_rank)) < 2:
        return []
    common = math.gcd(*(rows for one in by_rank for rows in one))
    group_sizes = [n for n in range(1, _LARGEST_GROUP + 1) if common % n == 0]
    auditors = [rank for rank, one in enumerate(by_rank) if one][:_AUDITORS]
    params, rows, lent = whole_weights(params_of(state)), job.cut.rows, None
    if len(auditors) > 1 and min(sum(by_rank[rank]) for rank in auditors) < 2 * group_sizes[-1]:
        mine = (share, rows) if group.rank in auditors and rows <= _MOST_ROWS else None
        shares = group.gather_objects(f"{job.name}, in its audit", mine)
        others = [shares[rank] for rank in auditors if rank != group.rank and shares[rank]]
        lent = to_device(others[0], here.run.device) if others else None
    finding = None
    if group.rank in auditors:
        with (
            rng.preserved(),
            captured.restored(job.fn),
            warnings.catch_warnings(action="ignore"),
            torch.compiler.set_stance("force_eager"),
            scratch.holding(params, state.buffers),
        ):
            finding = _Auditor(plan, job, scratch).finding(share, lent, group_sizes)
        if scratch.writes.repeated:  # The slices had other weights than the whole.
            finding = Finding(rewrites=scratch.writes.repeated)
    return [
        one
        for one in group.gather_objects(f"{job.name}, after its audit", finding)
        if one is not None
    ]


class _Auditor:
    def __init__(self, plan: Plan, job: Job, scratch: Scratch) -> None:
        self._plan, self._job, self._here, self._scratch = plan, job, job.here, scratch
        self._slice = max(rows for _, rows in job.cut.slices)

    def finding(self, share: Any, lent: tuple[Any, int] | None, group_sizes: list[int]) -> Finding:
        """Rows may come in pairs or larger groups, which the real slices keep together."""
        findings: list[Finding] = []
        rule = self._here.settings.rows
        for group_size in group_sizes:
            batch, rows = share, self._job.cut.rows
            stills = [Still(level, alone=True) for level in _LEVELS]
            try:
                if rows < 2 * group_size and lent is not None:
                    batch, rows = rule.joined(batch, rows, lent[0]), rows + lent[1]
                if rows < 2 * group_size:
                    continue
                groups = max(2, min(self._slice, _MOST_ROWS) // group_size)
                bounds = 0, max(1, groups // 4) * group_size, groups * group_size
                found = self._experiment(batch, rows, bounds, stills[0])
                if stills[0].levelled and not found.wrong:
                    found = _both(found, self._experiment(batch, rows, bounds, stills[1]))
                if not found.wrong and _has_unproven_sum(found):
                    found = self._with_rows_twice(found, batch, rows, stills[0])
            except Exception as error:
                if any(still.blocked for still in stills):
                    return Finding(calls_distributed=True)
                found = Finding(obstacle=f"{type(error).__name__}: {error}"[:200])
            if not (found.wrong or found.obstacle):
                # A loss may fail on one row, as with squeeze(), without needing groups.
                return attrs.evolve(
                    found, group_size=group_size if any(f.wrong for f in findings) else 1
                )
            findings.append(found)
        return min(findings, key=lambda one: one.obstacle is not None, default=Finding())

    def _with_rows_twice(self, first: Finding, batch: Any, rows: int, still: Still) -> Finding:
        """A sum doubles with its rows, and a term that divides by a count of its own does not."""
        rule, size = self._here.settings.rows, first.rows
        try:
            part = rule.cut(batch, rows, 0, size)
            twice = rule.joined(part, size, part)
            return _both(first, self._experiment(twice, 2 * size, (0, size, 2 * size), still))
        except Exception:  # Not every kind of batch can be joined.
            return first

    def _experiment(
        self, batch: Any, rows: int, bounds: tuple[int, int, int], still: Still
    ) -> Finding:
        here, (_, middle, size) = self._here, bounds
        plan = self._plan

        def run(*cuts: tuple[int, int], nudge: int = 0) -> Trial:
            parts = [(here.settings.rows.cut(batch, rows, a, b), b - a) for a, b in cuts]
            parts, light = tree.map_tensors(Tensor.clone, parts), size > self._slice
            return self._scratch.run(plan, self._job, parts, still, light=light, nudge=nudge)

        whole, sliced = run((0, size)), run((0, middle), (middle, size))
        tolerance = Tolerance.of(still.dtypes, here.run.device)
        plan = attrs.evolve(
            plan, has_fixed_term_count=fitting.fixed_term_counts(plan, [whole, sliced])
        )
        plan = attrs.evolve(
            plan, over_targets=plan.over_targets | fitting.over_targets(plan, whole)
        )
        stale = plan.has_fixed_term_count != self._plan.has_fixed_term_count or any(
            term.may_count is not None for _, found in sliced.slices for term in found.get(LOSS, ())
        )
        while True:
            fits, errors = fitting.fits(plan, whole, sliced, tolerance)
            _excuse_branches(plan, whole, sliced, fits, errors)
            self._mark_counts_of_shares(plan, whole, fits)
            chosen = {key: min(found, default=Rule.ROWS) for key, found in fits.items()}
            if stale or chosen != _rules_in_use(plan, whole, chosen):
                plan = attrs.evolve(plan, rules={**plan.rules, **chosen})
                sliced, stale = run((0, middle), (middle, size)), False
            wrong = _verdicts(whole, sliced, errors, tolerance)
            if not wrong or tolerance.reruns:
                return Finding(
                    size,
                    fits,
                    plan.has_fixed_term_count,
                    plan.over_targets,
                    wrong,
                    rehearses=sliced.rehearsed,
                    live=fitting.slices_with_a_value(plan, sliced),
                )
            reruns = tuple(run((0, size), nudge=seed) for seed in range(1, _RERUNS + 1))
            tolerance = attrs.evolve(tolerance, reruns=reruns)

    def _mark_counts_of_shares(self, plan: Plan, whole: Trial, fits: dict[Key, set[Rule]]) -> None:
        """A count that `collate_fn` or the step took of the rank's share looks like a constant."""
        call, rows = self._here.call, self._job.cut.rows
        loaded = [leaf for _, leaf in tree.leaves(call.batch) if _is_number(leaf)]
        held = [] if call.is_built_in else _numbers_in_closure(self._job.fn)
        for name, terms in whole.slices[0][1].items():
            for key, term in plan.keyed(name, terms):
                of_share = term.divisor in loaded or (term.divisor == rows and rows in held)
                if fits.get(key) == {Rule.SUM} and term.divisor is not None and of_share:
                    fits[key] = {Rule.SHARE}


def _has_unproven_sum(found: Finding) -> bool:
    """A term that is zero in one of two slices adds up like a sum, whatever it is."""
    sums = (
        key for key, rules in found.fits.items() if Rule.SUM in rules and Rule.COUNT not in rules
    )
    return any(found.live.get(key) == 1 for key in sums)


def _is_number(leaf: Any) -> bool:
    return type(leaf) in (int, float) or getattr(leaf, "shape", None) == ()


def _numbers_in_closure(fn: Any) -> list[Any]:
    found = []
    for cell in getattr(fn, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            found += [cell.cell_contents] * _is_number(cell.cell_contents)
    return found


def _rules_in_use(plan: Plan, whole: Trial, keys: dict[Key, Rule]) -> dict[Key, Rule]:
    [(_, terms)] = fitting.keyed(plan, whole)
    return {key: plan.rule_for(key, term) for key, term in terms.items() if key in keys}


def _excuse_branches(
    plan: Plan, whole: Trial, sliced: Trial, fits: dict[Key, set[Rule]], errors: dict[Key, float]
) -> None:
    """Where slices take other branches than the whole, their terms are tried together, by rows."""
    known = {k for name, terms in whole.slices[0][1].items() for k, _ in plan.keyed(name, terms)}
    for _, scalars in sliced.slices:
        for name, terms in scalars.items():
            new = [k for k, t in plan.keyed(name, terms) if k not in known and t.factor * t.value]
            for key in [*new, *(key for key in errors if key[0] == name)] if new else ():
                fits[key] = {Rule.ROWS}
                errors.pop(key, None)


def _verdicts(
    whole: Trial, sliced: Trial, errors: dict[Key, float], tolerance: Tolerance
) -> dict[Any, str]:
    wrong = {key[0]: f"one of its terms is {_percent(error)} off" for key, error in errors.items()}
    for name, error in fitting.wrong_values(whole, sliced, tolerance).items():
        wrong[name] = f"its value is {_percent(error)} off"
    error, matters = fitting.gradient_error(whole, sliced, tolerance)
    if matters or (LOSS in wrong and error):
        also = f", and {wrong[LOSS]}" if LOSS in wrong else ""
        wrong[LOSS] = f"its gradient is {_percent(error)} off{also}"
    return wrong


def _percent(fraction: float) -> str:
    if not math.isfinite(fraction):
        return "far"
    return f"{100 * fraction:.{0 if fraction >= 0.1 else 2 if fraction >= 1e-4 else 6}f}%"


def _both(first: Finding, second: Finding) -> Finding:
    fits = {key: found & first.fits.get(key, found) for key, found in second.fits.items()}
    live, rehearses = first.live | second.live, first.rehearses or second.rehearses
    return attrs.evolve(second, fits=first.fits | fits, live=live, rehearses=rehearses)
