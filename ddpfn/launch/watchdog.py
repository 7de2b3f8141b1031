"""Say which rank is late, and where it is. It talks through the store, which no stall blocks."""

import contextlib
import gc
import json
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch.distributed as dist

from ddpfn.comm.board import Board
from ddpfn.comm.group import Group, PeerLost, Stalled, name_ranks
from ddpfn.comm.threads import RankThread
from ddpfn.launch import startup
from ddpfn.util import frames


def _frames() -> dict[int, FrameType]:
    """A collection inside this call can deadlock Python 3.11 (CPython issue 106883)."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


class Watchdog:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self.board = Board(store, size)
        self._tick = min(1.0, timeout / 20)
        self._roll_seconds = 2 * self._tick + 1
        self._main = threading.current_thread()
        self._stop, self._answering = threading.Event(), threading.Lock()
        self._barriers = self._answered = 0
        self._gave_up = self._starting = False
        #: The step that this rank is in, and since when. None once there is nothing more to say.
        self._step: tuple[int, float] | None = (0, time.monotonic()) if rank == 0 else None
        #: The call of torch.distributed that the main thread is in: its name, what tells it from
        #: the next, and since when. Its frame would keep all its callers' tensors in memory.
        self._in_torch: tuple[str, tuple[int, ...], float] | None = None
        self.groups: list[Group] = []
        #: Called on this thread, once a sum on the device has outlasted the timeout.
        self.on_stalled_device: Callable[[TimeoutError], object] = lambda error: None
        #: A group whose step the loop keeps current. With virtual ranks, `groups` lag behind.
        self.stepping: Group | None = None
        #: The ranks that did not answer the last roll call.
        self.silent: list[int] = []
        threading.Thread(target=self._watch, name="ddpfn watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()

    def wait_for_all(self) -> None:
        """A barrier for start-up."""
        self._barriers += 1
        topic, began = f"start/{self._barriers}", time.monotonic()
        self.board.post(topic, self._rank)

        def is_done() -> bool:
            if self.board.is_full(topic):
                return True
            if time.monotonic() - began > 1 and (cause := self.first_failure()):
                raise PeerLost(cause)
            return False

        self._starting = True
        startup.wait(is_done, lambda: self.board.absent(topic), "to start", self._timeout)
        self._starting = False

    def post_failure(self, text: str) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.compare_set("failure", "", text)

    def first_failure(self) -> str | None:
        with contextlib.suppress(RuntimeError):  # The store may have gone with its host.
            if self._store.check(["failure"]):
                return self._store.get("failure").decode()
        return None

    def _waiting(self) -> tuple[float, str] | None:
        for group in self.groups:
            if (since := group.device_waiting_since() or group.since) is not None:
                return since, f"{group.call} of step {group.step}"
        if self.groups and (call := self._in_torch):
            return call[2], f"torch.distributed.{call[0]} of step {self.groups[0].step}"
        return None

    def _look_for_torch(self) -> None:
        """torch does not say when it waits, but its frame then stays on top of the stack."""
        frame = _frames().get(self._main.ident or 0)
        if frame is None or frame.f_globals.get("__name__") != dist.barrier.__module__:
            self._in_torch = None
            return
        call = frame.f_code.co_name, (id(frame), *(group.step for group in self.groups))
        if self._in_torch is None or self._in_torch[:2] != call:
            self._in_torch = *call, time.monotonic()

    def _watch(self) -> None:
        warned = None
        with contextlib.suppress(RuntimeError):
            while not self._stop.wait(self._tick):
                if not self._gave_up:
                    self._look_for_torch()
                self._answer()
                waiting = self._waiting()
                overdue = waiting and time.monotonic() - waiting[0] > self._timeout / 3
                if waiting and overdue and waiting != warned and not self._gave_up:
                    warned = waiting
                    self._warn(waiting[1])
                if not self._gave_up and self._has_stalled_device():
                    self.on_stalled_device(self.explain(Stalled()))
                self._mind_the_step(busy=not (waiting or self._gave_up or self._starting))

    def _mind_the_step(self, busy: bool) -> None:
        """When all ranks are stuck none waits. They may only be slow, so it is no error."""
        if self._step is None or self.stepping is None:
            return
        step, limit = self.stepping.step, max(self._timeout, startup.WARN_AFTER)
        if step != self._step[0]:
            self._step = step, time.monotonic()
        elif busy and time.monotonic() - self._step[1] > limit:
            self._step = None
            warnings.warn(
                f"No step has begun for {limit:g} s. If every rank is stuck, no timeout will end "
                f"the run. The stack of rank 0:\n{self._stack()}",
                RuntimeWarning,
                stacklevel=1,
            )

    def _has_stalled_device(self) -> bool:
        """A wait of the host's ends by itself, but one for the device does not."""
        found = (group.device_waiting_since() for group in self.groups)
        return any(since and time.monotonic() - since > self._timeout for since in found)

    def _warn(self, waits: str) -> None:
        # Each rank that has waited so long comes here, and one of them is enough.
        if self._store.add(f"warning/{self.groups[0].step}", 1) > 1:
            return
        answers = self._roll_call()
        late = [rank for rank in range(self._size) if not answers.get(rank, {}).get("waits")]
        if late and self._waiting():
            warnings.warn(
                f"The run has waited {self._timeout / 3:.3g} s for {name_ranks(late)}, in "
                f"{waits}. It will give up after {self._timeout:g} s.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _answer(self) -> int:
        """Returns the number of the newest roll call."""
        with self._answering:
            # Not add(key, 0), which would make a file store grow at every tick.
            called = self._store.check(["roll call"])
            if called and (number := int(self._store.get("roll call"))) > self._answered:
                waiting, is_out = self._waiting(), self._gave_up or self._starting
                waits = waiting[1] if waiting else "a collective" * is_out
                answer = json.dumps({"waits": waits, "stack": self._stack()})
                self.board.post(f"answers/{number}", self._rank, answer)
                self._answered = number
            return self._answered

    def _stack(self) -> str:
        tops = _frames()
        virtual: list[threading.Thread] = [
            t for t in threading.enumerate() if isinstance(t, RankThread)
        ]
        stacks = [traceback.extract_stack(tops.get(t.ident or 0)) for t in virtual or [self._main]]
        stack = next((s for s in stacks if s[-1].filename != threading.__file__), stacks[0])
        return frames.from_entry(stack)

    def _roll_call(self) -> dict[int, dict[str, Any]]:
        # Ranks that call it at the same time all ask for the same number, and so share the call.
        last, deadline = self._answered, time.monotonic() + self._roll_seconds
        self._store.compare_set("roll call", str(last or ""), str(last + 1))
        while not self.board.is_full(f"answers/{self._answer()}") and time.monotonic() < deadline:
            time.sleep(0.02)
        # A newer call may have begun only just now, and a rank may have skipped to it.
        topics = (f"answers/{number}" for number in range(last + 1, self._answered + 1))
        texts = {rank: text for topic in topics for rank, text in self.board.read(topic).items()}
        return {rank: json.loads(texts[rank]) for rank in sorted(texts)}

    def give_up(self) -> None:
        """A rank whose wait has failed is not late. gloo fails all waits when one times out."""
        self._gave_up = True

    def await_first_failure(self) -> str | None:
        """A rank that has timed out calls the roll before it posts its failure."""
        self.give_up()
        deadline = time.monotonic() + self._roll_seconds + 1
        while not (cause := self.first_failure()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return cause

    def explain(self, error: BaseException) -> TimeoutError:
        """The error to raise in place of a collective's timeout."""
        self.give_up()
        answers = {}
        with contextlib.suppress(RuntimeError):
            answers = self._roll_call()
        self.silent = [rank for rank in range(self._size) if rank not in answers]
        late = [rank for rank, answer in answers.items() if not answer["waits"]]
        shown = late or ([] if self.silent else [rank for rank in answers if rank != self._rank])
        waits = answers.get(self._rank, {}).get("waits", "a collective")
        headline = (
            f"Timed out after {self._timeout:g} s waiting for "
            f"{name_ranks(sorted(shown + self.silent))}, in {waits}."
        )
        headline = str(error) if self._starting else headline
        lines = [f"{headline} Raise timeout= if the work is only slow."]
        lines += [f"The stack of rank {rank}:\n{answers[rank]['stack']}" for rank in shown[:4]]
        if self.silent:
            lines.append(
                f"No answer came from {name_ranks(self.silent)}: stopped, cut off, or in a call "
                "that holds Python's lock."
            )
        new = TimeoutError("\n".join(lines))
        new.__notes__ = list(getattr(error, "__notes__", ()))
        return new
