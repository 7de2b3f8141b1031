"""Stop a run that depends on something which it changes outside its state.

A counter in a loss, a value that a hook sets and an attribute that a forward leaves for the next
all differ with the slices of a batch, or are lost in a checkpoint. A cache or a list for debugging
is harmless. The two look alike, so when something has changed, an experiment decides: given the
same state, does a fresh copy of the step compute what the step now does?

Only rank 0 looks, and it needs no other rank unless the state is sharded.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpfn.core.context import Context, Run
from ddpfn.core.rows import UnclearRows, to_device
from ddpfn.data.source import Share, Source
from ddpfn.run import trials
from ddpfn.run.code import Code
from ddpfn.run.companions import Companions
from ddpfn.run.trials import Until
from ddpfn.state import attributes, walks
from ddpfn.state.replica import Replica
from ddpfn.step import Step
from ddpfn.train.worker import Worker
from ddpfn.util import memo, schedule, tree
from ddpfn.util.exceptions import SplitError
from ddpfn.util.memo import Change
from ddpfn.util.watching import Watching

#: Looking at this many places takes about as long as a small step.
_CHEAP = 1000
_MOST_ROWS, _MOST_NAMED = 4, 3
_WAYS_OUT = (
    "Keep it in a buffer of the model, in state.extras, or in an object that has state_dict and "
    "load_state_dict. To go on all the same, add ddpfn.with_audit(False)."
)


class FreshCopy:
    def __init__(
        self, step: Step, code: Code, source: Source | None, run: Run, companions: Companions
    ) -> None:
        self._step, self._code, self._source, self._run = step, code, source, run
        self._companions = companions
        #: For each place inside a captured object: whether that object's `state_dict` has it.
        self._is_saved: dict[Any, bool] = {}
        roots = (
            [*code.in_step, *code.in_hooks] if run.world.rank == 0 and step.settings.audit else []
        )
        self._start = memo.Memo(_named(roots), companions.memory if roots else ())
        self._saves = step.settings.checkpoints is not None
        #: The marks of what had changed at the last look and at the last experiment, and when.
        self._seen: dict[str, Any] = {}
        self._tried: dict[str, Any] = {}
        self._seen_at = self._tried_at = 0
        #: The name of something that is right only while every rank calls the loss at every step.
        self._counter: str | None = None

    def check(self, state: Any, share: Share, count: int, epoch: int, is_first: bool) -> None:
        """Before the `count`-th step since the start or the resume. `is_first`: of its epoch."""
        if count == 1 or not self._step.settings.audit:
            return
        run, is_due = self._run, schedule.is_due(count)
        if count == 2 and run.world.rank == 0 and (self._saves or self._is_split):
            self._warn_of_an_iterator()
        if self._counter:
            self._check_counter(share)
        is_cheap = (count - self._seen_at) * _CHEAP >= len(self._start) and bool(
            self._code.in_hooks
        )
        wanted = (is_due or is_cheap) and run.world.rank == 0 and self._look(count, epoch, is_first)
        if (is_due or wanted) and walks.is_sharded(state):
            if not (is_due and run.world.any("looking for changes outside the state", wanted)):
                return
            state, until = trials.unsharded(state), Until.LOSS
        else:
            until = Until.UPDATE
        if wanted and share.loaded != 0:
            self._tried, self._tried_at = self._seen, count
            self._judge(
                _Experiment(self._step, self._code, run, state, share, self._changes()), until
            )

    @property
    def _is_split(self) -> bool:
        return any(worker.has_split_a_loss for worker in self._run.kept.all(Worker))

    def _warn_of_an_iterator(self) -> None:
        if name := self._code.iterator():
            self._run.warn_once(
                f"The step has captured the iterator {name}, of which each rank has a copy, which "
                "an audit moves on, and which a resume starts again. If the result depends on it, "
                "put its rows in the batch."
            )

    def _check_counter(self, share: Share) -> None:
        assert self._counter is not None
        if 0 < share.total < self._run.group.size:
            raise _stop([self._counter], "A rank without rows would now miss a call.")
        if any(worker.has_repeated_a_pass for worker in self._run.kept.all(Worker)):
            raise _stop([self._counter], "A batch has been run twice, to change the loss's plan.")

    def _changes(self) -> list[Change]:
        return [one for one in self._start.changes() if not (one.is_state and self._is_kept(one))]

    def _is_kept(self, change: Change) -> bool:
        if any(isinstance(one, Tensor) for one in (change.holder, change.before, change.now)):
            return True  # These are too many to try one by one.
        if change.place not in self._is_saved:
            now = self._companions.marks()
            with _as_before([change]):
                self._is_saved[change.place] = self._companions.marks() != now
        return self._is_saved[change.place]

    @property
    def has_changes(self) -> bool:
        return bool(self._changes())

    def as_at_the_start(self) -> contextlib.AbstractContextManager[None]:
        """With what a new run would not have undone."""
        return _as_before(self._changes())

    def _warn_of_a_hooks_counter(self, changes: list[Change]) -> None:
        """A hook cannot be tried, since it may do anything."""
        is_met = self._saves or self._run.group.common is not None
        numbers = [one for one in changes if _is_a_counter(one)] if is_met else []
        if numbers and self._companions and self._run.first_time(f"counter {numbers[0].name}"):
            in_hooks = id(numbers[0].holder) in memo.holders(self._code.in_hooks)
            if in_hooks and (moved := self._companions.changes()):
                self._run.warn_once(
                    f"The run changes {next(iter(moved))}, and also {numbers[0].name}, which is no "
                    "part of its state. If the first depends on the second, a resume or simulated "
                    "ranks will differ. Count in moment.memory, or use moment.step."
                )

    def _look(self, count: int, epoch: int, is_first: bool) -> bool:
        """Whether an experiment is due."""
        changes, is_due = self._changes(), schedule.is_due(count)
        marks = {one.name: memo.mark(one.now) for one in changes}
        if new := [one for one in changes if self._seen.get(one.name, -1) != marks[one.name]]:
            self._check_data(new, epoch, is_first)
            self._warn_of_a_hooks_counter(new)
        carried = _carried(self._run) if is_due else {}
        marks |= {name: mark for changed in carried.values() for name, mark in changed.items()}
        self._seen, self._seen_at = marks if is_due else self._seen | marks, count
        if not (self._saves or self._is_split or any(carried.values())):
            return False
        is_stale = self._seen != self._tried and (is_due or count >= 2 * self._tried_at)
        return bool(marks) and (is_stale or not marks.keys() <= self._tried.keys())

    def _check_data(self, changes: list[Change], epoch: int, is_first: bool) -> None:
        """A hook may have set an attribute of the dataset, or the weights of its sampler."""
        here, source = Context(self._step.settings, self._run), self._source
        changes = [one for one in changes if id(one.holder) in self._in_data]
        if source is None or not changes:
            return
        try:
            now, again = (source.glimpse(here, epoch) for _ in range(2))
            with _as_before(changes):
                before = source.glimpse(here, epoch)
        except Exception:  # It is for the step that loads a bad row to report it.
            return
        if now is None or before is None or now != again:
            return
        names = [one.name for one in changes]
        if self._saves and now != before:
            raise _stop(names, "A resume would start without that.")
        if now.rows != before.rows and not (is_first and now.follows_changes):
            raise _stop(names, "Some rows are read ahead of their step, or by workers with a copy.")

    @functools.cached_property
    def _in_data(self) -> set[int]:
        return memo.holders(part for _, part in tree.children(self._source) or ())

    def _judge(self, experiment: "_Experiment", until: Until) -> None:
        inside = self._step.innermost_settings()
        # What follows an update may write files, and depends only on a number, such as a counter.
        is_own = not self._step.is_built_in
        if until is Until.UPDATE and self._saves and is_own and experiment.has_a_number:
            until = Until.END
        culprits = experiment.culprits(until, only_of_the_loss=not self._saves)
        if drawn := sorted(experiment.generators.intersection(culprits)):
            self._run.warn_once(
                f"The step draws from its own generator, {drawn[0]}, of which each rank has a copy "
                "that gives the same numbers, and which a resume starts again. Draw from the "
                "global generators of torch, NumPy or random, which are seeded for each slice."
            )
        if not (culprits := [name for name in culprits if name not in drawn]):
            return
        if self._saves:
            raise _stop(culprits, "A resume would start without that.")
        if self._is_split and not inside.local_statistics:
            shared = self._run.group.common is not None and not culprits[0].startswith("model.")
            if inside.slicing.cuts or shared:
                raise _stop(culprits, "Each slice of a batch changes it again.")
            if experiment.depends_on_the_rows(culprits):
                raise _stop(culprits, "Each rank changes it from its own rows.")
            self._counter = culprits[0]
            self._check_counter(experiment.share)
        if carried := [name for name in culprits if name.startswith("model.")]:
            self._run.warn_once(
                f"The model carries {carried[0]} from one forward to the next, outside its "
                "parameters and buffers, so the result and to_module() lack it. Keep it in a "
                "buffer, made with register_buffer in __init__."
            )


def _stop(names: list[str], meets: str) -> SplitError:
    listed = " or ".join(names[:_MOST_NAMED])
    return SplitError(
        f"The run has changed {listed}, which is no part of its state, and what it computes "
        f"depends on that. {meets} {_WAYS_OUT}"
    )


def _named(functions: list[Any]) -> list[tuple[str, Any]]:
    return [(getattr(fn, "__name__", ""), fn) for fn in functions]


def _fewest(names: list[str], matter: Callable[[list[str]], bool]) -> list[str]:
    """Some of `names` that matter by themselves, given that all of them do."""
    halves = (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ()
    return next((_fewest(half, matter) for half in halves if matter(half)), names)


def _is_a_number(change: Change) -> bool:
    """Whether it may be a counter, which is often kept as a list's one item."""
    if type(change.now) is type(change.before) is list:
        return len(change.now) == len(change.before)
    return isinstance(change.now, int | float | Tensor)


def _is_a_counter(change: Change) -> bool:
    before, now = change.before, change.now
    if type(before) is type(now) is list and len(before) == len(now) == 1:
        before, now = before[0], now[0]
    return type(before) is type(now) is int


def _carried(run: Run) -> dict[Replica, dict[str, Any]]:
    """For each working copy, the marks of the attributes that its forwards have changed."""
    return {
        worker.replica: {
            name: mark
            for name, mark in attributes.marks(worker.replica).items()
            if mark != worker.first_attributes.get(name)
        }
        for worker in run.kept.all(Worker)
    }


@contextlib.contextmanager
def _as_before(changes: list[Change]) -> Iterator[None]:
    try:
        for change in changes:
            change.put(change.before)
        yield
    finally:
        for change in reversed(changes):
            change.put(change.now)


class _Trial(NamedTuple):
    numbers: list[Tensor]
    #: The marks of what the calls of the loss have changed.
    left: dict[str, Any]

    def distance(self, other: "_Trial") -> float:
        """The largest relative difference."""
        if len(self.numbers) != len(other.numbers):
            return torch.inf
        pairs = [
            (a.nan_to_num(), b.nan_to_num())
            for a, b in zip(self.numbers, other.numbers, strict=True)
        ]
        gaps = ((a - b).norm() / (a.norm() + b.norm()).clamp(min=1e-30) for a, b in pairs)
        return float(max(gaps, default=0))


class _Experiment:
    def __init__(
        self, step: Step, code: Code, run: Run, state: Any, share: Share, changes: list[Change]
    ) -> None:
        self._step, self._code, self._run, self._state = step, code, run, state
        self.share, self._changes = share, changes
        #: By template, the attributes that its working copy has changed, as they are now.
        self._carried = {
            replica.template: {n: v for n, v in attributes.values(replica).items() if n in changed}
            for replica, changed in _carried(run).items()
        }
        values = [pair for one in self._carried.values() for pair in one.items()]
        self._names = list(
            dict.fromkeys([*(name for name, _ in values), *(c.name for c in changes)])
        )
        values += [(one.name, one.holder) for one in changes]
        self.generators = {name for name, value in values if isinstance(value, memo.GENERATORS)}
        self.has_a_number = any(map(_is_a_number, changes))
        try:
            self._rows = step.settings.rows.count(share.batch, share.loaded)
        except UnclearRows:
            self._rows = 1

    def culprits(self, until: Until, only_of_the_loss: bool) -> list[str]:
        """The names of the changes that matter."""
        few = min(_MOST_ROWS, -(-self._rows // self._step.innermost_settings().slicing.count))
        for rows in dict.fromkeys([few, self._rows]):
            with contextlib.suppress(Exception):  # The real step has run, so only the trial failed.
                return self._culprits(
                    functools.partial(self._trial, until, 0, rows), only_of_the_loss
                )
        return []

    def _culprits(self, trial: Any, only_of_the_loss: bool) -> list[str]:
        now: _Trial = trial(())
        names = [
            n for n in self._names if not only_of_the_loss or n in now.left or n[:6] == "model."
        ]
        noise = functools.cache(lambda: 10 * max(now.distance(trial(())) for _ in range(2)))

        def matter(fresh: list[str]) -> bool:
            try:
                distance = now.distance(trial(fresh))
            except Exception:  # One part of a cache may be of no use without the others.
                return False
            return distance > 1e-5 and distance > noise()

        found: list[str] = []
        while names and len(found) < _MOST_NAMED and matter(names):
            found += _fewest(names, matter)
            names = [name for name in names if name not in found]
        return found

    def depends_on_the_rows(self, names: list[str]) -> bool:
        stop = min(self._rows, _MOST_ROWS)
        try:
            first, second = (self._trial(Until.LOSS, start, stop, ()).left for start in (0, 1))
        except Exception:
            return True
        # What the loss no longer changes was set from the first rows that it saw.
        return any(name not in first or first[name] != second.get(name) for name in names)

    def _trial(self, until: Until, start: int, stop: int, fresh: Any) -> _Trial:
        """The step on those rows of the share, with the changes named in `fresh` undone."""
        batch, left, given = self.share.batch, dict[str, Any](), set[Replica]()
        if start >= stop:
            raise ValueError("There are no rows.")
        if stop - start < self._rows:
            batch = self._step.settings.rows.cut(batch, self._rows, start, stop)

        @contextlib.contextmanager
        def around_loss(replica: Replica) -> Iterator[None]:
            if replica not in given:
                given.add(replica)
                carried = self._carried.get(replica.template, {})
                attributes.put(replica, {n: v for n, v in carried.items() if n not in fresh})
            before, first = memo.Memo(_named(self._code.in_step)), attributes.marks(replica)
            yield
            left.update({one.name: memo.mark(one.now) for one in before.changes()})
            left.update({n: m for n, m in attributes.marks(replica).items() if m != first.get(n)})

        batch, device = to_device(batch, self._run.device), self._run.device
        undone = [one for one in self._changes if one.name in fresh]
        with _as_before(undone), memo.restored(self._carried):
            numbers = trials.computed(
                self._step,
                self._state,
                batch,
                stop - start,
                device,
                until,
                around_loss,
                Watching(alone=True),
            )
        return _Trial(numbers, left)
