"""The transport over torch.distributed: gloo for messages, the device's backend for sums."""

import contextlib
import datetime
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ddpfn.comm.group import Group, Wait

# Messages start with a round of a fixed size, since gloo aborts when sizes differ.
_FRAME = 1024
_TAG = 0x0DDF
# Up to here, sending to each peer is quicker than a ring.
_MOST_FOR_DIRECT_SENDS = 4


@contextlib.contextmanager
def polite_threads() -> Iterator[None]:
    """Make the threads started inside give way to a running one, not preempt it.

    With every core busy, gloo's socket thread wakes, preempts the thread that holds its lock,
    and spins until it is preempted. That costs a small collective a millisecond or more.
    """
    ordinary = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    if ordinary:
        with contextlib.suppress(OSError):  # Some sandboxes have no scheduling policies.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        if ordinary and os.sched_getscheduler(0) != os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def hang_up(group: Any) -> None:
    """Make other ranks' waits on a gloo group fail. gloo closes its sockets when a wait times out.

    A quarter of a second lets them finish a collective that this rank has already left.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, _TAG + 1).wait(datetime.timedelta(seconds=0.25))


class DistributedGroup(Group):
    overlaps = True

    def __init__(self, host: Any, device: Any, timeout: float) -> None:
        """`host` is a process group that takes CPU tensors; `device` takes all others."""
        self.rank, self.size = host.rank(), host.size()
        self.timeout = timeout
        self._host, self._device = host, device
        self._served = [
            part.partition(":")[0] for part in dist.get_backend_config(device).split(",")
        ]
        #: An event that the device reaches after the latest sum, and when that sum was queued.
        self._queued: tuple[Any, float] | None = None

    def waiting_since(self) -> float | None:
        """A device's sum does not block the host, which then waits in whatever reads a tensor."""
        queued = self._queued
        return queued[1] if queued and not queued[0].query() else self.since

    def bucket_bytes(self, device: torch.device) -> int:
        return 4 << 20 if device.type == "cpu" else 25 << 20

    @contextlib.contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        before, self.timeout = self.timeout, min(self.timeout, seconds)
        try:
            yield
        finally:
            self.timeout = before

    @property
    def _limit(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=self.timeout)

    def break_off(self, patience: float) -> None:
        with self.waiting_at_most(patience):
            super().break_off(patience)

    def swap(self, message: bytes) -> list[bytes]:
        framed = len(message).to_bytes(8) + message
        heads = self._swap_equal(framed[:_FRAME], _FRAME)
        sizes = [int.from_bytes(head[:8]) + 8 for head in heads]
        if max(sizes) > _FRAME:
            tails = self._swap_equal(framed[_FRAME:], max(sizes) - _FRAME)
            heads = [head + tail for head, tail in zip(heads, tails, strict=True)]
        return [bytes(head[8:size]) for head, size in zip(heads, sizes, strict=True)]

    def _swap_equal(self, data: bytes, size: int) -> list[bytearray]:
        slots = [bytearray(size) for _ in range(self.size)]
        slots[self.rank][: len(data)] = data
        tensors = [torch.frombuffer(slot, dtype=torch.uint8) for slot in slots]
        mine = tensors[self.rank]
        if self.size <= _MOST_FOR_DIRECT_SENDS:
            peers = [peer for peer in range(self.size) if peer != self.rank]
            works = [self._host.recv([tensors[peer]], peer, _TAG) for peer in peers]
            works += [self._host.send([mine], peer, _TAG) for peer in peers]
        else:
            works = [dist.all_gather(tensors, mine.clone(), self._host, async_op=True)]
        for work in works:
            work.wait(self._limit)
        return slots

    def start_sum(self, flat: Tensor) -> Wait:
        if not flat.is_cpu and flat.device.type not in self._served:
            # gloo takes the tensors of few devices, so the others go by way of the host.
            summed = self.start_sum(copy := flat.cpu())
            return lambda: (summed(), flat.copy_(copy))
        group = self._host if flat.is_cpu else self._device
        work: Any = dist.all_reduce(flat, group=group, async_op=True)

        def wait() -> None:
            self.since = time.monotonic()
            # Given a limit, NCCL would block the host instead of ordering two streams.
            work.wait(*([self._limit] if flat.is_cpu else []))
            self.since = None
            if not flat.is_cpu:
                event = torch.get_device_module(flat.device.type).Event()
                event.record()
                self._queued = event, time.monotonic()

        return wait
