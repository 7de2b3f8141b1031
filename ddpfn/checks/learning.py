"""Make a loss's next plan from what an audit or a pass has shown.

Everything here is a pure function of values that all ranks have, so their plans stay equal.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from ddpfn.checks.auditor import Finding
from ddpfn.gradients.job import Outcome
from ddpfn.gradients.notes import Note, Saw
from ddpfn.loss.plan import Plan, Whole
from ddpfn.loss.rules import LOSS, Key, Rule
from ddpfn.loss.tally import DIVISOR, SIDE, WIDTH, Tallies
from ddpfn.util import dtensor

# The audit's own rows may never show a rare term, so it is not sought without end.
_EXTRA_AUDITS = 4
_STEPS_WITHOUT_A_MASK = 3
_MOST_LAYOUTS = 64
_PADDED = "It takes a mean over rows that ranks have padded to different lengths: mask the padding."
_THRESHOLD = (
    "It puts a threshold on a mean, and parts of one batch have fallen on both sides of it."
)
_SKIPS = "A loop in it skips terms on some rows, so they cannot be told apart."
#: A scalar's name, and why it is not exact.
Fault = tuple[Any, str]


def _noting(plan: Plan, **evidence: Any) -> Plan:
    return attrs.evolve(plan, evidence=attrs.evolve(plan.evidence, **evidence))


def _faulted(plan: Plan, faults: Iterable[Fault], field: str = "inexact") -> Plan:
    """Each scalar keeps the first reason that was found."""
    old = getattr(plan.evidence, field)
    new = dict(old)
    for name, reason in faults:
        new.setdefault(name, reason)
    return plan if new == old else _noting(plan, **{field: new})


def _in_doubt(plan: Plan, faults: Iterable[Fault]) -> Plan:
    return _faulted(plan, faults, "unchecked")


def _terms(total: Note) -> Tallies:
    return {key: tally for key, tally in total.tallies.items() if len(key) > 1}


def _in_lockstep(plan: Plan) -> Plan:
    fault = LOSS, "It calls torch.distributed itself, which cannot be checked."
    return _in_doubt(attrs.evolve(plan, lockstep=True), [fault])


# From an audit.


def after_audit(plan: Plan, findings: list[Finding], on_mesh: bool) -> Plan:
    """`on_mesh`: the loss may call torch.distributed for the model's other dimensions."""
    for finding in findings:
        plan = _with_finding(plan, finding)
        if finding.calls_distributed and not on_mesh:
            plan = _in_lockstep(plan)
    fits, obstacles = plan.evidence.fits, [finding.obstacle for finding in findings]
    plan = _noting(plan, obstacle=obstacles[0] if all(obstacles) and not fits else None)
    rules = {key: min(fitting, default=Rule.ROWS) for key, fitting in fits.items()}
    misfits = (key for key, fitting in fits.items() if not fitting)
    plan = _faulted(
        plan, ((key[0], "No one way to weight it suits all batches.") for key in misfits)
    )
    mended = (k for k in plan.evidence.applied if fits.get(k) and plan.rules[k] not in fits[k])
    plan = _in_doubt(
        plan, ((key[0], "Earlier steps gave a term the wrong weight.") for key in mended)
    )
    return attrs.evolve(plan, rules={**plan.rules, **rules})


def _with_finding(plan: Plan, finding: Finding) -> Plan:
    old = plan.evidence
    fits = {key: old.fits.get(key, frozenset(new)) & new for key, new in finding.fits.items()}
    has_fixed_term_count = {
        place: new and plan.has_fixed_term_count.get(place, True)
        for place, new in finding.has_fixed_term_count.items()
    }
    linear_in = old.linear_in.union(finding.linear_in or ())
    is_not_linear = plan.backward_is_linear is False or finding.linear_in is None
    plan = attrs.evolve(
        plan,
        backward_is_linear=False if is_not_linear else bool(linear_in) or None,
        has_fixed_term_count={**plan.has_fixed_term_count, **has_fixed_term_count},
        over_targets=plan.over_targets | finding.over_targets,
        rehearses=plan.rehearses or finding.rehearses,
        runs_on_every_rank=plan.runs_on_every_rank or finding.changes_captured_state,
        group_size=max(plan.group_size, finding.group_size),
        written_buffers=plan.written_buffers | finding.written_buffers,
    )
    plan = _noting(
        plan,
        fits={**old.fits, **fits},
        proven=old.proven.union(finding.live),
        together=old.together | {frozenset(finding.fits)},
        form=old.form | finding.form,
        linear_in=linear_in,
    )
    wrong = finding.wrong.items()
    return _faulted(plan, ((k, f"On {finding.rows} rows cut in two, {how}.") for k, how in wrong))


def shows_a_change(plan: Plan, findings: list[Finding]) -> bool:
    """Whether the loss now does something that it did not do at the steps before."""
    seen = plan.evidence.form | plan.evidence.proven
    return any(not one.form_in_a_slice <= seen for one in findings)


def with_a_skipped_batchnorm(plan: Plan) -> Plan:
    return _faulted(plan, [(LOSS, "It calls a BatchNorm layer on some ranks' rows only.")])


def with_a_broken_group(plan: Plan) -> Plan:
    return _faulted(
        plan, [(LOSS, f"Its rows come in groups of {plan.group_size}, and one was cut.")]
    )


def as_whole(plan: Plan, reason: str) -> Plan:
    """Nothing is counted under Whole, so it keeps nothing of what was learnt of the terms."""
    whole = Plan(plan.parameter_shapes, deals=False, whole=Whole(reason), always_traces=True)
    clips = plan.backward_is_linear is False
    return attrs.evolve(whole, backward_is_linear=False) if clips else whole


def is_unaudited(plan: Plan, outcome: Outcome) -> bool:
    """Whether the pass has done something new, or has a term that audits have seen only as zero."""
    if Saw.OTHER_CALLS in outcome.total.saw:
        return True
    terms = _terms(outcome.total)
    if plan.whole is not None:
        seen = plan.evidence
        return not (outcome.total.form <= seen.form and _live(terms) <= seen.proven)
    is_known = outcome.total.form <= plan.evidence.form and plan.rules.keys() >= terms.keys()
    return not (is_known and outcome.written <= plan.written_buffers) or bool(_woken(plan, terms))


def _live(terms: Tallies) -> set[Key]:
    return {key for key, tally in terms.items() if tally.live}


def _woken(plan: Plan, terms: Tallies) -> list[Key]:
    seen = plan.evidence
    unproven = (key for key in terms.keys() - seen.proven if terms[key].live)
    return [key for key in unproven if seen.extra_audits.get(key, 0) < _EXTRA_AUDITS]


def with_audited(plan: Plan, outcome: Outcome) -> Plan:
    """Note that this pass's step has had its audit."""
    seen, terms = plan.evidence, _terms(outcome.total)
    if plan.whole is not None:
        return _noting(plan, form=seen.form | outcome.total.form, proven=seen.proven | _live(terms))
    tries = dict(seen.extra_audits)
    tries |= {key: tries.get(key, 0) + 1 for key in _woken(plan, terms)}
    unproven = (plan.dormant | terms.keys()) - seen.proven
    plan = attrs.evolve(
        plan, dormant=frozenset(k for k in unproven if tries.get(k, 0) < _EXTRA_AUDITS)
    )
    return _noting(plan, form=seen.form | outcome.total.form, extra_audits=tries)


# From a pass.


def with_more_care(plan: Plan, outcome: Outcome) -> Plan:
    """`plan` itself, unless the pass has cut a corner that this loss does not allow."""
    total = outcome.total
    if plan.whole is not None and Saw.INNER_BACKWARD in total.saw:
        return attrs.evolve(plan, whole=attrs.evolve(plan.whole, calls={}))
    # A batch that is not split needs no weights, and a second call might change something again.
    if Saw.MISSED_SHORTCUT in total.saw and outcome.was_split:
        return attrs.evolve(plan, always_traces=True)
    had_zero_count = any(tally.had_zero_count for tally in total.tallies.values())
    if had_zero_count and outcome.grads and not dtensor.all_finite(outcome.grads.values()):
        return attrs.evolve(plan, reads_counts_before_backward=True)
    if Saw.COMPILED_LOSS in total.saw and outcome.was_split and not plan.compiled:
        return attrs.evolve(plan, compiled=True)
    return plan


def after_pass(plan: Plan, outcome: Outcome, on_mesh: bool, collated_apart: bool) -> Plan:
    """`collated_apart`: each rank has collated its own rows, and ddpfn could do otherwise."""
    total, terms = outcome.total, _terms(outcome.total)
    plan = _with_rules_for(plan, terms)
    if total.saw & {Saw.OTHER_CALLS, Saw.MISSED_SHORTCUT}:
        plan = attrs.evolve(plan, always_traces=True)
    if outcome.grads is None:
        plan = attrs.evolve(plan, rehearses=True)
    if not outcome.was_split or plan.whole is not None:
        return plan
    if not outcome.written <= plan.written_buffers:
        plan = attrs.evolve(plan, written_buffers=plan.written_buffers | outcome.written)
    if not weights_stand(plan, total):
        return plan
    if Saw.TORCH_DISTRIBUTED in total.saw and not on_mesh:
        plan = _in_lockstep(plan)
    plan = _counting_unmasked_steps(plan, terms)
    if steps := plan.evidence.unmasked_steps:
        padded = ((key[0], _PADDED) for key, n in steps.items() if n >= _STEPS_WITHOUT_A_MASK)
        plan = (_faulted if collated_apart else _in_doubt)(plan, padded)
    if obstacle := plan.evidence.obstacle:
        # The ranks' buffers are averaged, which is far off for one that has a value for each row.
        fault = LOSS, f"Its audit failed with {obstacle.rstrip('.')}."
        plan = (_faulted if outcome.written else _in_doubt)(plan, [fault])
    plan = _faulted(plan, _unlike_slices(terms))
    if len(total.layouts) > 1 or not total.layouts <= plan.evidence.together:
        plan = _with_branches(plan, total.layouts)
        plan = _faulted(plan, _skipping_loops(plan, total.layouts))
    applied = {key for key, tally in terms.items() if tally.is_plain or tally.live}
    if applied <= plan.evidence.applied or not weights_stand(plan, total):
        return plan
    return _noting(plan, applied=plan.evidence.applied | applied)


def must_repeat(ran: Plan, now: Plan, outcome: Outcome, sliced: bool) -> bool:
    """Whether the pass that followed `ran` has given something else than `now` would."""
    if outcome.grads is None or ran.whole != now.whole or not weights_stand(now, outcome.total):
        return True
    if now.backward_is_linear is False and ran.backward_is_linear is not False:
        return True
    buffers_were_shared = sliced and ran.written_buffers != now.written_buffers
    return buffers_were_shared or ran.has_fixed_term_count != now.has_fixed_term_count


def weights_stand(plan: Plan, total: Note) -> bool:
    """Whether a pass has weighted every term as `plan` would."""
    return all(tally.rules == {plan.rules[key]} for key, tally in _terms(total).items())


def _with_rules_for(plan: Plan, terms: Tallies) -> Plan:
    """A new term keeps the rule that it was given. Where slices disagree, rows suit any term."""
    fits = plan.evidence.fits
    disputed = {k for k, t in terms.items() if t.misfit or (len(t.rules) > 1 and k not in fits)}
    if not disputed and plan.rules.keys() >= terms.keys():
        return plan
    guessed = {key: min(tally.rules) for key, tally in terms.items()}
    plan = attrs.evolve(plan, rules={**guessed, **plan.rules, **dict.fromkeys(disputed, Rule.ROWS)})
    return _noting(plan, fits={key: fit for key, fit in fits.items() if key not in disputed})


def _counting_unmasked_steps(plan: Plan, terms: Tallies) -> Plan:
    steps = dict(plan.evidence.unmasked_steps)
    for key, tally in terms.items():
        if tally.by_count and tally.count != tally.rough:
            steps[key] = -math.inf  # It has ignored some targets, so it does have a mask.
        elif tally.differs_in(WIDTH):
            # Rows may happen to be of one length within each rank, and so need no mask.
            steps[key] = steps.get(key, 0) + (1 if tally.by_count else _STEPS_WITHOUT_A_MASK)
    return plan if steps == plan.evidence.unmasked_steps else _noting(plan, unmasked_steps=steps)


def _unlike_slices(terms: Tallies) -> Iterator[Fault]:
    for key, tally in terms.items():
        if tally.differs_in(DIVISOR):
            yield key[0], "It divides a sum by a number that differs by rank."
        if tally.differs_in(SIDE):
            yield key[0], _THRESHOLD


def _with_branches(plan: Plan, layouts: set[frozenset[Key]]) -> Plan:
    """Two terms that no call has made together may be one term, from two branches."""
    together = plan.evidence.together | layouts
    if len(plan.evidence.together) < _MOST_LAYOUTS:
        plan = _noting(plan, together=together)
    rivals = {
        key
        for pair in itertools.combinations(frozenset().union(*layouts), 2)
        if pair[0][0] == pair[1][0]
        and any(plan.rules[key] is not Rule.ROWS for key in pair)
        and not any(one.issuperset(pair) for one in together)
        for key in pair
    }
    if not rivals:
        return plan
    plan = attrs.evolve(plan, rules={**plan.rules, **dict.fromkeys(rivals, Rule.ROWS)})
    by_rows = dict.fromkeys(rivals, frozenset([Rule.ROWS]))
    plan = _noting(plan, fits={**plan.evidence.fits, **by_rows})
    return _faulted(
        plan, ((key[0], "Slices take different branches through it.") for key in rivals)
    )


def _skipping_loops(plan: Plan, layouts: set[frozenset[Key]]) -> Iterator[Fault]:
    """A loop's terms are known by their order, so one that is skipped shifts the others."""
    for key in {key for one in plan.evidence.together | layouts for key in one if key[-1] > 0}:
        first = (*key[:-1], 0)
        alike = {plan.rules.get(first), plan.rules.get(key)} in ({Rule.SUM}, {Rule.ROWS})
        if not alike and any(first in one and key not in one for one in layouts):
            yield key[0], _SKIPS
