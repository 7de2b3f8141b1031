"""Several ranks in one process: threads that take turns, and switch only at collectives.

One thread runs at a time, in rank order, so a run is deterministic and each rank can have the
global random generators to itself. With an `outer` group, each of its ranks hosts a contiguous
block of these ranks, and sums still add them one by one in rank order.
"""

import contextlib
import inspect
import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor

from ddpfn.comm.group import Group, PeerFailed, Shorten, Wait, as_they_are, met_a_sum
from ddpfn.util import devices, rng, torch_private
from ddpfn.util.cuts import even_parts

T = TypeVar("T")
#: The limit on simulated and virtual ranks. A collective costs the square of their number.
MOST_RANKS = 4096


@attrs.frozen
class Collective:
    """One collective of a simulated run.

    Attributes:
        kind: "gradients", "buffers", "metrics", "all_sum", "all_gather" or "control". Or "split
            calls", for all that a pass gathers where every rank runs the loss on the global batch.
        step: The step that made it, counted from 1.
        bytes: What rank 0 put into it.
    """

    kind: str
    step: int
    bytes: int


class _Abandoned(BaseException):
    """Unwinds a rank after another has failed."""


class RankThread(threading.Thread):
    """A thread that is a rank, whose stack a stall report shows in place of the main thread's."""


class ThreadGroup(Group):
    def __init__(self, hub: "Hub", rank: int) -> None:
        self.rank, self.size = rank, hub.size
        # Threads that take turns gain nothing by it, but `simulate` must run a network's path.
        self.overlaps = self.size > 1 and hub.log is not None
        #: The rank before it releases this. A semaphore would take several times as long.
        self.turn = threading.Lock()
        self.turn.acquire()
        self.mail: Any = None
        self._hub = hub
        self._unsummed: list[Tensor] = []

    @property
    def processes(self) -> Group:
        return self._hub.outer

    def record(self, kind: str, size: int) -> None:
        if self.rank == 0 and self._hub.log is not None:
            self._hub.log.append(Collective(kind, self.step, size))

    @property
    def common(self) -> dict[Any, Any] | None:
        return self._hub.common

    def take_turns_with(self, make: Callable[[], Callable[[bool, bool], None]]) -> None:
        if self is self._hub.first and self is not self._hub.last:
            self._hub.end_turn = make()

    def swap(self, message: bytes, shorten: Shorten = as_they_are) -> list[bytes]:
        _refuse_inside_functional_call()  # No sum is waited for without a message.
        return self._hub.meet(self, message, self._hub.swap)

    def break_off(self, patience: float) -> None:
        self._hub.patience = patience
        with contextlib.suppress(PeerFailed):
            self._hub.meet(self, b"", self._hub.swap)

    def forget(self) -> None:
        """Drop what was under way when a rank broke off."""
        self.broken = True
        self.drop_sums()

    def start_sum(self, flat: Tensor) -> Wait:
        self._unsummed.append(flat)
        return self._finish_sums

    @property
    def unfinished_sums(self) -> int:
        return len(self._unsummed)

    def drop_sums(self) -> None:
        super().drop_sums()
        self._unsummed = []

    def _finish_sums(self) -> None:
        """All that have been started, in one turn, since each change of thread takes time."""
        if flats := self._unsummed:
            self._unsummed = []
            self._hub.meet(self, flats, self._hub.sum)


class Hub:
    """Runs this process's block of `size` ranks."""

    def __init__(self, size: int, outer: Group, log: list[Collective] | None = None) -> None:
        self.size, self.log, self.outer = size, log, outer
        blocks = [range(*bounds) for bounds in even_parts(size, outer.size)]
        block, self._counts = blocks[outer.rank], list(map(len, blocks))
        self._groups = [ThreadGroup(self, rank) for rank in block]
        self.first, self.last = self._groups[0], self._groups[-1]
        self.common: dict[Any, Any] | None = {} if len(block) > 1 else None
        self.end_turn: Callable[[bool, bool], None] = lambda is_first, is_last: None
        self._arrived = 0
        #: While a rank waits in `break_off`, its patience.
        self.patience: float | None = None
        self._failure: BaseException | None = None
        self._over = threading.Event()

    def run(self, main: Callable[[Group], T]) -> T:
        """Call `main` as each rank, and return what the first of them returns."""
        results: list[T] = []
        accelerator = devices.accelerator_in_use()
        index = devices.current_index(accelerator)

        def work(group: ThreadGroup) -> None:
            group.turn.acquire()
            try:
                if self._failure is None:
                    devices.select(accelerator, index)
                    # A device's own backward thread is shared, so no rank may block in it.
                    with torch.autograd.set_multithreading_enabled(False):
                        result = main(group)
                    group.confirm("the end of the run")
                    results.append(result) if group is self.first else None
            except BaseException as error:
                self._failure = self._failure or error
            finally:
                self._leave(group)

        threads = [
            RankThread(target=work, name=f"ddpfn rank {g.rank}", args=(g,), daemon=True)
            for g in self._groups
        ]
        self._live = list(self._groups)
        torch_private.prepare_to_compile_in_threads()
        with rng.preserved(), torch_private.keeping_mode_flags():
            for thread in threads:
                thread.start()
            self.first.turn.release()
            try:
                self._over.wait()
            except BaseException as interrupt:
                self._failure = interrupt  # The ranks unwind at their next collective.
                raise
        for thread in threads:
            thread.join()
        if self._failure is not None:
            raise self._failure
        return results[0]

    def _after(self, group: ThreadGroup) -> ThreadGroup:
        return self._live[(self._live.index(group) + 1) % len(self._live)]

    def _leave(self, group: ThreadGroup) -> None:
        following = self._after(group)
        self._live.remove(group)
        if self._live:
            following.turn.release()
        else:
            self._over.set()

    def switch(self, group: ThreadGroup, to: ThreadGroup) -> None:
        """Give up the turn, and wait until it comes back."""
        if to is not group:
            saved = rng.save()
            to.turn.release()
            group.turn.acquire()
            if self._failure is not None:
                raise _Abandoned
            rng.restore(saved)

    def meet(self, group: ThreadGroup, item: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """The rank that arrives last combines the items, and the first rank goes on first."""
        if self._failure is not None:
            raise _Abandoned
        self.end_turn(group is self.first, group is self.last)
        group.mail, self._arrived = item, (self._arrived + 1) % len(self._groups)
        if self._arrived:
            self.switch(group, self._after(group))
        else:
            try:
                self._combine(group, combine)
            except BaseException as error:
                self._failure = error  # The others have no result, even if this rank catches it.
                raise
            self.switch(group, self.first)
        result, group.mail = group.mail, None
        if result is PeerFailed:
            raise PeerFailed
        return result

    def _combine(self, group: ThreadGroup, combine: Callable[[list[Any]], Any]) -> None:
        result: Any = PeerFailed
        if self.patience is None:
            with contextlib.suppress(PeerFailed):  # A rank of another process has broken off.
                result = self._combined(group, combine)
        elif not self.outer.broken:
            self.outer.break_off(self.patience)
        self.patience = None
        for member in self._groups:
            member.mail = result
            if result is PeerFailed:
                member.forget()

    def _combined(self, group: ThreadGroup, combine: Callable[[list[Any]], Any]) -> Any:
        not_summing = [member for member in self._groups if type(member.mail) is not list]
        if 0 < len(not_summing) < len(self._groups):
            raise met_a_sum(not_summing[0].call, not_summing[0].step, not_summing[0].rank)
        self.outer.step, self.outer.call = group.step, group.call
        return combine([member.mail for member in self._groups])

    def sum(self, by_rank: list[list[Tensor]]) -> None:
        self.outer.sum_in_order(list(zip(*by_rank, strict=True)), self._counts)

    def swap(self, messages: list[bytes]) -> list[bytes]:
        blocks = self.outer.exchange("a call of virtual ranks", pickle.dumps(messages))
        return [message for block in blocks for message in pickle.loads(block)]


def _refuse_inside_functional_call() -> None:
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code is torch.func.functional_call.__code__:
            raise RuntimeError(
                "A collective inside torch.func.functional_call cannot run on simulated or "
                "virtual ranks, which would swap each other's weights in the module they share. "
                "Call it outside the module's forward, use ddpfn.grad, or use real processes."
            )
