"""Keep a later write to a frozen weight out of the best state."""

from collections.abc import Set
from typing import Any

from torch import Tensor

from ddpfn.comm import shelf
from ddpfn.core.context import Run
from ddpfn.run.frozen import memory_of, replaced, weights_in
from ddpfn.util import dtensor, tree, unread


class BestWeights:
    """The best state shares a frozen weight with the run only if that is large and is as it began.

    A write through `.data` leaves no mark, so it goes by checksums. A rank may have only its shard
    of a weight, so each method is a collective.
    """

    def __init__(self, state: Any, changed: Set[str], run: Run) -> None:
        """`changed` has the names of the weights that a run before a resume may have changed."""
        frozen = weights_in(state, only_frozen=True)
        large = [(n, w) for n, w in frozen if w.is_cpu and shelf.room_for(w) and n not in changed]
        worth_it = sum(shelf.room_for(weight) for _, weight in large) >= shelf.WORTH_IT
        #: By name, the digests with which they began. Several states may have one name.
        self._first: dict[str, set[int]] = {}
        for name, weight in large if worth_it else ():
            self._first.setdefault(name, set()).add(_digest(weight))
        self._run = run
        #: What the best state shares, each with its name and the digest that it had then.
        self._shared: list[tuple[str, Tensor, int]] = []

    def separated(self, best: Any, state: Any) -> Any:
        """A new best state, with copies of the weights that the run's `state` may yet write to."""
        live = {memory_of(weight) for _, weight in weights_in(state, only_frozen=True)}
        shared = [(n, w) for n, w in weights_in(best, only_frozen=True) if memory_of(w) in live]
        large = [(name, w, _digest(w)) for name, w in shared if name in self._first]
        changed = {name for name, _, digest in large if digest not in self._first[name]}
        names = self._on_any_rank(changed | {name for name, _ in shared if name not in self._first})
        self._shared = [one for one in large if one[0] not in names]
        return replaced(
            lambda params: {n: unread.copy(params[n], None) for n in names & params.keys()}, best
        )

    def check(self) -> None:
        """Tell the user if a write has reached the best state."""
        if names := self._on_any_rank({n for n, w, digest in self._shared if _digest(w) != digest}):
            self._run.warn_once(
                f"with_best_state: the frozen weight {min(names)!r} was first changed in place "
                "after the best state was kept, which shares it and so has its later values. At "
                "the best step it was as in the starting state. Change it with state.replace.",
                topic="the best state's frozen weights",
            )

    def _on_any_rank(self, mine: set[str]) -> set[str]:
        return set().union(*self._run.world.gather_objects("the best state's weights", mine))


def loaded_anew(resumed: Any, start: Any) -> set[str]:
    """The names of the frozen weights that a checkpoint has not taken from the starting state."""
    before = {id(weight) for _, weight in weights_in(start)}
    return {name for name, w in weights_in(resumed, only_frozen=True) if id(w) not in before}


def _digest(weight: Tensor) -> int:
    return tree.digest(dtensor.local(weight))
