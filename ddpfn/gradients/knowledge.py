"""What a run has found out about one loss function, and what it has to tell the user."""

import itertools
import math
import warnings
from typing import Any

from ddpfn.core.context import Run
from ddpfn.core.step import name_of
from ddpfn.gradients import audit, notes
from ddpfn.gradients.notes import Note
from ddpfn.gradients.rules import LOSS, Key, Rule, Rules
from ddpfn.gradients.shortcut import Shortcut
from ddpfn.gradients.tally import DIVISOR, SIDE, WIDTH, Tally
from ddpfn.util.exceptions import SplitWarning

# A term that appears late gets an audit of its own, but not without end.
_EXTRA_AUDITS = 4
_STEPS_WITHOUT_A_MASK = 3
_FOR_A_LOSS = (
    "If it looks across rows, join them first with ddpfn.all_gather(x), or add up their totals "
    "with ddpfn.all_sum(total): both work under with_no_sync. If it is a total over a count, "
    "return ddpfn.Mean(total, count). If rows come in pairs, make each pair one row."
)
_PADDED = "It takes a mean over rows that ranks have padded to different lengths: mask the padding."
_THRESHOLD = (
    "It puts a threshold on a mean, and parts of one batch have fallen on both sides of it."
)
_SKIPS = (
    "A loop in it skips terms on some rows, so they cannot be told apart. Add every term, as "
    "total / count.clamp(min=1)."
)
_REWRITES = (
    "Each call changes the parameter {!r} through .data, and a step may make several calls. Make "
    "that change in the step, with state.replace(params=...)."
)
_FOR_A_METRIC = (
    "Return it as ddpfn.Mean(total, count), Sum, Max or Min, or as Gather(..., then=...) if it "
    "looks across rows."
)


class Knowledge:
    """Each rank has its own `shortcut`. All other fields are equal on every rank."""

    def __init__(self, fn: Any, rules: Rules) -> None:
        self.fn, self.rules, self.shortcut = fn, rules, Shortcut()
        #: What the next pass must do. `job.Job` says what each means.
        self.rehearse, self.lockstep, self.grain = False, False, 1
        self._splits, self._extra_audits = 0, 0
        self._fits: dict[Key, set[Rule]] = {}
        #: The terms that an audit has seen other than zero, and that a split step has.
        self._proven: set[Key] = set()
        self._weighted: set[Key] = set()
        #: Sets of terms that one call has made together, and so are not each other's alternatives.
        self._together: set[frozenset[Key]] = set()
        #: The layouts of the last pass, from which there is nothing more to learn.
        self._layouts: set[frozenset[Key]] = set()
        #: For each mean over targets, the steps that looked as if it counts their padding.
        self._unmasked: dict[Key, float] = {}
        self._obstacle: str | None = None
        #: A total from which there is nothing more to learn. Equal notes give this very object.
        self._settled: Note | None = None
        #: For each scalar that is not exact, the reason.
        self._wrong: dict[Any, str] = {}

    @property
    def audit_is_due(self) -> bool:
        return LOSS not in self._wrong and audit.is_due(self._splits + 1)

    def wants_an_audit_after(self, total: Note) -> bool:
        """Whether the pass has met a term that audits have not seen, or have seen only as zero."""
        if total is self._settled or self._extra_audits == _EXTRA_AUDITS:
            return False
        woken = (key for key in self._fits.keys() - self._proven if key in total.tallies)
        if self.rules.known.keys() >= _terms(total) and not any(
            total.tallies[key].live for key in woken
        ):
            return False
        self._extra_audits += 1
        return LOSS not in self._wrong

    def learn_from_audit(self, findings: list[audit.Finding], on_mesh: bool) -> None:
        self._settled, self._layouts = None, set()
        for finding in findings:
            self.rules.over_targets |= finding.over_targets
            self.rehearse |= finding.rehearse
            self.grain = max(self.grain, finding.grain)
            self._together.add(frozenset(finding.fits))
            self._proven.update(finding.live)
            for place, steady in finding.steady.items():
                self.rules.steady[place] = steady and self.rules.steady.get(place, True)
            if finding.rewrites:
                self._wrong.setdefault(LOSS, _REWRITES.format(finding.rewrites))
            for name, how in finding.wrong.items():
                self._wrong.setdefault(name, f"On {finding.rows} rows cut in two, {how}.")
            for key, fitting in finding.fits.items():
                self._fits[key] = fitting & self._fits.get(key, fitting)
            if finding.calls_distributed and not on_mesh:
                self._calls_distributed()
        obstacles = [finding.obstacle for finding in findings]
        self._obstacle = obstacles[0] if all(obstacles) and obstacles and not self._fits else None
        for key, fitting in self._fits.items():
            used = self.rules.known.get(key)
            if used not in fitting and key in self._weighted:
                self._wrong.setdefault(key[0], "The earlier steps gave one term the wrong weight.")
            if not fitting:
                self._wrong.setdefault(key[0], "No one way to weight it suits all batches.")
            self.rules.known[key] = min(fitting, default=Rule.ROWS)

    def learn_from_pass(self, total: Note, split: bool, on_mesh: bool) -> bool:
        """Returns whether the pass has weighted a term wrongly, and must be run again."""
        if total is self._settled:
            return False
        known, again = self.rules.known, False
        for key in _terms(total):
            tally = total.tallies[key]
            if tally.misfit or (len(tally.rules) > 1 and key not in self._fits):
                known[key] = Rule.ROWS  # The slices disagree, and this rule suits any term.
                self._fits.pop(key, None)
            again |= tally.rules != {known.setdefault(key, min(tally.rules))}
        if again or not split:
            return again
        for key in _terms(total):
            self._check_slices_are_alike(key, total.tallies[key])
        if total.flags & notes.DISTRIBUTED and not on_mesh:
            self._calls_distributed()
        if total.flags & notes.SPLITS_GROUPS:
            self._wrong.setdefault(
                LOSS, f"Its rows come in groups of {self.grain}, and one was cut."
            )
        doubtful = (
            key for key in _terms(total) if key[0] == LOSS and not total.tallies[key].is_plain
        )
        if self._obstacle and any(doubtful):
            self._wrong.setdefault(LOSS, f"It may or may not: on fewer rows, {self._obstacle}.")
        if total.layouts != self._layouts:
            again = self._learn_branches(total)
            self._check_loops(total)
            self._layouts = total.layouts
        if not again:
            counted = {key: total.tallies[key] for key in _terms(total)}
            self._weighted.update(key for key, t in counted.items() if t.is_plain or t.live)
        suspicious = any(0 < steps < _STEPS_WITHOUT_A_MASK for steps in self._unmasked.values())
        self._settled = None if again or suspicious else total
        return again

    def _check_slices_are_alike(self, key: Key, tally: Tally) -> None:
        if tally.differs_in(DIVISOR):
            self._wrong.setdefault(key[0], "It divides a sum by a number that differs by rank.")
        if tally.differs_in(SIDE):
            self._wrong.setdefault(key[0], _THRESHOLD)
        if tally.by_count and tally.count != tally.rough:
            self._unmasked[key] = -math.inf  # It has ignored some targets, so it does have a mask.
        elif tally.differs_in(WIDTH):
            # Rows may happen to be of one length within each rank, and so need no mask.
            self._unmasked[key] = self._unmasked.get(key, 0) + 1
            if not tally.by_count or self._unmasked[key] >= _STEPS_WITHOUT_A_MASK:
                self._wrong.setdefault(key[0], _PADDED)

    def _calls_distributed(self) -> None:
        self.lockstep = True
        self._wrong.setdefault(LOSS, "It calls torch.distributed itself, which cannot be checked.")

    def _learn_branches(self, total: Note) -> bool:
        """Two terms that no call has made together may be one term, from two branches."""
        if len(self._together) < 64:
            self._together |= total.layouts
        again = False
        if len(total.layouts) > 1:
            for pair in itertools.combinations(frozenset().union(*total.layouts), 2):
                seen = any(one.issuperset(pair) for one in (*self._together, *total.layouts))
                by_rows = all(self.rules.known[key] is Rule.ROWS for key in pair)
                if pair[0][0] == pair[1][0] and not (seen or by_rows):
                    self._wrong.setdefault(pair[0][0], "Slices take different branches through it.")
                    self.rules.known |= dict.fromkeys(pair, Rule.ROWS)
                    self._fits |= {key: {Rule.ROWS} for key in pair}
                    again = True
        return again

    def _check_loops(self, total: Note) -> None:
        """A loop's terms are known by their order, so one that is skipped shifts the others."""
        for key in {key for one in self._together | total.layouts for key in one if key[-1] > 0}:
            first = (*key[:-1], 0)
            rules = {self.rules.known.get(first), self.rules.known.get(key)}
            alike = rules in ({Rule.SUM}, {Rule.ROWS})
            if not alike and any(first in one and key not in one for one in total.layouts):
                self._wrong.setdefault(key[0], _SKIPS)

    def end_step(self, run: Run, split: bool, auditing: bool) -> None:
        """Warn of what is not exact, once a run. Every rank does, so a strict filter stops all."""
        self._splits += split
        if not (auditing and split and self._wrong):
            return
        code = id(getattr(self.fn, "__code__", self.fn))
        if new := [name for name in self._wrong if run.first_time(f"split {code} {name!r}")]:
            # Only rank 0's is shown. Recording the others still lets a filter make them errors.
            with warnings.catch_warnings(record=run.world.rank > 0):
                warnings.warn(self._message(new), SplitWarning, stacklevel=2)

    def _message(self, names: list[Any]) -> str:
        fn, parts = name_of(self.fn), []
        for name in sorted(names, key=lambda name: name != LOSS):
            what = f"The loss of {fn}" if name == LOSS else f"The metric {name!r} of {fn}"
            parts.append(f"{what} depends on how the batch is split. {self._wrong[name]}")
            parts += [_FOR_A_LOSS] if name == LOSS else []
        parts += [_FOR_A_METRIC] if names != [LOSS] else []
        return " ".join([*parts, "To accept this, add ddpfn.with_audit(False)."])


def _terms(total: Note) -> set[Key]:
    return {key for key in total.tallies if len(key) > 1}
