"""A run's hold on its state."""

from typing import Any

from ddpfn.core.context import Run
from ddpfn.core.hook import Hook
from ddpfn.run.companions import Companions
from ddpfn.run.frozen import weights_in
from ddpfn.state import walks
from ddpfn.state.replica import Replica
from ddpfn.state.snapshot import Samples, Snapshot


class Held:
    """It knows whether an error has left the state as it was after the last whole step."""

    def __init__(
        self,
        state: Any,
        run: Run,
        in_place: bool = False,
        saves: bool = False,
        companions: Companions | None = None,
    ) -> None:
        """`in_place`: steps overwrite their state. `saves`: a resume may start from it."""
        self._run, self._in_place, self.saves = run, in_place, saves
        self._companions = companions if companions and saves else None
        self.put(state)
        #: A forward may write to frozen weights, as for a momentum teacher. A built-in step has no
        #: snapshot, so it can be gone back from only while those are as they were at this sample.
        self._frozen_sample: Samples | None = None

    def put(self, state: Any) -> None:
        self.state, self._is_whole, self._in_built_in_step = state, True, False
        self._snapshot: Snapshot | None = None
        self._has_noted_companions = False
        if self._companions:
            self._companions.forget()
        #: The memory of each hook that has been called since, with a snapshot of it.
        self._memories: list[tuple[dict[str, Any], Snapshot]] = []

    def take(self) -> Any:
        """Let go of the state, so that an update can overwrite it. `put` must follow."""
        state = self.state
        self.put(None)
        self._is_whole = False
        return state

    def before_step(self, is_built_in: bool) -> None:
        if self._in_place and not all(map(walks.is_private, walks.states_in(self.state))):
            self.put(walks.reclaimed(self.take, self._let_go))
        for state in () if is_built_in else walks.states_in(self.state):
            walks.begin_step(state)
        if self._companions:
            self._companions.remember(hooks_at=None)
        if self.saves and is_built_in:
            self._in_built_in_step = True
            self._frozen_sample = self._frozen_sample or Samples(weights_in(self.state))
        elif self.saves:
            self._snapshot = Snapshot(self.state, opens_states=True)

    def before_hook(self, hook: Hook, memory: dict[str, Any], step: int) -> None:
        if hook.users_fn:
            self._frozen_sample = None
        if self._companions and hook.users_fn and not self._has_noted_companions:
            self._companions.remember(hooks_at=step)
            self._has_noted_companions = True
        if self.saves:
            self._snapshot = self._snapshot or Snapshot(self.state, opens_states=True)
            self._memories.append((memory, Snapshot(memory, opens_states=False)))

    def go_back(self) -> bool:
        """Undo what a failed step or hook has done, if that can be done."""
        if not self._is_whole or any(map(walks.is_spent, walks.states_in(self.state))):
            return False
        if self._companions and not self._companions.go_back():
            return False
        if self._in_built_in_step and self._frozen_sample is not None:
            return self._frozen_sample.match(weights_in(self.state))
        if self._snapshot is None:
            return True
        if not all(one.is_intact() for one in (self._snapshot, *(s for _, s in self._memories))):
            return False
        for memory, snapshot in self._memories:
            memory.clear()
            memory.update(snapshot.value)
        self.put(self._snapshot.value)
        return True

    def _let_go(self) -> None:
        for replica in self._run.kept.all(Replica):
            replica.let_go()
