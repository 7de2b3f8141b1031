"""The state and the record that a run begins with, which a checkpoint may supply."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import attrs
from torch import Tensor

from ddpfn.checkpoint.record import Record
from ddpfn.checkpoint.store import Store
from ddpfn.comm.shelf import Shelf
from ddpfn.core.context import Context, Run
from ddpfn.launch.ending import Stops
from ddpfn.run import companions, drift, frozen, placement, preflight, result
from ddpfn.run.progress import Progress
from ddpfn.state import walks
from ddpfn.step import Step
from ddpfn.util import rng


@attrs.frozen
class Host:
    """What a rank needs from whatever started it."""

    #: None if nothing shows or keeps what it would be told.
    tell: Callable[[Progress], object] | None
    #: The caller's random state, in which `with_state` calls its function.
    random: tuple[Any, ...]
    stops: Stops
    #: Whether the clock may decide how often metrics are merged.
    timed: bool = True
    #: Whether the result is pickled, for another process.
    sends_result: bool = False
    #: The ranks are new processes, which lack what the caller has set up outside its modules.
    fresh: bool = False
    #: Told of each tensor of the given state, once the run has its own copy.
    let_go: Callable[[Tensor], object] = lambda tensor: None
    #: From a size, where to put the large tensors of the result. None if no state is wanted.
    shelf: Callable[[int], Shelf | None] | None = lambda size: None


def start(
    step: Step, run: Run, host: Host, stack: contextlib.ExitStack
) -> tuple[Any, Record, Store | None, result.Reusable]:
    settings, source = step.settings, preflight.data_of(step, "run")
    given = state = settings.state
    if callable(given):
        rng.restore(host.random)
        state = walks.at_rest(given())
    preflight.check_state(state, step)
    run.wait_for_all()
    if callable(given) or run.separate:
        state = drift.equalised(state, run.world)
    store, resumed, record, reusable = None, None, Record(), result.reusable(given, run)
    if settings.checkpoints is not None:
        store = Store(settings, run, state, source.identity(run.group.size))
        resumed = store.resume(state, stack)
    if resumed is not None:
        state, record = resumed
        at = record.position
        begun = at.epoch + (at.batch > 0)
        if at.step > (source.steps or sys.maxsize) or begun > (source.epochs or sys.maxsize):
            raise ValueError(
                f"with_checkpoints: the newest checkpoint is at step {at.step}, which is past "
                "the end of this run. Raise epochs or steps, or use another folder."
            )
    if store is not None:
        record = _with_its_data(record, step, run, store)
    run.wait_for_all()
    placed, memory = placement.placed(state, record.memory, step, run)
    # A launched rank that is a whole process has its own copy-on-write view of the given state.
    own = run.group is run.group.processes and (callable(given) or not run.separate)
    state = frozen.separated(placed, state, own, run.group)
    walks.map_tensors(host.let_go, given)
    stack.enter_context(companions.following(step, run.device))
    run.wait_for_all()
    return state, attrs.evolve(record, memory=memory), store, reusable


def _with_its_data(record: Record, step: Step, run: Run, store: Store) -> Record:
    """Refuse other data than the checkpoint's, and on rank 0 sample the data for the next one."""
    source, here = preflight.data_as_saved(step, record), Context(step.settings, run)
    at, other = record.position, None
    stopped = any(hook.text == record.stopped_by for hook in step.settings.hooks)
    finished = stopped or at.epoch == source.epochs or at.step == source.steps
    with rng.preserved():
        if record.rows is not None:
            other = source.compare(here, record.rows, finished or at.batch == 0, finished)
        # After a doubt the sample is taken anew, or each later resume would have the same doubt.
        rows = record.rows if record.rows and not other else source.sample(here)
    run.wait_for_all()
    if other := run.world.gather_objects("comparing the data", other)[0]:
        if (other.certain or finished) and not store.takes_consent_to_other_data():
            raise ValueError(
                f"with_checkpoints: {store.newest} is from another run: {other.text}. Use another "
                "folder, or the same data: seed a random split, and sort a list of files. To go on "
                f"with this data all the same, make an empty file {store.consent}."
            )
        run.warn_once(f"with_checkpoints: {store.newest} may be of other data: {other.text}.")
    return attrs.evolve(record, rows=rows)
