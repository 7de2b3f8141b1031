"""Keep a write to a frozen weight on the rank that made it.

Placing a state does not copy its frozen weights, but a forward, a step or a hook may write to one,
as for a momentum teacher. So they need copies where the caller or another rank has the same ones.
Large copies are mapped from one file for each process, and take more memory only where written.
"""

import contextlib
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
        large = {key: w for key, w in shared.items() if type(w) is Tensor and w.is_cpu}
        if sum(map(shelf.room_for, large.values())) < shelf.WORTH_IT:
            return shared, None
        pickling.write(large, file := stack.enter_context(memory_file.create()))
        return shared, file

    shared, file = group.once(store)
    mapped = {} if file is None else pickling.read(file.fileno(), mapped=True)
    mine = shared.keys() & _weights(placed).keys()
    copies = {key: mapped[key] if key in mapped else shared[key].clone() for key in mine}

    def visit(state: TrainState) -> TrainState:
        params = walks.params_of(state)
        return walks.evolved(state, params={n: copies.get(id(p), p) for n, p in params.items()})

    return walks.map_states(visit, placed) if copies else placed


def _weights(value: Any) -> dict[int, Tensor]:
    return {id(p): p for state in walks.states_in(value) for p in walks.params_of(state).values()}
