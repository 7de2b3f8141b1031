"""One rank's part in an audit: compute some rows whole and in two uneven slices, and compare.

That picks each term's rule, and finds the scalars that no rule makes exact.
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import attrs

from ddpfn.checks import fitting, linearity
from ddpfn.checks.fitting import Tolerance
from ddpfn.checks.scratch import Scratch, Trial
from ddpfn.core.sizes import size_of
from ddpfn.gradients.job import Job
from ddpfn.gradients.replay import CannotReplay
from ddpfn.loss.plan import Place, Plan
from ddpfn.loss.rules import LOSS, Key, Rule
from ddpfn.util import tree
from ddpfn.util.exceptions import is_out_of_memory, summary
from ddpfn.util.still import Still

MOST_ROWS = 32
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
    #: As `linearity.linear_in`.
    linear_in: frozenset[str] | None = frozenset()
    calls_distributed: bool = False
    #: Why the experiment could not be made.
    obstacle: str | None = None
    #: The obstacle came only once the rows were cut.
    fails_on_a_part: bool = False
    #: In how many of the two slices each term was not zero. Zeros fit any rule.
    live: dict[Key, int] = attrs.Factory(dict)
    #: Some term of the loss has been zero on these rows, and in every audit so far.
    has_a_blank_term: bool = False
    #: As `Plan.runs_on_every_rank`.
    changes_captured_state: bool = False
    form: frozenset[int] = frozenset()
    #: What of that it has done on no more rows than a real slice has, and the terms not zero there.
    form_in_a_slice: frozenset[int | Key] = frozenset()
    written_buffers: frozenset[str] = frozenset()
    #: It has a loss or a plain scalar. Otherwise, as in a prediction, there is little to compare.
    has_values: bool = False
    #: The bytes of its largest tensor, over the `size_of` the rows that it was run on.
    growth: float = 0

    @property
    def is_conclusive(self) -> bool:
        saw_it_all = self.rows > 0 and not self.has_a_blank_term
        return bool(self.wrong) or self.calls_distributed or saw_it_all


class Auditor:
    def __init__(self, plan: Plan, job: Job, scratch: Scratch) -> None:
        self._plan, self._job, self._here, self._scratch = plan, job, job.here, scratch
        self._failed_in_parts = self._ran_out = False

    def finding(
        self,
        share: Any,
        share_rows: int,
        lent: tuple[Any, int] | None,
        group_sizes: list[int],
        most: int | None = None,
    ) -> Finding:
        """Rows may come in pairs or larger groups, which the real slices keep together."""
        most = most or min(self._job.cut.largest, MOST_ROWS)
        while True:
            self._ran_out = False
            found = self._on_at_most(most, share, share_rows, lent, group_sizes)
            if not (self._ran_out and found.obstacle and most > 2):
                return found
            most //= 2

    def _on_at_most(
        self,
        most: int,
        share: Any,
        share_rows: int,
        lent: tuple[Any, int] | None,
        group_sizes: list[int],
    ) -> Finding:
        findings: list[Finding] = []
        rule = self._here.settings.rows
        for group_size in group_sizes:
            batch, rows = share, share_rows
            self._failed_in_parts = False
            stills = [Still(level, alone=True) for level in _LEVELS]
            try:
                if rows < 2 * group_size and lent is not None:
                    batch, rows = rule.joined([batch, lent[0]], rows, pad=True), rows + lent[1]
                if rows < 2 * group_size:
                    continue
                groups = max(2, most // group_size)
                # An odd number in the first part cuts apart any larger groups.
                bounds = 0, (groups // 4 | 1) * group_size, groups * group_size
                found = self._experiment(batch, rows, bounds, stills[0])
                if stills[0].levelled and not found.wrong:
                    found = _both(found, self._experiment(batch, rows, bounds, stills[1]))
                if not found.wrong and _has_unproven_sum(found):
                    found = self._with_rows_twice(found, batch, rows, stills[0])
            except Exception as error:
                if any(still.blocked for still in stills):
                    return Finding(calls_distributed=True)
                if is_out_of_memory(error):
                    self._ran_out = True
                    return Finding(obstacle=summary(error)[:200])
                found = Finding(
                    obstacle=summary(error)[:200], fails_on_a_part=self._failed_in_parts
                )
            if name := self._scratch.writes.repeated:
                text = f"each call changes the parameter {name!r} again, through .data"
                return Finding(found.rows, wrong={LOSS: text})
            if not (found.wrong or found.obstacle):
                # A loss may fail on one row, as with squeeze(), without needing groups.
                grouped = any(f.wrong for f in findings) or (
                    bool(findings) and self._fails_on(batch, rows, group_size + 1)
                )
                return attrs.evolve(found, group_size=group_size if grouped else 1)
            findings.append(found)
        return min(findings, key=lambda one: one.obstacle is not None, default=Finding())

    def _fails_on(self, batch: Any, rows: int, count: int) -> bool:
        try:
            part = self._here.settings.rows.cut(batch, rows, 0, count)
            self._scratch.run(self._plan, self._job, [(part, count)], Still(alone=True))
        except Exception:
            return True
        return False

    def _with_rows_twice(self, first: Finding, batch: Any, rows: int, still: Still) -> Finding:
        """A sum doubles with its rows, and a term that divides by a count of its own does not."""
        rule, size = self._here.settings.rows, first.rows
        try:
            part = rule.cut(batch, rows, 0, size)
            twice = rule.joined([part, part], size, pad=True)
            return _both(first, self._experiment(twice, 2 * size, (0, size, 2 * size), still))
        except Exception:  # Not every kind of batch can be joined.
            return first

    def _experiment(
        self, batch: Any, rows: int, bounds: tuple[int, int, int], still: Still
    ) -> Finding:
        here, (_, middle, size) = self._here, bounds
        plan = self._plan

        def cut(*cuts: tuple[int, int]) -> list[tuple[Any, int]]:
            return [(here.settings.rows.cut(batch, rows, a, b), b - a) for a, b in cuts]

        def run(slices: list[tuple[Any, int]], nudge: int = 0, scale: float = 1) -> Trial:
            return self._scratch.run(plan, self._job, slices, still, nudge, scale=scale)

        in_one, in_two = cut((0, size)), cut((0, middle), (middle, size))
        whole = run(in_one)
        plan = attrs.evolve(plan, written_buffers=plan.written_buffers.union(whole.buffers))
        try:
            if (linear_in := self._linear_in(plan, whole, in_two[1], still)) is None:
                plan = attrs.evolve(plan, backward_is_linear=False)
            sliced = run(in_two)
        except Exception as error:
            # Real ranks need no replay of their collectives, which has limits of its own.
            self._failed_in_parts = self._job.cut.most > 1 or not isinstance(error, CannotReplay)
            raise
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
                sliced, stale = run(in_two), False
            wrong = fitting.differences(whole, sliced, errors, tolerance)
            if not wrong or tolerance.reruns:
                break
            tolerance = tolerance.with_noise(functools.partial(run, in_one))
        if plan.backward_is_linear is False and LOSS not in wrong:
            runs = functools.partial(run, in_one), functools.partial(run, in_two)
            if linearity.clips_across_rows(
                *runs, self._scratch, attrs.evolve(tolerance, reruns=())
            ):
                wrong[LOSS] = "a clip in its backward gives another gradient, once that is large"
        for name in fitting.curved_across_rows(plan, whole, sliced):
            wrong.setdefault(name, "it takes a function that is not linear of a sum over the rows")
        if why := self._captured_fault(whole, sliced, tolerance):
            wrong.setdefault(LOSS, why)
        for name in fitting.normalising_no_rows(whole, sliced):
            wrong.setdefault(LOSS, f"each part gives all of its input to the BatchNorm {name!r}")
        live, largest = fitting.slices_with_a_value(plan, sliced), self._job.cut.largest
        in_a_slice = set[int | Key](whole.form if size <= largest else ())
        if size - middle <= largest:
            in_a_slice.update(sliced.form, live)
        return Finding(
            rows=size,
            changes_captured_state=any(whole.captured),
            fits=fits,
            has_fixed_term_count=plan.has_fixed_term_count,
            over_targets=plan.over_targets,
            wrong=wrong,
            rehearses=sliced.rehearsed,
            linear_in=linear_in,
            live=live,
            has_a_blank_term=_has_a_blank_term(plan, whole),
            form=whole.form | sliced.form,
            form_in_a_slice=frozenset(in_a_slice),
            has_values=bool(whole.values),
            growth=still.largest / max(1, size_of(in_one[0][0])),
            written_buffers=plan.written_buffers,
        )

    def _linear_in(
        self, plan: Plan, whole: Trial, part: tuple[Any, int], still: Still
    ) -> frozenset[str] | None:
        """It is tried when the loss changes, and when a parameter first has a gradient."""
        job, seen = self._job, plan.evidence
        [(rows, _)], differentiated = whole.slices, self._scratch.differentiated
        without_a_gradient = set(differentiated(rows, job)) - linearity.live(whole.grads)
        could_show = set(differentiated(part[1], job)) - without_a_gradient
        is_known = could_show <= (seen.linear_in if whole.form <= seen.form else set())
        if not job.train or is_known or plan.backward_is_linear is False:
            return frozenset()
        run = functools.partial(self._scratch.run, plan, job, [part], still)
        return linearity.linear_in(run, self._scratch, still, self._here.run.device)

    def _captured_fault(self, whole: Trial, sliced: Trial, tolerance: Tolerance) -> str | None:
        """A loss module's buffer is right only if each rank writes the whole's value, once."""
        first = sliced.captured[0]
        for name, wanted in whole.captured[0].items():
            errors = (
                name not in one or not one[name].equal(first[name]) for one in sliced.captured
            )
            if (
                self._job.cut.most > 1
                or any(errors)
                or tolerance.tensor_error(wanted, first[name], [])
            ):
                return f"each call changes {name}, which the loss has captured"
        return None

    def _mark_counts_of_shares(self, plan: Plan, whole: Trial, fits: dict[Key, set[Rule]]) -> None:
        """A count that `collate_fn` or the step took of the rank's share looks like a constant."""
        call, rows = self._here.call, self._job.cut.rows
        own = () if call.collated_whole or call.replicated else call.batch
        loaded = [leaf for _, leaf in tree.leaves(own) if _is_number(leaf)]
        is_fixed = call.is_built_in and not call.is_direct
        held = [] if is_fixed else _numbers_in_closure(self._job.fn)
        for name, terms in whole.slices[0][1].items():
            for key, term in plan.keyed(name, terms):
                of_share = term.divisor in loaded or (term.divisor == rows and rows in held)
                if fits.get(key) == {Rule.SUM} and term.divisor is not None and of_share:
                    fits[key] = {Rule.SHARE}


def _has_a_blank_term(plan: Plan, whole: Trial) -> bool:
    [(_, terms)] = fitting.keyed(plan, whole)
    values = {key: t.value for key, t in terms.items() if key[0] == LOSS and t.factor}
    blank = {key for key, value in values.items() if not abs(value) > 0} - plan.evidence.proven
    return bool(blank) or (whole.values.get(LOSS) == 0 and not plan.evidence.proven)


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


def _both(first: Finding, second: Finding) -> Finding:
    fits = {key: found & first.fits.get(key, found) for key, found in second.fits.items()}
    live, rehearses = first.live | second.live, first.rehearses or second.rehearses
    linear_in = None if first.linear_in is None else second.linear_in
    return attrs.evolve(
        second, fits=first.fits | fits, live=live, rehearses=rehearses, linear_in=linear_in
    )
