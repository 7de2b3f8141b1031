"""The transport over torch.distributed: gloo for messages, the device's backend for sums."""

import contextlib
import datetime
import functools
import os
import pickle
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from ddpfn.comm import doubling
from ddpfn.comm.group import Group, PeerLost, Shorten, Wait, as_they_are, distinct
from ddpfn.util import devices, tree
from ddpfn.util.cuts import even_parts

#: Each message starts with a frame of this size, since gloo aborts when sizes differ.
FRAME = 1024
_TAG, _TAIL_TAG, _UNUSED_TAG = range(0x0DDF, 0x0DDF + 3)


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
            group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(datetime.timedelta(seconds=0.25))


class DistributedGroup(Group):
    overlaps = True

    def __init__(self, host: Any, device: Any, timeout: float) -> None:
        """`host` is a process group that takes CPU tensors; `device` takes all others."""
        self.rank, self.size = host.rank(), host.size()
        self.timeout = timeout
        self._host, self._device = host, device
        #: How many sums this rank has started, and by their numbers those not yet waited for.
        self._started = 0
        self._unfinished: dict[int, tuple[Tensor, Wait]] = {}
        self._served = [
            part.partition(":")[0] for part in dist.get_backend_config(device).split(",")
        ]
        #: An event that the device reaches after the latest sum, and when that sum was queued.
        self._queued: tuple[Any, torch.device, float] | None = None

    def connect(self, device: torch.device) -> None:
        """NCCL takes its memory at its first use, by when a backward would hold all there is."""
        if device.type != "cpu":
            # A sum and a gather may take different algorithms, which it connects apart.
            self.start_sum(one := torch.zeros(1, dtype=torch.float32, device=device))()
            self.gather_rows("connecting the devices", one)

    def device_waiting_since(self) -> float | None:
        """A device's sum does not block the host, which then waits in whatever reads a tensor."""
        if (queued := self._queued) is None:
            return None
        event, device, since = queued
        # A thread that has selected no device would make a context on the first.
        devices.select(torch.get_device_module(device.type), device.index)
        return None if event.query() else since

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

    def swap(self, message: bytes, shorten: Shorten = as_they_are) -> list[bytes]:
        return doubling.swapped(self.rank, self.size, message, shorten, self._trade)

    def _trade(self, peer: int, messages: list[bytes] | None, receives: bool) -> list[bytes]:
        head, sends, received = bytearray(FRAME), [], []
        arrival = self._host.recv([_as_tensor(head)], peer, _TAG) if receives else None
        if messages is not None:
            data = framed(messages)
            sends.append(self._host.send([_as_tensor(data)[:FRAME]], peer, _TAG))
            if len(data) > FRAME:
                sends.append(self._host.send([_as_tensor(data)[FRAME:]], peer, _TAIL_TAG))
        if arrival is not None:
            arrival.wait(self._limit)
            tail = bytearray(max(0, int.from_bytes(head[:8]) - FRAME))
            if tail:
                self._host.recv([_as_tensor(tail)], peer, _TAIL_TAG).wait(self._limit)
            received = pickle.loads(head[8:] + tail)
        for send in sends:
            send.wait(self._limit)
        return received

    def _is_served(self, tensor: Tensor) -> bool:
        """gloo takes the tensors of few devices, so the others go by way of the host."""
        return tensor.is_cpu or tensor.device.type in self._served

    def _start(self, collective: Any, tensor: Tensor, *arguments: Any) -> Wait:
        """`tensor` is one of the `arguments`, and decides the backend."""
        group, device = self._host if tensor.is_cpu else self._device, tensor.device
        work = collective(*arguments, group=group, async_op=True)

        def wait() -> None:
            self.since = time.monotonic()
            # Given a limit, NCCL would block the host instead of ordering two streams.
            work.wait(*([self._limit] if device.type == "cpu" else []))
            self.since = None
            if device.type != "cpu":
                self._queued = devices.event_after_queued_work(device), device, time.monotonic()

        return wait

    def start_sum(self, flat: Tensor) -> Wait:
        if not self._is_served(flat):
            summed = self.start_sum(copy := flat.cpu())
            return lambda: (summed(), flat.copy_(copy))
        number, self._started = self._started, self._started + 1
        self._unfinished[number] = flat, self._start(dist.all_reduce, flat, flat)
        return lambda: self._unfinished.pop(number)[1]()

    @property
    def unfinished_sums(self) -> int:
        return len(self._unfinished)

    def drop_sums(self) -> None:
        """A sum cannot be called off, so the ranks that have not started it add zeros."""
        super().drop_sums()
        mine = {n: (len(t), t.dtype, t.device.type) for n, (t, _) in self._unfinished.items()}
        ranks = list(map(pickle.loads, self.swap(pickle.dumps((self._started, mine)), distinct)))
        fewest = min(started for started, _ in ranks)
        if any(n not in kinds for started, kinds in ranks for n in range(fewest, started)):
            raise PeerLost("A rank has gone on from a sum that another rank never began.")
        most, kinds = max(ranks, key=lambda rank: rank[0])
        for length, dtype, device in map(kinds.get, range(self._started, most)):
            self.start_sum(torch.zeros(length, dtype=dtype, device=device))()
        while self._unfinished:
            self._unfinished.popitem()[1][1]()

    def _fill(self, joined: Tensor, sizes: list[int]) -> None:
        if not self._is_served(joined):
            self._fill(copy := joined.cpu(), sizes)
            joined.copy_(copy)
        elif max(sizes) == len(joined):  # One rank has it all.
            broadcast = functools.partial(dist.broadcast, group_src=sizes.index(len(joined)))
            self._start(broadcast, joined, joined)()
        else:
            parts, padded = joined.split(sizes), joined.new_empty(self.size, max(sizes))
            mine = F.pad(parts[self.rank], (0, max(sizes) - sizes[self.rank]))
            self._start(dist.all_gather, mine, list(padded), mine)()
            torch.cat([row[:size] for row, size in zip(padded, sizes, strict=True)], out=joined)

    def sum_in_order(self, sums: list[tuple[Tensor, ...]], counts: list[int]) -> None:
        """Each rank gets one stretch of every term, adds those up, and shares its total."""
        for flats in (one for one in sums if len(one[0])):
            terms = torch.stack(flats)
            terms = terms if self._is_served(terms) else terms.cpu()
            bounds = even_parts(terms.shape[1], self.size)
            sent = [tree.raw_bytes(terms[:, start:stop]) for start, stop in bounds]
            sizes = [(stop - start) * terms.itemsize for start, stop in bounds]
            wanted = [sizes[self.rank] * count for count in counts]
            received = sent[0].new_empty(sum(wanted))
            arguments = received, torch.cat(sent), wanted, list(map(len, sent))
            self._start(dist.all_to_all_single, received, *arguments)()
            (start, stop), total = bounds[self.rank], torch.empty_like(terms[0])
            if stop > start:
                rows = received.view(terms.dtype).view(sum(counts), -1)
                total[start:stop] = functools.reduce(Tensor.add_, rows)
            self._fill(tree.raw_bytes(total), sizes)
            for flat in flats:
                flat.copy_(total)


def framed(messages: list[bytes]) -> bytearray:
    """What is sent for them: their length, and then their pickle, in a `FRAME` at the least."""
    data = pickle.dumps(messages)
    return bytearray(((len(data) + 8).to_bytes(8) + data).ljust(FRAME, b"\0"))


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
