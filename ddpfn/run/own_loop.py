"""What one rank does round the function of `on_ranks`, and round each step that it calls.

The function owns the state, the data and the logs. So what the built-in loop does between its steps
is done here at each call: placing a new state, and the checks.
"""

import collections
import contextlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import torch

from ddpfn.comm.group import Disagreement, PeerFailed, PeerLost
from ddpfn.core.context import Call, Context, Run, Usage
from ddpfn.data.overlap import is_the_same_on_all
from ddpfn.data.source import Share
from ddpfn.launch import failure
from ddpfn.run import drift, endings, following, preflight, result
from ddpfn.run.calling import Caller
from ddpfn.run.code import Code
from ddpfn.run.companions import Companions
from ddpfn.run.endings import Outcome
from ddpfn.run.feeding import Feed, Feeds
from ddpfn.run.fresh_copy import FreshCopy
from ddpfn.run.own_model import OwnModel
from ddpfn.run.placement import Placer
from ddpfn.run.start import Host
from ddpfn.run.turns import Turns
from ddpfn.state import walks
from ddpfn.state.replica import finish_updates, replica_for
from ddpfn.step import Step
from ddpfn.util import frames, rng, schedule

T = TypeVar("T")
#: After so many steps that print alike, the loop is taken to build that step anew for each batch.
_MOST_ALIKE = 4
#: The seconds that a rank with an error waits for the others to come to their next collective.
_PATIENCE = 5.0
_SAME_BATCH = (
    "on_ranks: every rank has the same first batch, and each copy counts. A step takes this rank's "
    "rows: read them from ddpfn.batches(step), or choose them by ddpfn.rank()."
)
_TOGETHER = (
    "Inside on_ranks every rank must call each step, and as often. If the loaders can end at "
    "different times, read from ddpfn.batches(step), which gives all ranks as many batches. To "
    "evaluate on one rank, use state.to_module(), which all must call if the state is sharded."
)


@frames.entry
def run_function(fn: Callable[[], Any], remarks: bool, run: Run, host: Host) -> Outcome:
    """One rank's whole call of `fn`. `remarks` says whether to print those of the planner."""
    try:
        with contextlib.ExitStack() as stack:
            return _Loop(fn, run, host, stack, remarks and run.world.rank == 0).run()
    except PeerFailed:
        raise PeerLost(f"Another rank has failed, and so rank {run.world.rank} stops.") from None
    except BaseException as error:
        if isinstance(error, Disagreement):
            error.add_note(_TOGETHER)
        endings.add_notes(error, run, host)
        has_peers = run.world.processes is run.world and not failure.lost_peer(error)
        if has_peers and isinstance(error, Exception) and not failure.timed_out(error):
            # The error ends all ranks, and one may be in the middle of saving over its checkpoint.
            with contextlib.suppress(Exception, PeerFailed):
                run.world.break_off(_PATIENCE)
        raise


class _Watched:
    """One of the loop's steps, with the checks of what it has captured."""

    def __init__(self, step: Step, state: Any, run: Run, stack: contextlib.ExitStack) -> None:
        """A collective."""
        self.step, self.code, self.calls = step, Code.of(step), 0
        #: As in `Call`, by this step's own calls.
        self.clock, self.idle = -1, 0
        self._run, self._companions = run, Companions(self.code, state)
        if step.settings.audit:
            self._companions.check_start(run.world)
        stack.enter_context(following.following(self.code, run.device))
        self._fresh_copy = FreshCopy(step, self.code, None, run, self._companions)

    def before_call(self, state: Any, share: Share, is_own_data: bool) -> None:
        """The state that comes in is compared, since reading the new one would cost a copy."""
        if schedule.is_due(self.calls):
            drift.check(state, self._run.world, self._run.world.step - 1)
            self._companions.check(self._run.world, self._run.world.step - 1, self.step.settings)
        self.calls, before, self.clock = self.calls + 1, self.clock, walks.clock(state)
        self.idle = self.idle + 1 if self.clock == before else 0
        is_first = is_own_data and self.calls == 1 and self.step.trains is not False
        if is_first and is_the_same_on_all(share.batch, self._run.group):
            self._run.warn_once(_SAME_BATCH)
        self._fresh_copy.check(state, share, self.calls, epoch=0, is_first=False)


class _Loop:
    """The `OwnLoop` of `core/context.py`."""

    def __init__(
        self,
        fn: Callable[[], Any],
        run: Run,
        host: Host,
        stack: contextlib.ExitStack,
        prints_remarks: bool,
    ) -> None:
        self._fn, self._run, self._host, self._stack = fn, run, host, stack
        self._prints_remarks = prints_remarks
        self._feeds = run.kept.get(Feeds, None, Feeds)
        #: By how they print, the steps that have been called.
        self._steps: dict[tuple[str, ...], list[_Watched]] = collections.defaultdict(list)
        self._own_model = OwnModel(fn)
        self._placer = Placer(run)
        #: The states that the last call has returned.
        self._latest: Any = None

    def run(self) -> Outcome:
        run, host = self._run, self._host
        companions = Companions(Code.of_function(self._fn), None)
        run.world.confirm("finding the captured objects")  # Ranks that are threads share them.
        if companions:
            run.group.take_turns_with(lambda: Turns(companions.objects).end_turn)
        rng.restore(host.random)
        with Context(run=run, loop=self), self._own_model.guarding():
            value = self._fn()
        with Context(run=run):
            steps, run.group.step, run.world.step = run.world.step, 0, 0
            run.world.confirm(f"the return of the function, after {steps} calls of steps")
            run.group.step = run.world.step = steps
            drift.check(self._latest, run.world, steps)
            latest, self._latest = walks.states_in(self._latest), None
            if lost := self._own_model.lost_work(value, run.world):
                host.stops.fail(lost)
                value = latest[0] if len(latest) == 1 else latest
            finish_updates(run)
        with Context(run=run, loop=self):  # A part of a state refuses to be pickled there.
            value = result.returned(value, latest, run, host.shelf)
            if host.sends_result and not run.separate and run.world.rank == 0:
                value = result.sendable(value, "The value of the function", host.stops.fail)
        handed_back = companions.to_hand_back() if host.fresh and run.world.rank == 0 else {}
        return Outcome(value, None, "", handed_back)

    def check_use(self, used: Any) -> None:
        self._own_model.check_use(used)

    def created(self, state: Any, originals: list[Any]) -> Any:
        self._own_model.note_created(state, originals)
        at_rest = walks.at_rest(state)
        equal = drift.equalised(at_rest, self._run.world)
        return state if equal is at_rest else walks.bound_like(equal, state)

    def call(self, step: Step, state: Any, batch: Any) -> tuple[Any, Any]:
        run = self._run
        run.group.step = run.world.step = run.world.step + 1
        preflight.check_for_own_loop(step)
        if run.group.processes is not run.group:
            preflight.check_needs_no_processes(step.settings)
        self._latest = None
        with Context(run=run), rng.preserved():
            state = self._placer.placed(state, step)
            feed, share = self._feeds.share_of(step, batch)
            watched = self._watched(step, state)
            if step.trains is not False:
                self._own_model.check(state, watched.code, watched.calls)
            watched.before_call(state, share, is_own_data=feed is None)
            for one in walks.states_in(state):
                with torch.inference_mode(False):
                    replica = replica_for(walks.template_of(one), run)
                # The loop may have changed the state's dicts, and the weights if it has read them.
                replica.forget() if walks.were_weights_read(one) else replica.forget_edits()
                walks.begin_step(one)
            caller = _caller(step, watched.step.fn, feed, run)
            *_, after, values = caller(state, share, watched.calls, watched.idle)
        caller.usage.check()
        while run.remarks:
            if (remark := run.remarks.pop(0)) and self._prints_remarks:
                print(remark, file=sys.stderr)
        return self._noted(state, after), values

    def updated(self, state: T, update: Callable[[T], T]) -> T:
        self._latest = None
        with Context(run=self._run, call=Call(clock=walks.clock(state))):
            state = self._placer.placed(state, None)
            return self._noted(state, update(state))

    def _noted(self, before: Any, after: T) -> T:
        self._placer.note(after)
        self._own_model.note_states(after, has_trained=walks.clock(after) != walks.clock(before))
        self._latest = walks.states_in(after) or after
        return after

    def _watched(self, step: Step, state: Any) -> _Watched:
        alike = self._steps[step.text]
        known = next((one for one in alike if one.step.fn is step.fn), None)
        if known is None and len(alike) <= _MOST_ALIKE:
            alike.append(_Watched(step, state, self._run, self._stack))
        return known or alike[-1]


def _caller(step: Step, owner: Any, feed: Feed | None, run: Run) -> Caller:
    settings = step.settings
    if feed is not None:
        rows = attrs.evolve(settings.rows, example=feed.settings.rows.example)
        settings = attrs.evolve(settings, data=feed.source, rows=rows)
    replicated = feed is not None and feed.source.replicate
    return Caller(step, settings, run, Usage(step.transforms), owner, replicated, is_direct=True)
