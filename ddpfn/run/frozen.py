"""Keep a write to a frozen weight on the rank that made it.

Placing a state does not copy its frozen weights, but a forward, a step or a hook may write to one,
as for a momentum teacher. So they need copies where the caller or another rank has the same ones.
Large copies are mapped from one file for each process, and take more memory only where written.
"""

import contextlib
import sys
from typing import IO, Any

from torch import Tensor

from ddpfn.comm import shelf
from ddpfn.comm.group import Group
from ddpfn.core import walks
from ddpfn.core.state import TrainState
from ddpfn.util import memory_file, pickling


def separated(placed: Any, start: Any, group: Group, stack: contextlib.ExitStack) -> Any:
    """`placed` with copies of the weights that it has from the first hosted rank's `start`."""

    def store() -> tuple[dict[int, Tensor], IO[bytes] | None]:
        before = _weights(start)
        shared = {key: weight for key, weight in _weights(placed).items() if key in before}
        plain = {key: w for key, w in shared.items() if type(w) is Tensor and w.is_cpu}
        large = {key: weight for key, weight in plain.items() if shelf.room_for(weight)}
        if sys.platform != "linux" or sum(w.nbytes for w in large.values()) < shelf.WORTH_IT:
            return shared, None
        pickling.write(large, file := stack.enter_context(memory_file.create()))
        return shared, file

    shared, file = group.once(store)
    mapped = pickling.read_from(memory_file.private_bytes(file), mapped=True) if file else {}
    mine = shared.keys() & _weights(placed).keys()
    copies = {key: mapped[key] if key in mapped else shared[key].clone() for key in mine}

    def visit(state: TrainState) -> TrainState:
        params = {name: copies.get(id(p), p) for name, p in walks.params_of(state).items()}
        return walks.evolved(state, params=params, extras=walks.map_states(visit, state.extras))

    return walks.map_states(visit, placed) if copies else placed


def _weights(value: Any) -> dict[int, Tensor]:
    """By id, those of the states in `value` and in their extras."""
    found: dict[int, Tensor] = {}
    for state in walks.states_in(value):
        found |= {id(p): p for p in walks.params_of(state).values()} | _weights(state.extras)
    return found
