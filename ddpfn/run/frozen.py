"""Keep a write to a frozen weight in the state, and on the rank, where it was made.

Copies of a state share its frozen weights, but a forward, a step or a hook may write to one, as for
a momentum teacher. So they need copies where the caller, another rank or another state has the
same ones. Large copies at the start are mapped from one file for each process, and take more memory
only where written.
"""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator, Set
from typing import IO, Any

import torch
from torch import Tensor

from ddpfn.comm import shelf
from ddpfn.comm.group import Group
from ddpfn.core import walks
from ddpfn.core.context import Run
from ddpfn.core.state import TrainState
from ddpfn.util import dtensor, memory_file, pickling, torch_private, tree


def separated(placed: Any, start: Any, group: Group, stack: contextlib.ExitStack, own: bool) -> Any:
    """`placed` with copies of the weights from `start` that something else has too.

    Unless `start` is this rank's `own`, those are all that the first hosted rank's has. They are
    also any that several of its states share.
    """
    before = {id(weight) for _, weight in _weights(start)}

    def given() -> list[Tensor]:
        return [weight for _, weight in _weights(placed) if id(weight) in before]

    if not own:
        placed = _copied(placed, *group.once(lambda: _stored(given(), stack)))
    uses = collections.Counter(map(_memory, given()))
    return _copied(placed, *_stored([w for w in given() if uses[_memory(w)] > 1], stack))


def _stored(
    weights: list[Tensor], stack: contextlib.ExitStack
) -> tuple[dict[int, Tensor], IO[bytes] | None]:
    """The weights by id, and a file with the large ones if that is worth it."""
    by_id = {id(weight): weight for weight in weights}
    plain = {key: w for key, w in by_id.items() if type(w) is Tensor and w.is_cpu}
    large = {key: weight for key, weight in plain.items() if shelf.room_for(weight)}
    if sys.platform != "linux" or sum(w.nbytes for w in large.values()) < shelf.WORTH_IT:
        return by_id, None
    pickling.write(large, file := stack.enter_context(memory_file.create()))
    return by_id, file


def _copied(value: Any, weights: dict[int, Tensor], file: IO[bytes] | None) -> Any:
    """`value`, where each state has its own copies of the weights that were stored."""

    def copies(params: dict[str, Tensor]) -> dict[str, Tensor]:
        mine = {name: weight for name, weight in params.items() if id(weight) in weights}
        view = memory_file.private_bytes(file) if file and mine else None
        mapped = pickling.read_from(view, mapped=True) if view else {}
        return {n: mapped[id(w)] if id(w) in mapped else w.clone() for n, w in mine.items()}

    return _replaced(copies, value) if weights else value


class BestWeights:
    """The best state shares a frozen weight with the run only if that is large and is as it began.

    A write through `.data` leaves no mark, so it goes by checksums. A rank may have only its shard
    of a weight, so each method is a collective.
    """

    def __init__(self, state: Any, changed: Set[str], run: Run) -> None:
        """`changed` has the names of the weights that a run before a resume may have changed."""
        frozen = _weights(state, only_frozen=True)
        large = [(n, w) for n, w in frozen if w.is_cpu and shelf.room_for(w) and n not in changed]
        worth_it = sum(shelf.room_for(weight) for _, weight in large) >= shelf.WORTH_IT
        #: By name, the digests with which they began. Several states may have one name.
        self._first: dict[str, set[int]] = {}
        for name, weight in large if worth_it else ():
            self._first.setdefault(name, set()).add(_digest(weight))
        self._run = run
        self._shared: list[tuple[str, Tensor]] = []

    def separated(self, best: Any, state: Any) -> Any:
        """A new best state, with copies of the weights that the run's `state` may yet write to."""
        live = {_memory(weight) for _, weight in _weights(state, only_frozen=True)}
        shared = [(n, w) for n, w in _weights(best, only_frozen=True) if _memory(w) in live]
        names = self._changed(shared)
        self._shared = [pair for pair in shared if pair[0] not in names]
        return _replaced(lambda params: {n: params[n].clone() for n in names & params.keys()}, best)

    def check(self) -> None:
        """Tell the user if a write has reached the best state."""
        if names := self._changed(self._shared):
            self._run.warn_once(
                f"with_best_state: the frozen weight {min(names)!r} was first changed in place "
                "after the best state was kept, which shares it and so has its later values. At "
                "the best step it was as in the starting state. Change it with state.replace.",
                topic="the best state's frozen weights",
            )

    def _changed(self, weights: list[tuple[str, Tensor]]) -> set[str]:
        first = self._first
        mine = {n for n, weight in weights if n not in first or _digest(weight) not in first[n]}
        return set().union(*self._run.world.gather_objects("the best state's weights", mine))


def loaded_anew(resumed: Any, start: Any) -> set[str]:
    """The names of the frozen weights that a checkpoint has not taken from the starting state."""
    before = {id(weight) for _, weight in _weights(start)}
    return {name for name, w in _weights(resumed, only_frozen=True) if id(w) not in before}


def _weights(value: Any, only_frozen: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Those of the states in `value` and in their extras."""
    for state in walks.states_in(value):
        params = walks.params_of(state)
        names = walks.template_of(state).frozen() if only_frozen else params
        yield from (pair for pair in params.items() if pair[0] in names)
        yield from _weights(state.extras, only_frozen)


def _replaced(new: Callable[[dict[str, Tensor]], dict[str, Tensor]], value: Any) -> Any:
    """`value`, where each state has the weights that `new` makes from its own in their place."""

    def visit(state: TrainState) -> TrainState:
        params = walks.params_of(state)
        return walks.evolved(
            state, params=params | new(params), extras=_replaced(new, state.extras)
        )

    return walks.map_states(visit, value)


def _digest(weight: Tensor) -> int:
    return tree.digest(dtensor.local(weight))


def _memory(weight: Tensor) -> int:
    local = dtensor.local(weight)
    plain = type(local) is Tensor and local.layout == torch.strided and local.numel()
    return torch_private.memory_of(local) if plain else id(weight)
