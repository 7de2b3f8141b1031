"""Keep a write to a frozen weight in the state, and on the rank, where it was made.

Copies of a state share its frozen weights, but a forward, a step or a hook may write to one, as for
a momentum teacher. So they need copies where the caller, another rank or another state has the
same ones. Large copies at the start are mapped from one file for each process, and take more memory
only where written.
"""

import collections
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch
from torch import Tensor

from ddpfn.comm import shelf
from ddpfn.comm.group import Group
from ddpfn.core import walks
from ddpfn.core.state import TrainState
from ddpfn.util import dtensor, memory_file, pickling, torch_private, unread


def separated(placed: Any, start: Any, group: Group, stack: contextlib.ExitStack, own: bool) -> Any:
    """`placed` with copies of the weights from `start` that something else has too.

    Unless `start` is this rank's `own`, those are all that the first hosted rank's has. They are
    also any that several of its states share.
    """
    before = {id(weight) for _, weight in weights_in(start)}

    def given() -> list[Tensor]:
        return [weight for _, weight in weights_in(placed) if id(weight) in before]

    if not own:
        placed = _copied(placed, *group.once(lambda: _stored(given(), stack)))
    uses = collections.Counter(map(memory_of, given()))
    return _copied(placed, *_stored([w for w in given() if uses[memory_of(w)] > 1], stack))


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
        return {
            n: mapped[id(w)] if id(w) in mapped else unread.copy(w, None) for n, w in mine.items()
        }

    return replaced(copies, value) if weights else value


def weights_in(value: Any, only_frozen: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Those of the states in `value` and in their extras."""
    for state in walks.states_in(value):
        params = walks.params_of(state)
        names = walks.template_of(state).frozen() if only_frozen else params
        yield from (pair for pair in params.items() if pair[0] in names)
        yield from weights_in(state.extras, only_frozen)


def replaced(new: Callable[[dict[str, Tensor]], dict[str, Tensor]], value: Any) -> Any:
    """`value`, where each state has the weights that `new` makes from its own in their place."""

    def visit(state: TrainState) -> TrainState:
        params = walks.params_of(state)
        return walks.evolved(state, params=params | new(params), extras=replaced(new, state.extras))

    return walks.map_states(visit, value)


def memory_of(weight: Tensor) -> int:
    local = dtensor.local(weight)
    plain = type(local) is Tensor and local.layout == torch.strided and local.numel()
    return torch_private.memory_of(local) if plain else id(weight)
