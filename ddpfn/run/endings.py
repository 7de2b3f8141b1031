"""How ranks agree to end a run early, and what its caller is then given.

Every exchange says whether its rank asks to stop. If one does, the step ends with a meeting, at
which all learn why. A rank that has an error cannot get there, so it breaks off: the others' next
collective raises `PeerFailed`, and they all meet instead.
"""

import concurrent.futures
import time
from collections.abc import Callable
from typing import Any

import attrs

from ddpfn.comm.group import PeerFailed, PeerLost, distinct
from ddpfn.core.context import Run
from ddpfn.launch import failure
from ddpfn.launch.ending import Ending
from ddpfn.run.code import Code
from ddpfn.run.companions import Companions, Entries
from ddpfn.run.held import Held
from ddpfn.run.result import Result, completed
from ddpfn.run.start import Host
from ddpfn.step import Step
from ddpfn.util import devices, signals
from ddpfn.util.exceptions import Drift, summary

#: The cause that a rank gives when it has had that signal.
SIGTERM = "SIGTERM"
#: What a step or a hook can raise and leave the ranks able to meet.
ERRORS = Exception, SystemExit, KeyboardInterrupt, PeerFailed
#: The seconds that a rank with an error waits for the others, beyond twice the last step's time:
#: without checkpoints, with them, and with them where the others can only be busy and not stuck.
_PATIENCE, _PATIENCE_TO_SAVE, _PATIENCE_FOR_THE_BUSY = 3.0, 30.0, 600.0


@attrs.frozen
class Outcome:
    #: A `Result`, or the value of the user's function. Only the ranks that have a caller have it.
    result: Any
    #: As `Stopping.cause`. It serves the processes that lack the error itself.
    cause: str | None
    #: A sentence on what the checkpoints have of the run.
    saved: str
    #: What the run has changed in its copies of the objects that it has captured.
    captured: Entries


def add_notes(error: BaseException, run: Run, host: Host) -> None:
    """Say where it was raised, once."""
    if hasattr(error, "ddpfn_rank"):
        return
    vars(error)["ddpfn_rank"] = run.world.rank
    when = f"in step {run.world.step}" if run.world.step else "before its first step"
    kind = "virtual rank" if host.is_virtual else "rank"
    error.add_note(f"Raised on {kind} {run.world.rank}, {when}.")
    lacks_something = isinstance(error, AttributeError | KeyError | NameError | ImportError)
    if lacks_something and host.fresh and run.world.step <= 1:
        error.add_note(
            "A rank is a fresh process. If this needs something that was registered or set up in "
            "yours, do it in with_state(function) or inside on_ranks, which run on every rank."
        )


class Stopping:
    """One rank's part in ending a run early."""

    def __init__(self, run: Run, host: Host, held: Held, has_news: Callable[[], bool]) -> None:
        """`has_news` says whether this rank has another reason to meet."""
        self._run, self._host, self._held = run, host, held
        #: Words for why all ranks have agreed to stop.
        self.cause: str | None = None
        self._own_error: str | None = None
        self._step_began, self._step_seconds = time.monotonic(), 0.0
        run.world.asks_to_meet = lambda: bool(self._request() or has_news())

    def end_step(self) -> None:
        now, self._run.world.exchanges = time.monotonic(), 0
        self._step_began, self._step_seconds = now, now - self._step_began

    def fail(self, error: BaseException) -> None:
        """Give the caller this error, and ask to stop at the next meeting."""
        if self._own_error is None:
            add_notes(error, self._run, self._host)
            self._own_error = summary(error)
            self._host.stops.fail(error)

    def _request(self) -> str:
        stops = self._host.stops
        if error := self._own_error or stops.request():
            return f"Rank {self._run.world.processes.rank} failed first, with {error}"
        return SIGTERM if stops.terminated() else ""

    def needs_to_meet(self, must_listen: bool) -> bool:
        """After a step. With `must_listen`, a request may not wait for the next one."""
        world = self._run.world
        return world.is_asked_to_meet or (must_listen and not world.exchanges)

    def meet(self) -> None:
        """Learn whether any rank asks to stop. A collective."""
        mine = self._request().encode(errors="replace")
        requests = self._run.world.exchange("asking whether to stop", mine, distinct)
        self._run.world.is_asked_to_meet = False
        self.cause = self.cause or next((text.decode() for text in requests if text), None)

    def holds_back(self, error: BaseException) -> bool:
        """Whether the ranks may yet keep their work. If so, the caller is given the error now."""
        if isinstance(error, PeerFailed):
            return True
        # Ctrl-C ends a run at once, unless it is the first and there are checkpoints.
        waits = self._held.saves and not self._host.stops.request()
        if isinstance(error, KeyboardInterrupt) and not waits:
            return False
        if failure.timed_out(error) or failure.lost_peer(error) or isinstance(error, Drift):
            return False
        if self._held.go_back():
            self.fail(error)
            return True
        add_notes(error, self._run, self._host)
        error.add_note(
            "The last steps are not kept, because the state may have been changed in place by the "
            "time of this error."
        )
        return False

    def go_back_together(self, step: int, others_may_be_stuck: bool) -> None:
        """After an error, bring all ranks to the state after `step`, or raise."""
        run, least = self._run, _PATIENCE
        if self._held.saves:
            least = _PATIENCE_TO_SAVE if others_may_be_stuck else _PATIENCE_FOR_THE_BUSY
        self._break_off(least + 2 * self._step_seconds)
        run.group.step = run.world.step = 0  # Ranks may have been in different steps.
        if not run.world.agree("keeping the last step", step if self._held.go_back() else None):
            raise PeerLost("Some rank had gone on to change its state when another failed.")

    def _break_off(self, patience: float) -> None:
        run = self._run
        groups = [group for group in dict.fromkeys((run.world, run.group)) if not group.broken]
        try:
            # Under a mesh there are two, and another rank may be waiting in either.
            with concurrent.futures.ThreadPoolExecutor() as pool:
                second = [pool.submit(group.break_off, patience) for group in groups[1:]]
                for group in groups[:1]:
                    group.break_off(patience)
                for future in second:
                    future.result()
        except Exception as error:
            raise PeerLost("Another rank was stuck or busy, and did not come in time.") from error
        if not devices.becomes_idle(run.device, patience):
            raise PeerLost(f"The device of rank {run.world.rank} still waits for another rank.")


def concluded(outcome: Outcome, ending: Ending, step: Step) -> Result:
    """The result. If an error has ended the run, this raises it, with the result so far."""
    assert outcome.result is not None
    result = completed(outcome.result, step.settings.state)
    if outcome.captured:
        Companions(Code.of(step), step.settings.state).load(outcome.captured)
    if ending.error is None and (ending.terminated() or outcome.cause == SIGTERM):
        raise SystemExit(signals.EXIT_CODE)
    if ending.error is None and outcome.cause is None:
        return result
    error = ConnectionError(outcome.cause) if ending.error is None else ending.error
    name, steps = _attach(result, error), len(result.history)
    error.add_note(f"{outcome.saved}This error's `{name}` has the run up to step {steps}.")
    raise error


def value_of(outcome: Outcome, ending: Ending, fn: Any) -> Any:
    """As `concluded`, for the function of `on_ranks`."""
    if outcome.captured:
        Companions(Code.of_function(fn), None).load(outcome.captured)
    if (error := ending.error) is None:
        return outcome.result
    error.add_note(f"This error's `{_attach(outcome.result, error)}` has what could be kept.")
    raise error


def _attach(result: Any, error: BaseException) -> str:
    name = "ddpfn_result" if hasattr(error, "result") else "result"
    error.__dict__ = _WithAResult(vars(error), **{name: result})
    return name


class _WithAResult(dict[str, Any]):
    """An error's attributes. Pickled, as by a process pool, it leaves the whole model behind."""

    def __reduce__(self) -> Any:
        return dict, ({k: v for k, v in self.items() if not isinstance(v, Result)},)
