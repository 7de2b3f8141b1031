"""How ranks agree to end a run early, and what its caller is then given.

Each step ends with a meeting at which any rank can ask to stop. A rank that has an error cannot get
there, so it breaks off: the others' next collective raises `PeerFailed`, and they all meet instead.
"""

import concurrent.futures
from typing import Any

import attrs

from ddpfn.comm.group import PeerFailed, PeerLost
from ddpfn.core.context import Run
from ddpfn.launch import failure
from ddpfn.launch.ending import Ending
from ddpfn.run.result import Result, completed
from ddpfn.util import devices, signals
from ddpfn.util.exceptions import Drift

#: What a rank asks for when it has had that signal.
SIGTERM = "SIGTERM"
#: What a step or a hook can raise and leave the ranks able to meet.
ERRORS = Exception, SystemExit, KeyboardInterrupt, PeerFailed


@attrs.frozen
class Outcome:
    #: Only the ranks that have a caller have it.
    result: Result | None
    #: If the run has ended early, words for why. They serve the processes that lack the error.
    cause: str = ""
    #: A sentence on what the checkpoints have of it.
    saved: str = ""


def first_request(run: Run, mine: str) -> str:
    """Why the run is to stop, or nothing. A collective."""
    if mine not in ("", SIGTERM):
        mine = f"Rank {run.world.processes.rank} failed first, with {mine}"
    requests = run.world.exchange("asking whether to stop", mine.encode(errors="replace"))
    return next(filter(None, requests), b"").decode()


def leaves_ranks_able_to_meet(error: BaseException) -> bool:
    return not (failure.timed_out(error) or failure.lost_peer(error) or isinstance(error, Drift))


def meet(run: Run, patience: float) -> None:
    """Bring all ranks here. It raises if one is held up, as inside a wrapper's own collective."""
    groups = [group for group in dict.fromkeys((run.world, run.group)) if not group.broken]
    # Under a mesh there are two, and another rank may be waiting in either.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        others = [pool.submit(group.break_off, patience) for group in groups[1:]]
        for group in groups[:1]:
            group.break_off(patience)
        for other in others:
            other.result()
    if not devices.becomes_idle(run.device, patience):
        raise PeerLost(f"The device of rank {run.world.rank} still waits for another rank.")
    run.group.step = run.world.step = 0  # Ranks may have been in different steps.


def concluded(outcome: Outcome, ending: Ending, start: Any) -> Result:
    """The result. If an error has ended the run, this raises it, with the result so far."""
    assert outcome.result is not None
    result = completed(outcome.result, start)
    if ending.error is None and (ending.terminated() or outcome.cause == SIGTERM):
        raise SystemExit(signals.EXIT_CODE)
    if ending.error is None and not outcome.cause:
        return result
    error = ConnectionError(outcome.cause) if ending.error is None else ending.error
    name = "ddpfn_result" if hasattr(error, "result") else "result"
    vars(error)[name] = result
    steps = len(result.history)
    error.add_note(f"{outcome.saved}This error's `{name}` has the run up to step {steps}.")
    raise error
