"""Call a run's hooks, and keep what they remember."""

from collections.abc import Callable
from typing import Any

import attrs

from ddpfn.checkpoint.record import Position, Record
from ddpfn.core.context import Run
from ddpfn.core.hook import BEST, Hook, Moment, Requests
from ddpfn.run.held import Held
from ddpfn.state import walks
from ddpfn.state.replica import Replica
from ddpfn.step import Step, StepFn
from ddpfn.util import rng


class Hooks:
    """One rank's hooks, in an order that does not depend on where built-in ones were composed."""

    def __init__(
        self, step: Step, run: Run, start: Record, evaluate: Callable[[StepFn, Any], Any]
    ) -> None:
        keys = [hook.key for hook in step.settings.hooks]
        distinct = (
            attrs.evolve(hook, key=hook.key + "'" * keys[:index].count(hook.key))
            for index, hook in enumerate(step.settings.hooks)
        )
        self.all = sorted(distinct, key=lambda hook: (not hook.measures, hook.on is not None))
        self._run, self._evaluate = run, evaluate
        self._not_yet_called = {hook.key for hook in self.all if hook.every is not None}
        self._metrics_seen: set[str] = set()
        self.memory = start.memory
        #: The hook that ended the run for good. Without that hook, a resumed run goes on.
        self.stopped_by = next((h.text for h in self.all if h.text == start.stopped_by), None)
        self.stopped = self.stopped_by is not None

    @property
    def best_state(self) -> Any:
        return self.memory.get(BEST, {}).get("state")

    def at_start(self, held: Held) -> dict[str, Any]:
        """What the hooks that run before the first step have logged."""
        not_yet_called = set(self._not_yet_called)
        first = [hook for hook in self.all if hook.at_start]
        logged = self.call(first, held, Position(), {}, None, acting=False)[1] if first else {}
        self._not_yet_called = not_yet_called
        held.put(held.state)
        return logged

    def owed_at_the_end(self, step: int, epoch_is_open: bool) -> tuple[list[Hook], list[Hook]]:
        """The hooks that have yet to see a run's last step: those that measure, and the others."""
        owed = [
            hook
            for hook in self.all
            if (hook.every == "epoch" and epoch_is_open)
            or (hook.measures and isinstance(hook.every, int) and step % hook.every)
        ]
        return [hook for hook in owed if hook.measures], [h for h in owed if not h.measures]

    def call(
        self,
        due: list[Hook],
        held: Held,
        at: Position,
        latest: dict[str, Any],
        epoch: dict[str, Any] | None,
        acting: bool,
    ) -> tuple[Any, dict[str, Any]]:
        """Call those that are `due`. Returns their state, which is not yet `held`, and their logs.

        Args:
            latest: The last step's scalars.
            epoch: The values of the epoch, if it has just ended.
            acting: Also call the hooks whose metric has a new value.
        """
        state, logged = held.state, dict[str, Any]()
        seed = next((one.seed for one in walks.states_in(state)), 0)
        number = at.epoch - (at.batch == 0)  # The position moves on with an epoch's last step.
        for place, hook in enumerate(self.all):
            new = {**(epoch or {}), **logged}
            if hook not in due and not (acting and hook.on in new):
                continue
            self._not_yet_called.discard(hook.key)
            memory, requests = self.memory.setdefault(hook.key, {}), Requests()
            moment = Moment(at.step, number, latest | new, memory, self._evaluate, requests)
            for replica in self._run.kept.all(Replica):
                replica.copy_out_params()
            held.before_hook(hook, memory, at.step)
            if hook.users_fn:  # So that it draws the same numbers when a resume begins with it.
                rng.reseed("hook", seed, at.step, place, self._run.group.rank)
            changed = hook.fn(state, moment)
            state = state if changed is None else changed
            for replica in self._run.kept.all(Replica) if hook.users_fn else ():
                replica.forget()
            by_rank = self._run.world.gather_objects(f"the end of {hook.text}", requests)
            if taken := [key for key in by_rank[0].logged if key in latest or key in new]:
                raise ValueError(f"{hook.text} logs {taken[0]!r}, which is taken. Rename it.")
            logged |= by_rank[0].logged
            resumable = [one.stop for one in by_rank if one.stop is not None]
            self.stopped |= bool(resumable)
            if not all(resumable):
                self.stopped_by = hook.text
        self._metrics_seen.update(latest, epoch or (), logged)
        return state, logged

    def unheard(self, at_end: bool) -> str | None:
        """A complaint about a hook whose metric does not exist, once that can be known."""
        for hook in self.all if at_end or not self._not_yet_called else ():
            if hook.on not in (None, *self._metrics_seen) and hook.key not in self.memory:
                return (
                    f"{hook.text} has never run, because there was no metric {hook.on!r}. There "
                    f"were: {', '.join(sorted(map(repr, self._metrics_seen))) or 'none'}."
                )
        return None
