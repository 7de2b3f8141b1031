"""A function that a run calls between steps, and what that function sees."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from ddpfn.util import arguments

StepFn = Callable[[Any, Any], tuple[Any, Any]]
#: The key under which `with_best_state` keeps its memory, and checkpoints store that.
BEST = "with_best_state"


@attrs.define(eq=False)
class Requests:
    """What one call of a hook has asked for."""

    logged: dict[str, Any] = attrs.Factory(dict)
    #: None for no stop. Otherwise True for a pause, and False for an end that a rerun respects.
    stop: bool | None = None


@attrs.frozen(eq=False)
class Moment:
    """What a hook sees of the run, and can do to it.

    Attributes:
        step: The steps done so far.
        epoch: The epoch that the last step was in, counted from 0.
        metrics: Global values, equal on all ranks: the epoch's if it has just ended, else the
            last step's scalars; and what other hooks have just logged.
        memory: This hook's own dict. It lasts for the run and is saved in checkpoints.
    """

    step: int
    epoch: int
    metrics: Mapping[str, Any]
    memory: dict[str, Any]
    _evaluate: Callable[[StepFn, Any], dict[str, Any]] = attrs.field(repr=False)
    _requests: Requests = attrs.field(repr=False)

    def evaluate(self, step: StepFn, state: Any) -> dict[str, Any]:
        """Run a step that has its own data, and return its global metrics. All ranks must."""
        return self._evaluate(step, state)

    def log(self, values: Mapping[str, Any]) -> None:
        """Add rank 0's values to the epoch and the logs, and its numbers to the history too.

        Images, text and tables reach the sinks as they are.
        """
        self._requests.logged.update(values)

    def stop(self, *, resume: bool = False) -> None:
        """End the run here, on all ranks, even if only one asks.

        Args:
            resume: Let a rerun from a checkpoint go on. Otherwise the run counts as finished.
        """
        self._requests.stop = arguments.flag("stop", "resume", resume)


@attrs.frozen(eq=False)
class Hook:
    fn: Callable[[Any, Moment], Any]
    #: The name of its memory.
    key: str
    text: str
    #: When it runs: every so many steps, each "epoch", or when metric `on` has a new value.
    every: int | str | None = None
    on: str | None = None
    #: It only measures, and so runs before those that act.
    measures: bool = False
    #: The user's own function inside `fn`, if there is one.
    users_fn: Callable[[Any, Moment], Any] | None = None
    #: The `Step` that it evaluates, if any.
    validates: Any = None
    #: It also runs before a run's first step.
    at_start: bool = False


def is_due(every: int | str | None, step: int, epoch_ended: bool) -> bool:
    return epoch_ended if every == "epoch" else isinstance(every, int) and step % every == 0
