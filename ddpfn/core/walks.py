"""Walk over a run's state, which is any container of `TrainState`s and tensors.

This is the only module other than state.py that uses the private fields of a `TrainState`.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core import optim
from ddpfn.core.ownership import Lease
from ddpfn.core.state import FIELDS, TrainState
from ddpfn.core.template import Template
from ddpfn.util import dtensor, tree


def template_of(state: TrainState) -> Template:
    return state._template


def fields_of(state: TrainState) -> dict[str, Any]:
    return {name: getattr(state, name) for name in FIELDS}


def evolved(state: TrainState, **fields: Any) -> TrainState:
    """`replace` without its checks, for values that ddpfn made."""
    return attrs.evolve(state, **fields)


def states_in(value: Any) -> list[TrainState]:
    if isinstance(value, TrainState):
        return [value]
    return [leaf for _, leaf in tree.leaves(value) if isinstance(leaf, TrainState)]


def states_by_path(value: Any) -> dict[str, TrainState]:
    return {at: one for at, one in tree.leaves(value, "state") if isinstance(one, TrainState)}


def clock(value: Any) -> int:
    """The updates that the states in `value` have had."""
    return sum(state.step for state in states_in(value))


def map_states(fn: Callable[[TrainState], Any], value: Any) -> Any:
    return tree.map_leaves(lambda v: fn(v) if isinstance(v, TrainState) else v, value)


def opened(value: Any) -> Any:
    """`value` with each `TrainState` as a dict of its fields, so that a walk sees them."""
    return map_states(lambda state: opened(fields_of(state)), value)


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """Map every tensor, those inside states too. `fn` may be a collective."""

    def visit(_: str, leaf: Any) -> Any:
        if isinstance(leaf, TrainState):
            fields = map_tensors(fn, fields_of(leaf))
            return attrs.evolve(leaf, **fields, lease=Lease())
        return fn(leaf) if isinstance(leaf, Tensor) else leaf

    return tree.map_by_path(visit, value)


def private_copy(value: Any, device: torch.device | None = None) -> Any:
    """A copy on `device` that shares no tensor with `value`, so a run may update it in place."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        if not isinstance(leaf, TrainState):
            return leaf
        fields = private_copy({**fields_of(leaf), "opt_state": None}, device)
        if leaf.opt_state is not None:
            fields["opt_state"] = optim.copied(leaf.opt_state, fields["params"], device)
        return attrs.evolve(leaf, **fields, lease=Lease(private=True))

    return tree.map_leaves(visit, value)


def exposed(value: Any) -> Any:
    """`value`, made safe to keep: the next update will copy it rather than overwrite it."""
    for state in states_in(value):
        state._lease.expose()
    return value


def snapshot(value: Any) -> Any:
    """A copy that later changes to `value` do not reach. States are frozen, and so are shared."""
    return tree.map_leaves(lambda v: v if isinstance(v, TrainState) else copy.deepcopy(v), value)


def replicated_leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The leaves that every rank should hold alike, with paths such as `state.params['bias']`."""
    for at, leaf in tree.leaves(value, path):
        if isinstance(leaf, TrainState):
            for name, field in fields_of(leaf).items():
                if name == "opt_state" and leaf._partial:
                    field = {**field, "slots": {}}
                yield from replicated_leaves(field, f"{at}.{name}")
        elif not dtensor.is_sharded(leaf):
            yield at, leaf


def with_all_slots(value: Any, group: Group, lend: Callable[[Tensor], Any] = lambda t: t) -> Any:
    """Fill in the optimizer slots that other ranks hold, as `lend` passes them. A collective."""

    def visit(_: str, state: Any) -> Any:
        if not isinstance(state, TrainState) or not state._partial or state.opt_state is None:
            return state
        own = tree.map_tensors(lend, state.opt_state["slots"])
        parts = group.gather_objects("the optimizer's partitions", own)
        found = {name: slots for part in parts for name, slots in part.items()}
        slots = {name: found[name] for name in state.params if name in found}
        return attrs.evolve(state, opt_state={**state.opt_state, "slots": slots}, partial=False)

    return tree.map_by_path(visit, value)
