"""Walk over a run's state, which is any container of `TrainState`s and tensors.

This is the only module other than state.py that uses the private fields of a `TrainState`.
"""

import collections
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.state import optim
from ddpfn.state.state import FIELDS, TrainState
from ddpfn.state.template import Template
from ddpfn.state.update import Claim, Lease
from ddpfn.util import devices, dtensor, tree, unread


def template_of(state: TrainState) -> Template:
    return state._template


def params_of(state: TrainState) -> dict[str, Tensor]:
    """`state.params`, for code that keeps none of them."""
    state._make_readable()
    return state._params


def opt_state_of(state: TrainState) -> optim.OptState | None:
    """As `params_of`."""
    state._make_readable()
    return state._opt_state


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


def is_sharded(value: Any) -> bool:
    params = (param for one in states_in(value) for param in params_of(one).values())
    return any(map(dtensor.is_sharded, params))


def clock(value: Any) -> int:
    """The updates that the states in `value` have had."""
    if isinstance(value, TrainState):
        return value.step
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


def at_rest(value: Any) -> Any:
    """`value` with states that show their tensors as they are, even unread, for a run to place."""

    def visit(state: TrainState) -> TrainState:
        if state._lease.bound_for is None:
            return state
        tables: Any = {name: copy.copy(getattr(state, f"_{name}")) for name in FIELDS[:3]}
        return attrs.evolve(state, **tables, lease=Lease())

    return map_states(visit, value) if states_in(value) else value


def bound_like(state: TrainState, like: TrainState) -> TrainState:
    """The reverse of `at_rest`: `state`, whose tensors go where those of `like` will."""
    return attrs.evolve(state, lease=Lease(bound_for=like._lease.bound_for))


def device_of(value: Any) -> torch.device:
    """Where a direct call computes: with the first parameter or other tensor of its state."""
    for _, leaf in tree.leaves(value):
        first = next(iter(leaf.params.values()), None) if isinstance(leaf, TrainState) else leaf
        if isinstance(first, Tensor):
            return first.device
    return devices.CPU


def private_copy(value: Any, device: torch.device) -> Any:
    """A copy on `device` that a run may update in place. It shares only frozen parameters.

    Its sharded tensors must have been made just now, since they are not copied.
    """

    def own(tensor: Tensor, to: torch.device | None) -> Tensor:
        return tensor.to(to) if dtensor.is_sharded(tensor) else unread.copy(tensor, to)

    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, TrainState):
            return own(leaf, device) if isinstance(leaf, Tensor) else leaf
        frozen = leaf._template.frozen()
        fields = tree.map_leaves(visit, {**fields_of(leaf), "params": None, "opt_state": None})
        fields["params"] = {
            name: param if name in frozen and param.device == device else visit(param)
            for name, param in leaf.params.items()
        }
        if leaf.opt_state is not None:
            fields["opt_state"] = optim.copied(leaf.opt_state, fields["params"], device, own)
        return attrs.evolve(leaf, **fields, lease=Lease(private=True))

    return tree.map_leaves(visit, value)


def copy_on_host(value: Any) -> Any:
    """A copy that shares nothing, not even frozen weights."""
    return map_tensors(lambda tensor: unread.copy(tensor, devices.CPU), value)


def is_private(state: TrainState) -> bool:
    return state._lease.private


def is_spent(state: TrainState) -> bool:
    """Whether an update has begun to overwrite it."""
    return state._lease.spent


def lease_of(state: TrainState) -> Lease:
    return state._lease


def make_whole(part: TrainState, whole: TrainState) -> None:
    """In place, for a state that some object of the user's holds."""
    for field in attrs.fields(TrainState):
        object.__setattr__(part, field.name, getattr(whole, field.name))


def is_partial(state: TrainState) -> bool:
    """Whether other ranks hold some of it."""
    return state._partial or is_sharded(state)


def were_weights_read(state: TrainState) -> bool:
    return state._lease.weights_were_read


def begin_step(state: TrainState) -> None:
    state._lease.weights_were_read = False


def reclaimed(take: Callable[[], Any], let_go: Callable[[], object]) -> Any:
    """What `take` returns, with states that may be updated in place again.

    Args:
        take: It gives up the caller's own hold on the value.
        let_go: It drops what the working copies hold.
    """
    claims: list[Claim] = []

    def claimed(state: TrainState) -> TrainState:
        if state._lease.private or state.opt_state is None:
            return state
        claims.append(claim := Claim(state.params, state.opt_state, state._template.frozen()))
        claim.take()
        return attrs.evolve(state, params=claim.params, opt_state=claim.saved, lease=Lease(True))

    value = map_states(claimed, take())
    let_go()
    for claim in claims:
        claim.clone_shared()
    return value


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
        mine = state.opt_state["slots"]
        names = group.gather_objects("the optimizer's partitions", list(mine))
        holders = collections.Counter(itertools.chain(*names))
        own = {n: tree.map_tensors(lend, s) if holders[n] == 1 else s for n, s in mine.items()}
        parts = group.gather_objects("the optimizer's slots", own)
        slots = {
            name: _joined([part[name] for part in parts if name in part], param)
            for name, param in state.params.items()
            if name in holders
        }
        return attrs.evolve(state, opt_state={**state.opt_state, "slots": slots}, partial=False)

    return tree.map_by_path(visit, value)


def _joined(pieces: list[dict[str, Any]], param: Tensor) -> dict[str, Any]:
    """Where several ranks have slots for a parameter, each has them whole, or has a flat piece."""

    def joined(key: str, value: Any) -> Any:
        is_flat = getattr(value, "ndim", 0) == 1 and key not in optim.COUNTERS
        if is_flat and len(pieces) > 1 and sum(len(one[key]) for one in pieces) == param.numel():
            return torch.cat([piece[key] for piece in pieces]).view(param.shape)
        return value

    return {key: joined(key, value) for key, value in pieces[0].items()}
