"""What a run returns."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import attrs
from torch import Tensor

from ddpfn.checkpoint.record import Values
from ddpfn.comm import shelf
from ddpfn.core.context import Run
from ddpfn.run import drift
from ddpfn.state import walks
from ddpfn.state.state import TrainState
from ddpfn.util import dtensor, pickling, subclasses, tree

R = TypeVar("R", bound="Result")


@attrs.frozen(eq=False, repr=False)
class Result:
    """The outcome of a run. Every value is global.

    Attributes:
        state: The last state: whole, unwrapped and on the CPU. None with `return_state=False`.
        metrics: The last epoch's computed values.
        epochs: The computed values of each epoch.
        history: The scalar values of each step.
        best_state: The state that `with_best_state` kept, or None.
        initial: The values of the validations that have `at_start=True`, before the first step.
    """

    state: Any
    metrics: dict[str, Any]
    epochs: list[dict[str, Any]]
    history: list[dict[str, Any]]
    best_state: Any = None
    initial: dict[str, Any] = attrs.Factory(dict)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "initial":  # One that an earlier release has stored lacks it.
                return {}
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __repr__(self) -> str:
        counts = f"{len(self.history)} steps, {len(self.epochs)} epochs"
        return f"{type(self).__name__}({counts}, metrics={self.metrics})"


@attrs.frozen
class _Given(tree.Leaf):
    """Stands for one of the caller's own tensors, which the run has not changed."""

    number: int


#: By a parameter's name, then by its digest.
Reusable = dict[str, dict[int, _Given]]


def _untrained(start: Any) -> list[tuple[str, Tensor]]:
    return [
        (name, tensor)
        for state in walks.states_in(start)
        for frozen in [walks.template_of(state).frozen() if state.opt_state else state.params]
        for name, tensor in state.params.items()
        if name in frozen and tensor.is_cpu and shelf.room_for(tensor)
    ]


def reusable(start: Any, run: Run) -> Reusable:
    """The large frozen tensors of the state that the caller gave. Only rank 0 notes them."""
    found: Reusable = {}
    if run.separate or not (tensors := _untrained(start)):
        return found
    for number, (name, tensor) in enumerate(tensors if run.world.rank == 0 else ()):
        found.setdefault(name, {})[tree.digest(tensor)] = _Given(number)
    return found


def completed(result: R, start: Any) -> R:
    """`result` with the tensors of `start` that it shares. For the caller's process."""
    if not (tensors := _untrained(start)):
        return result

    def whole(state: Any) -> Any:
        own = {n: tensors[t.number][1] for n, t in state.params.items() if type(t) is _Given}
        return walks.evolved(state, params=state.params | own)

    state, best = walks.map_states(whole, (result.state, result.best_state))
    return attrs.evolve(result, state=state, best_state=best)


def sendable(value: Any, path: str, fail: Callable[[Exception], object]) -> Any:
    """`value`, with text in place of what cannot be pickled. That is an error, for `fail`."""

    def visit(at: str, leaf: Any) -> Any:
        if isinstance(leaf, TrainState):
            return walks.evolved(leaf, extras=sendable(leaf.extras, f"{at}.extras", fail))
        if pickling.pickles(leaf):
            return leaf
        text = f"{at} cannot be sent to your process, because {pickling.culprit(leaf)}"
        fail(TypeError(f"{text}. The result has its repr. Use plain data."))
        return repr(leaf)

    return value if pickling.pickles(value) else tree.map_by_path(visit, value, path)


def with_sendable_states(result: Result, fail: Callable[[Exception], object]) -> Result:
    names = "state", "best_state"
    states = {name: sendable(getattr(result, name), f"result.{name}", fail) for name in names}
    return attrs.evolve(result, **states)


def gathered(
    states: tuple[Any, Any],
    values: Values,
    run: Run,
    make_shelf: Callable[[int], shelf.Shelf | None] | None,
    given: Reusable,
) -> Result | None:
    """From the last and best states, the result for the ranks that have a caller. A collective."""
    wanted = run.world.rank == 0 or run.separate
    state, best = _whole(states, run, wanted, make_shelf, given) if make_shelf else (None, None)
    kept = (values.epochs, values.history, values.initial)
    if run.separate:
        mine = kept if run.world.rank == 0 else None
        kept = run.world.gather_objects("sending the result", mine)[0]
    run.world.confirm("the end of the run")
    epochs, history, initial = kept
    last = dict(epochs[-1]) if epochs else {}
    return Result(state, last, epochs, history, best, initial) if wanted else None


def returned(value: Any, latest: list[TrainState], run: Run, make_shelf: Any) -> Any:
    """Rank 0's `value`, whole and on the host, for the ranks that have a caller. A collective.

    States that every rank returns are gathered as a run's are, and need not be sent. So are the
    `latest` ones that steps have returned, if they are sharded and only rank 0's value has them.
    """
    world, wanted = run.world, run.world.rank == 0 or run.separate
    leaves = dict(tree.leaves(value, "value"))
    shared = {at: leaves[at] for at in sorted(leaves) if _is_of_all_ranks(leaves[at])}
    shared = shared if world.agree("the states that are returned", [*shared, ""]) else {}
    drift.check(shared, world, world.step, "the returned ")
    parts = list(filter(walks.is_partial, latest))
    if parts:
        rest = [leaf for at, leaf in leaves.items() if at not in shared and world.rank == 0]
        parts = parts if world.any("looking for sharded states", not pickling.pickles(rest)) else []
    whole, wholes = _whole((shared, parts), run, wanted, make_shelf, {})
    for part, made in zip(parts, wholes, strict=True) if world.rank == 0 else ():
        walks.make_whole(part, made)
    alone = (at for at, one in leaves.items() if at not in shared and _is_a_part(one))
    if world.rank == 0 and (at := next(alone, None)):
        raise RuntimeError(f"on_ranks: {at} is sharded. Return it on every rank.")

    def to_send(at: str, leaf: Any) -> Any:
        return _Shared(at) if at in shared else walks.map_tensors(subclasses.on_host, leaf)

    mine = tree.map_by_path(to_send, value, "value") if world.rank == 0 else None
    if run.separate and world.size > 1:
        theirs = world.gather_objects("sending rank 0's value", mine)[0]
        mine = theirs if world.rank else mine
    world.confirm("the end of the run")
    return tree.map_leaves(lambda v: whole[v.path] if type(v) is _Shared else v, mine)


@attrs.frozen
class _Shared(tree.Leaf):
    """Stands for a part of the value that each rank has."""

    path: str


def _is_of_all_ranks(leaf: Any) -> bool:
    return isinstance(leaf, TrainState) or dtensor.is_sharded(leaf)


def _is_a_part(leaf: Any) -> bool:
    return walks.is_partial(leaf) if isinstance(leaf, TrainState) else dtensor.is_sharded(leaf)


def _whole(
    states: Any,
    run: Run,
    wanted: bool,
    make_shelf: Callable[[int], shelf.Shelf | None],
    given: Reusable,
) -> Any:
    """Gather one tensor at a time, and put it away before the next."""
    states = walks.with_all_slots(states, run.group)
    leaves = (leaf for _, leaf in tree.leaves(walks.opened(states)))
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    size = sum(map(shelf.room_for, tensors.values()))
    place = make_shelf(size) if size >= shelf.WORTH_IT else None
    done: dict[int, Any] = {}
    params = (pair for state in walks.states_in(states) for pair in state.params.items())
    known = {id(tensor): given[name] for name, tensor in params if name in given}

    def put(tensor: Tensor) -> Any:
        if id(tensor) not in done:
            whole = dtensor.whole(tensor)
            if id(tensor) in known and (same := known[id(tensor)].get(tree.digest(whole))):
                done[id(tensor)] = same
            elif place:
                done[id(tensor)] = place.put(whole)
            else:
                done[id(tensor)] = subclasses.on_host(whole) if wanted else None
        return done[id(tensor)]

    return walks.map_tensors(put, states)
