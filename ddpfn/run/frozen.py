"""Keep a write to a frozen weight in the state, and on the rank, where it was made.

Copies of a state share its frozen weights, but a forward, a step or a hook may write to one, as for
a momentum teacher. So a run needs clones where the caller, another rank or another state has them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.state import walks
from ddpfn.state.state import TrainState
from ddpfn.util import dtensor, torch_private, unread


def separated(placed: Any, start: Any, start_is_own: bool, group: Group) -> Any:
    """`placed` with clones of the weights from `start` that something else has too.

    `start_is_own` says that no other rank has `start`, and nor has the caller.
    """
    given = {id(weight) for weight in weights_in(start)}
    taken: set[int] = set()

    def own(weight: Tensor) -> Tensor:
        if id(weight) not in given:
            return weight
        is_free = start_is_own and _memory_of(weight) not in taken
        taken.add(_memory_of(weight))
        return weight if is_free else _clone(weight, group)

    def visit(state: TrainState) -> TrainState:
        params = {name: own(weight) for name, weight in walks.params_of(state).items()}
        return walks.evolved(state, params=params, extras=walks.map_states(visit, state.extras))

    return walks.map_states(visit, placed)


def _clone(weight: Tensor, group: Group) -> Tensor:
    """Ranks in one process take lazy copies of one clone, so memory does not grow with them."""
    if group.common is None or type(weight) is not Tensor or not weight.is_cpu:
        return unread.copy(weight, None)
    if id(weight) not in group.common:  # The weight is kept, so that its id is not used again.
        group.common[id(weight)] = weight, unread.copy(weight, None)
    return torch_private.snapshot(group.common[id(weight)][1])


def weights_in(value: Any) -> Iterator[Tensor]:
    """The frozen weights of the states in `value` and in their extras."""
    for state in walks.states_in(value):
        frozen = walks.template_of(state).frozen()
        yield from (weight for name, weight in walks.params_of(state).items() if name in frozen)
        yield from weights_in(state.extras)


def _memory_of(weight: Tensor) -> int:
    local = dtensor.local(weight)
    plain = type(local) is Tensor and local.layout == torch.strided and local.numel()
    return torch_private.memory_of(local) if plain else id(weight)
