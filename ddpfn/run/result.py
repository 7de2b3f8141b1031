"""What a run returns."""

from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from ddpfn.checkpoint.record import Values
from ddpfn.comm import shelf
from ddpfn.core import walks
from ddpfn.core.context import Run
from ddpfn.util import dtensor, tree


@attrs.frozen(eq=False, repr=False)
class Result:
    """The outcome of a run. Every value is global.

    Attributes:
        state: The last state: whole, unwrapped and on the CPU. None with `return_state=False`.
        metrics: The last epoch's computed values.
        epochs: The computed values of each epoch.
        history: The scalar values of each step.
        best_state: The state that `with_best_state` kept, or None.
    """

    state: Any
    metrics: dict[str, Any]
    epochs: list[dict[str, Any]]
    history: list[dict[str, Any]]
    best_state: Any = None

    def __repr__(self) -> str:
        counts = f"{len(self.history)} steps, {len(self.epochs)} epochs"
        return f"{type(self).__name__}({counts}, metrics={self.metrics})"


def gathered(
    states: tuple[Any, Any],
    values: Values,
    run: Run,
    make_shelf: Callable[[int], shelf.Shelf | None] | None,
) -> Result | None:
    """From the last and best states, the result for the ranks that have a caller. A collective."""
    wanted = run.world.rank == 0 or run.separate
    state, best = (None, None) if make_shelf is None else _whole(states, run, wanted, make_shelf)
    kept = (values.epochs, values.history)
    if run.separate:
        mine = kept if run.world.rank == 0 else None
        kept = run.world.gather_objects("sending the result", mine)[0]
    run.world.exchange("the end of the run")
    return Result(state, dict(kept[0][-1]), *kept, best) if wanted else None


def _whole(
    states: Any, run: Run, wanted: bool, make_shelf: Callable[[int], shelf.Shelf | None]
) -> Any:
    """Gather one tensor at a time, and put it away before the next."""
    states = walks.with_all_slots(states, run.group)
    leaves = (leaf for _, leaf in tree.leaves(walks.opened(states)))
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    size = sum(map(shelf.room_for, tensors.values()))
    place = make_shelf(size) if size >= shelf.WORTH_IT else None
    done: dict[int, Tensor | None] = {}

    def put(tensor: Tensor) -> Any:
        if id(tensor) not in done:
            whole = dtensor.whole(tensor)
            done[id(tensor)] = place.put(whole) if place else whole.cpu() if wanted else None
        return done[id(tensor)]

    return walks.map_tensors(put, states)
