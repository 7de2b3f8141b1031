"""Hold back an error or a Ctrl-C while the ranks put their work away."""

import contextlib
from collections.abc import Callable
from typing import Self

import attrs

from ddpfn.util import signals
from ddpfn.util.exceptions import summary


@attrs.frozen
class Stops:
    """How a rank and whatever started it tell each other that the run is to end early."""

    #: Gives the caller an error, to raise once the ranks have put their work away.
    fail: Callable[[BaseException], object]
    #: Words for an error of the caller's, such as a sink's or Ctrl-C, if it has one.
    request: Callable[[], str | None]
    terminated: Callable[[], bool]


class Ending:
    """Why a run is to end early, in the process that waits for it. The first cause stands.

    If something else goes wrong before the run has ended, leaving the `with` block raises the first
    cause, with a note of the second.
    """

    def __init__(self, saves: bool) -> None:
        """With `saves`, SIGTERM and a first Ctrl-C are requests to save and end."""
        self.error: BaseException | None = None
        self._saves, self._stack = saves, contextlib.ExitStack()

    def __enter__(self) -> Self:
        self.terminated = self._stack.enter_context(signals.noting_sigterm(self._saves))
        if self._saves:
            self._stack.enter_context(signals.holding_back_ctrl_c(self._hold))
        return self

    def __exit__(self, _: object, later: BaseException | None, __: object) -> None:
        self._stack.close()
        first = self.error
        if first is None or later is None or later is first or type(later) is KeyboardInterrupt:
            return
        first.add_note(f"The run's last steps may be lost, since this followed: {summary(later)}")
        raise first from first.__cause__

    def note(self, error: BaseException) -> None:
        if self.error is None and self._saves:
            signals.say(
                f"{summary(error).splitlines()[0]}\nThe run will save, and then raise that."
            )
        self._hold(error)

    def _hold(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error

    @property
    def stops(self) -> Stops:
        """For ranks in this very process."""
        return Stops(
            self.note, lambda: None if self.error is None else summary(self.error), self.terminated
        )
