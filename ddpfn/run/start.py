"""The state and the record that a run begins with, which a checkpoint may supply."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
from torch import Tensor

from ddpfn.checkpoint.record import Record
from ddpfn.checkpoint.store import Store
from ddpfn.comm.shelf import Shelf
from ddpfn.core.context import Context, Run
from ddpfn.launch.ending import Stops
from ddpfn.run import drift, following, frozen, placement, preflight, result
from ddpfn.run.code import Code
from ddpfn.run.companions import Companions
from ddpfn.run.known_loss import KnownLoss
from ddpfn.run.progress import Progress
from ddpfn.run.turns import Turns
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
    #: The ranks are those of `with_virtual_ranks`.
    is_virtual: bool = False
    #: Told of each tensor of the given state, once the run has its own copy.
    let_go: Callable[[Tensor], object] = lambda tensor: None
    #: From a size, where to put the large tensors of the result. None if no state is wanted.
    shelf: Callable[[int], Shelf | None] | None = lambda size: None


class Start(NamedTuple):
    state: Any
    record: Record
    store: Store | None
    reusable: result.Reusable
    code: Code
    companions: Companions
    known_loss: KnownLoss


def start(step: Step, run: Run, host: Host, stack: contextlib.ExitStack) -> Start:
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
        run.slice_limits.update(record.slice_limits)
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
    code = Code.of(step)
    companions = _companions(code, state, record, step, run)
    placed, memory = placement.placed(state, record.memory, settings, run)
    # A launched rank that is a whole process has its own copy-on-write view of the given state.
    own = run.group is run.group.processes and (callable(given) or not run.separate)
    state = frozen.separated(placed, state, own, run.group)
    walks.map_tensors(host.let_go, given)
    stack.enter_context(following.following(code, run.device))
    known_loss = KnownLoss(step, preflight.data_as_saved(step, record), run)
    if resumed is not None and store is not None:
        _check_its_loss(known_loss, state, record, step, run, store)
    run.wait_for_all()
    record = attrs.evolve(record, memory=memory, captured={})
    return Start(state, record, store, reusable, code, companions, known_loss)


def _companions(code: Code, state: Any, record: Record, step: Step, run: Run) -> Companions:
    """With what a checkpoint has of them. A collective."""
    companions = Companions(code, state)
    if run.separate and step.settings.audit:
        companions.check_start(run.world)
    run.world.confirm("finding the captured objects")  # Ranks that are threads share them.
    for name in companions.load(record.captured):
        run.warn_once(f"with_checkpoints: the saved run had captured {name}, and this one has not.")
    run.world.confirm("loading the captured objects")
    if companions:
        run.group.take_turns_with(lambda: Turns(companions.objects).end_turn)
    return companions


def _is_finished(record: Record, step: Step) -> bool:
    source, at = preflight.data_of(step, "run"), record.position
    stopped = any(hook.text == record.stopped_by for hook in step.settings.hooks)
    return stopped or at.epoch == source.epochs or at.step == source.steps


def _check_its_loss(
    known: KnownLoss, state: Any, record: Record, step: Step, run: Run, store: Store
) -> None:
    finished = _is_finished(record, step)
    if (text := known.difference(record.loss, state, finished)) and finished:
        raise ValueError(
            f"with_checkpoints: {store.newest} is from another run: {text}. Use another folder, or "
            "raise epochs or steps to go on from it. ddpfn.load_weights takes the weights alone."
        )
    if text:
        run.warn_once(f"with_checkpoints: the run goes on from {store.newest}, but {text}.")


def _with_its_data(record: Record, step: Step, run: Run, store: Store) -> Record:
    """Refuse other data than the checkpoint's, and on rank 0 sample the data for the next one."""
    source, here = preflight.data_as_saved(step, record), Context(step.settings, run)
    at, other, finished = record.position, None, _is_finished(record, step)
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
