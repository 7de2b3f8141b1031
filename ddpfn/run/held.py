"""A run's hold on its state."""

from typing import Any

from ddpfn.core import walks
from ddpfn.core.context import Run
from ddpfn.core.replica import Replica
from ddpfn.core.shared_update import SharedUpdate
from ddpfn.core.snapshot import Samples, Snapshot
from ddpfn.run.frozen import weights_in


class Held:
    """It knows whether an error has left the state as it was after the last whole step."""

    def __init__(self, state: Any, run: Run, in_place: bool = False, saves: bool = False) -> None:
        """`in_place`: steps overwrite their state. `saves`: a resume may start from it."""
        self._run, self._in_place, self.saves = run, in_place, saves
        self.put(state)
        self._first_frozen = Samples(self._frozen()) if saves else None
        #: A forward writes to frozen weights, as for a momentum teacher, so half a step spoils it.
        self._forward_writes = False

    def put(self, state: Any) -> None:
        self.state, self._is_whole = state, True
        self._snapshot: Snapshot | None = None

    def take(self) -> Any:
        """Let go of the state, so that an update can overwrite it. `put` must follow."""
        state, self.state, self._is_whole, self._snapshot = self.state, None, False, None
        return state

    def before_step(self, sealed: bool) -> None:
        if self._in_place and not all(map(walks.is_private, walks.states_in(self.state))):
            self.put(walks.reclaimed(self.take, self._let_go))
        if self.saves and not sealed:
            self._snapshot = Snapshot(self.state, None)
        self._is_whole = not self._forward_writes

    def after_step(self, state: Any) -> None:
        self.put(state)
        if self._first_frozen is not None:
            self._forward_writes = not self._first_frozen.match(self._frozen())
            self._first_frozen = None

    def before_hooks(self, memory: Any) -> None:
        if self.saves:
            for replica in self._run.kept.all(Replica):
                replica.evict()
            self._snapshot = Snapshot(self.state, memory)

    def go_back(self, memory: dict[str, Any]) -> bool:
        """Undo what a failed step or hook did to the state and to `memory`, if that can be done."""
        if not self._is_whole or any(map(walks.is_spent, walks.states_in(self.state))):
            return False
        if (snapshot := self._snapshot) is not None:
            if not snapshot.is_intact():
                return False
            if snapshot.memory is not None:
                memory.clear()
                memory.update(snapshot.memory)
            self.put(snapshot.state)
        return True

    def _frozen(self) -> list[Any]:
        return [weight for _, weight in weights_in(self.state, only_frozen=True)]

    def _let_go(self) -> None:
        for replica in self._run.kept.all(Replica):
            replica.let_go()
        for shared in self._run.kept.all(SharedUpdate):
            shared.leave()
