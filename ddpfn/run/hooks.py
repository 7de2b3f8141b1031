"""Functions that the loop calls between steps."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor

from ddpfn.checkpoint.record import Record
from ddpfn.core.state import TrainState, disowned
from ddpfn.core.step import Step, StepFn
from ddpfn.util import checks, tree


@attrs.define(eq=False)
class _Effects:
    logged: dict[str, Any] = attrs.Factory(dict)
    #: None, or whether a rerun should go on.
    stop: bool | None = None


@attrs.frozen(eq=False)
class Moment:
    """What a hook sees of the run, and can do to it.

    Attributes:
        step: The steps done so far.
        epoch: The epoch that the last step was in, counted from 0.
        metrics: Global values, equal on all ranks: the epoch's if it has just ended, else the
            last step's scalars; and what other hooks have just logged.
        memory: This hook's own dict. It lasts for the run and is saved in checkpoints.
    """

    step: int
    epoch: int
    metrics: Mapping[str, Any]
    memory: dict[str, Any]
    _evaluate: Callable[[StepFn, Any], dict[str, Any]] = attrs.field(repr=False)
    _effects: _Effects = attrs.field(repr=False)

    def evaluate(self, step: StepFn, state: Any) -> dict[str, Any]:
        """Run a step that has its own data, and return its global metrics. All ranks must."""
        return self._evaluate(step, state)

    def log(self, values: Mapping[str, Any]) -> None:
        """Add computed values to the history, the epoch and the logs. Rank 0's are kept."""
        self._effects.logged.update(values)

    def stop(self, *, resume: bool = False) -> None:
        """End the run here, on all ranks, even if only one asks.

        Args:
            resume: Let a rerun from a checkpoint go on. Otherwise the run counts as finished.
        """
        self._effects.stop = checks.flag("stop", "resume", resume)


@attrs.frozen(eq=False)
class Hook:
    fn: Callable[[Any, Moment], Any]
    #: The name of its memory.
    key: str
    text: str
    #: When it runs: every so many steps, each "epoch", or when metric `on` has a new value.
    every: int | str | None = None
    on: str | None = None
    #: It only measures, and so runs before those that act.
    measures: bool = False
    #: It may hold on to the state, which the next update must then not overwrite.
    keeps_state: bool = True
    #: The step that it evaluates, for `assert_equivalent` to check.
    validates: Step | None = None


def is_due(every: int | str | None, step: int, epoch_ended: bool) -> bool:
    return epoch_ended if every == "epoch" else isinstance(every, int) and step % every == 0


def _check_is_state(new: Any, old: Any, hook: Hook) -> None:
    """A lambda returns whatever its last call does, such as the count from `file.write`."""
    kinds = (TrainState, Tensor, Mapping, list | tuple)
    same_kind = all(isinstance(new, kind) == isinstance(old, kind) for kind in kinds)
    before, after = (
        {path for path, leaf in tree.leaves(one) if isinstance(leaf, TrainState | Tensor)}
        for one in (old, new)
    )
    if before and (not same_kind or before.isdisjoint(after)):
        raise TypeError(
            f"{hook.text} returned a {type(new).__name__} that is not a state like the "
            f"{type(old).__name__} that it was given. Return a new state, or None to keep it."
        )


class Hooks:
    """One rank's hooks, in an order that does not depend on where built-in ones were composed."""

    def __init__(
        self,
        step: Step,
        evaluate: Callable[[StepFn, Any], dict[str, Any]],
        share: Callable[[str, Any], list[Any]],
    ) -> None:
        found = [s.value for s in step.settings.values() if isinstance(s.value, Hook)]
        keys = [hook.key for hook in found]
        self.all = sorted(
            (
                attrs.evolve(hook, key=hook.key + "'" * keys[:index].count(hook.key))
                for index, hook in enumerate(found)
            ),
            key=lambda hook: (not hook.measures, hook.on is not None),
        )
        self._evaluate, self._share = evaluate, share
        self._waiting = {hook.key for hook in self.all if hook.every is not None}
        self._unseen = {hook.on: hook for hook in self.all if hook.on is not None}
        self._known: set[str] = set()
        self.stopped = False

    def due(self, step: int) -> bool:
        return any(is_due(hook.every, step, False) for hook in self.all)

    def run(
        self,
        due: list[Hook],
        state: Any,
        record: Record,
        latest: dict[str, Any],
        epoch: dict[str, Any] | None,
        acting: bool,
    ) -> tuple[Any, dict[str, Any]]:
        """Call the hooks that are `due`, and return the state and what they logged.

        Args:
            latest: The last step's scalars.
            epoch: The values of the epoch, if it has just ended.
            acting: Also call the hooks whose metric has a new value.
        """
        logged: dict[str, Any] = {}
        number = record.epoch - (record.batch == 0)  # The last step's epoch may be closed already.
        for hook in self.all:
            new = {**(epoch or {}), **logged}
            if hook not in due and not (acting and hook.on in new):
                continue
            self._waiting.discard(hook.key)
            state = disowned(state) if hook.keeps_state else state
            memory, effects = record.memory.setdefault(hook.key, {}), _Effects()
            moment = Moment(record.step, number, latest | new, memory, self._evaluate, effects)
            changed = hook.fn(state, moment)
            if changed is not None:
                _check_is_state(changed, state, hook)
                state = disowned(changed) if hook.keeps_state else changed
            sides = self._share(f"the end of {hook.text}", (effects.logged, effects.stop))
            if taken := [key for key in sides[0][0] if key in latest or key in new]:
                raise ValueError(f"{hook.text} logs {taken[0]!r}, which is taken. Rename it.")
            logged |= sides[0][0]
            asked = [resume for _, resume in sides if resume is not None]
            self.stopped |= bool(asked)
            if not all(asked):
                record.stopped_by = hook.text
        self._known.update(latest, epoch or (), logged)
        return state, logged

    def unheard(self, record: Record, at_end: bool) -> str | None:
        """A complaint about a hook whose metric does not exist, once that can be known."""
        for name, hook in self._unseen.items():
            silent = name not in self._known and hook.key not in record.memory
            if silent and (at_end or not self._waiting):
                return (
                    f"{hook.text} has never run, because there was no metric {name!r}. There "
                    f"were: {', '.join(sorted(map(repr, self._known))) or 'none'}."
                )
        return None
