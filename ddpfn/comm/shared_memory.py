"""The transport for CPU ranks on one Linux host: a small shared file and a semaphore barrier.

Each rank has one slot in each of two banks. It writes its slot, meets the others, and reads
theirs. Rounds alternate between the banks, so one barrier a round is enough: a slot is written
again only after a later barrier, which its readers reach once they have read it.

After each round of a sum, a rank's slot passes to the next rank, which has just read it. Writing
to memory that is in another core's cache can take five times as long as to what is in one's own.
`sum_in_order` has a rule of its own for the slots.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpfn.comm.distributed import DistributedGroup
from ddpfn.comm.group import (
    Group,
    PeerFailed,
    PeerLost,
    Shorten,
    Stalled,
    Wait,
    as_they_are,
    done,
    met_a_sum,
)
from ddpfn.util import frames
from ddpfn.util.cuts import even_parts

_FOLDER = "/dev/shm"
_SLOT = 512 << 10  # Small enough to stay in the cache between its writer and its readers.
#: The room for a semaphore. Each bank's first also has, in its last byte, the flag of `break_off`.
_SEMAPHORE = 128
_ONE_ROUND = 512 << 10  # Below this, summing it all on every rank beats a second barrier.
#: A rank with a core of its own polls for this many seconds before it sleeps, since a busy host is
#: slow to wake a virtual machine's idle core.
_POLL = 0.1
_NAP = 0.1
#: A message begins with 8 bytes: its round times this, plus its length. A sum's slot does not.
_LONGEST, _ROUNDS = 1 << 40, 1 << 24


def host() -> tuple[Any, ...]:
    """Equal for processes that can open each other's files. It is an OSError except on Linux."""
    spaces = (os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net"))
    return Path("/proc/sys/kernel/random/boot_id").read_text(), *spaces


def _slot_bytes(size: int) -> int:
    return max(64 << 10, min(_SLOT, (16 << 20) // size // 4096 * 4096))


def _file_bytes(size: int) -> int:
    return 2 * size * (_SEMAPHORE + _slot_bytes(size))


def upgrade(base: DistributedGroup, spin: bool) -> Group:
    """The same ranks over shared memory, or `base` itself if any of them cannot use it."""
    fd, offer = None, None
    with contextlib.suppress(OSError, AttributeError):  # Only Linux has these files and calls.
        offer = (host(), os.getpid(), -1)
        if base.rank == 0:
            # The file never has a name, so no ending, however abrupt, leaves it behind.
            fd = os.open(_FOLDER, os.O_TMPFILE | os.O_RDWR, 0o600)
            # Reserved now: a full tmpfs would otherwise be a SIGBUS in the middle of a run.
            os.posix_fallocate(fd, 0, _file_bytes(base.size))
            offer = (*offer[:2], fd)
    offers = base.gather_objects("the shared memory offer", offer)
    group = None
    if all(offers) and len({one[0] for one in offers}) == 1 and offers[0][2] >= 0:
        with contextlib.suppress(OSError):
            if fd is None:
                fd = os.open(f"/proc/{offers[0][1]}/fd/{offers[0][2]}", os.O_RDWR)
            group = SharedMemoryGroup(fd, base, spin)
    if not base.any("the shared memory check", group is None) and group is not None:
        return group
    if fd is not None:
        os.close(fd)
    return base


class SharedMemoryGroup(Group):
    def __init__(self, fd: int, base: DistributedGroup, spin: bool) -> None:
        self.rank, self.size = base.rank, base.size
        self._base, self._fd, self._poll = base, fd, _POLL * spin
        self._libc = ctypes.CDLL(None)
        self._bank = self._round = 0
        self._slot = _slot_bytes(self.size)
        memory = mmap.mmap(fd, _file_bytes(self.size))
        whole = torch.frombuffer(memory, dtype=torch.uint8)
        self._semaphores, self._bytes, slots = [], [], []
        for bank in range(2):
            numbers = range(bank * self.size, (bank + 1) * self.size)
            starts = [2 * self.size * _SEMAPHORE + n * self._slot for n in numbers]
            addresses = [whole.data_ptr() + n * _SEMAPHORE for n in numbers]
            self._semaphores.append([ctypes.c_void_p(address) for address in addresses])
            self._bytes.append([memoryview(memory)[s : s + self._slot] for s in starts])
            slots += [whole[s : s + self._slot] for s in starts]
            if self._libc.sem_init(self._semaphores[bank][self.rank], 1, 0):
                raise OSError("no process-shared semaphores")
        self._flags = [memoryview(memory)[(b * self.size + 1) * _SEMAPHORE - 1 :] for b in range(2)]
        #: For each bank, the numbers of the slots that the ranks write in its next round of a sum.
        self._seats = [[*range(self.size)], [*range(self.size, 2 * self.size)]]
        #: As `_cut`. Recent views are kept, since cutting costs as much as a small sum.
        self._view = functools.lru_cache(1024)(functools.partial(_cut, slots))
        # The kernel drops this lock when the process ends, which is how peers notice.
        _lock(fd, self.rank, exclusive=True)

    def close(self) -> None:
        os.close(self._fd)
        self._semaphores, self._bytes, self._flags = [], [], []
        del self._view

    def _barrier(self) -> int:
        """Meet the others, and return the bank that is now safe to read."""
        bank, libc = self._bank, self._libc
        self._bank = 1 - bank
        mine = self._semaphores[bank][self.rank]
        for semaphore in self._semaphores[bank]:
            if semaphore is not mine:
                libc.sem_post(semaphore)
        start = time.monotonic()
        for _ in range(self.size - 1):
            while libc.sem_trywait(mine):
                if time.monotonic() - start >= self._poll:
                    self._sleep(mine, start)
                    break
                libc.sched_yield()  # Other programs can crowd the awaited rank onto this core.
        if self._flags[bank][0] and not self.broken:
            self.broken, self._round = True, 0
            raise PeerFailed
        return bank

    def break_off(self, patience: float) -> None:
        """By a flag and no message, since the others may be in the middle of a sum."""
        self._flags[self._bank][0], self.broken, self._round = 1, True, 0
        with self._base.waiting_at_most(patience):
            self._barrier()

    def _mine(self) -> int:
        """The slot that this rank is to write, before `_hand_over`."""
        return self._seats[self._bank][self.rank]

    def _hand_over(self) -> list[int]:
        """Meet the others in a sum, and return the slots that the ranks have written."""
        written = self._seats[bank := self._barrier()]
        self._seats[bank] = [written[-1], *written[:-1]]
        return written

    def _sleep(self, semaphore: ctypes.c_void_p, start: float) -> None:
        self.since = start
        while True:
            until = divmod(time.time_ns() + int(_NAP * 1e9), 10**9)
            if not self._libc.sem_timedwait(semaphore, (ctypes.c_long * 2)(*until)):
                break
            gone = [peer for peer in range(self.size) if peer != self.rank and self._gone(peer)]
            if gone:
                # It may have posted just before it left in good order.
                if not self._libc.sem_trywait(semaphore):
                    break
                raise PeerLost(f"Rank {gone[0]} left while rank {self.rank} waited for it.")
            if time.monotonic() - start > self._base.timeout:
                raise Stalled(f"Timed out in {self.call}.")
        self.since = None

    def _gone(self, peer: int) -> bool:
        try:
            _lock(self._fd, peer, exclusive=False)
        except OSError:
            return False
        return True

    def swap(self, message: bytes, shorten: Shorten = as_they_are) -> list[bytes]:
        self._round = self._round % (_ROUNDS - 1) + 1
        tag = self._round * _LONGEST
        room, slots = self._slot - 8, self._post(tag, message, 0)
        firsts = [slot[8 : 8 + (int.from_bytes(slot[:8]) ^ tag)].tobytes() for slot in slots]
        if max(map(len, firsts)) < room:
            return firsts
        sizes = [int.from_bytes(slot[:8]) ^ tag for slot in slots]
        if max(sizes) >= _LONGEST:
            self._round += 1000  # Their sum is spoilt, so no later message may pair up.
            raise met_a_sum(f"{self.call}{frames.innermost_user_line()}", self.step, self.rank)
        parts = [[first] for first in firsts]
        for sent in range(room, max(sizes), room):
            for part, slot, size in zip(parts, self._post(tag, message, sent), sizes, strict=True):
                part.append(slot[8 : 8 + max(0, size - sent)].tobytes())
        return list(map(b"".join, parts))

    def _post(self, tag: int, message: bytes, start: int) -> list[memoryview]:
        """Write the tagged length and what fits of the message, and return all the ranks' slots."""
        chunk = (tag + len(message)).to_bytes(8) + message[start : start + self._slot - 8]
        self._bytes[self._bank][self.rank][: len(chunk)] = chunk
        return self._bytes[self._barrier()]

    def start_sum(self, flat: Tensor) -> Wait:
        if not flat.is_cpu:
            return self._base.start_sum(flat)
        fits = flat.nbytes <= self._slot
        for chunk in (flat,) if fits else flat.split(self._slot // flat.itemsize):
            if self.size == 2 or chunk.nbytes * self.size <= _ONE_ROUND:
                self._sum_everywhere(chunk)
            else:
                self._sum_in_parts(chunk)
        return done

    def sum_in_order(self, sums: list[tuple[Tensor, ...]], counts: list[int]) -> None:
        """A pipeline: in each round a rank adds to the chunk that the rank before it just left.

        A chunk's running total stays in one slot, and the chunks take the slots of both banks in
        turn. So it ends with a barrier, after which no rank still reads either bank.
        """
        if not all(flats[0].is_cpu for flats in sums):
            return self._base.sum_in_order(sums, counts)
        chunks = [chunk for flats in sums for chunk in self._chunks(flats)]
        slots = (n % (2 * self.size) for n in itertools.count(self._bank * self.size))
        totals = [self._view(next(slots), first.dtype, first.numel()) for first, *_ in chunks]
        rank, last = self.rank, self.size - 1
        for turn in range(len(chunks) + last):
            if 0 <= turn - rank < len(chunks):
                terms, total = chunks[turn - rank], totals[turn - rank]
                if rank:
                    _add([total, *terms], total)
                elif len(terms) > 1:
                    _add([*terms], total)
                else:
                    total.copy_(terms[0])
                for term in terms if rank == last else ():
                    term.copy_(total)  # Now, while no other core has it.
            self._barrier()
            for term in chunks[turn - last] if turn >= last > rank else ():
                term.copy_(totals[turn - last])
        self._barrier()

    def _chunks(self, flats: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
        """Cuts of this rank's terms that fit a slot. They are even, so that no round is slow."""
        length, most = flats[0].numel(), self._slot // flats[0].itemsize
        bounds = even_parts(length, -(-length // most)) if length else ()
        return (tuple(flat[start:stop] for flat in flats) for start, stop in bounds)

    def _sum_everywhere(self, chunk: Tensor) -> None:
        kind = chunk.dtype, chunk.numel()
        self._view(self._mine(), *kind).copy_(chunk)
        terms = [self._view(slot, *kind) for slot in self._hand_over()]
        # A slot that two cores read is slow to write again, so `chunk` stands in for this rank's.
        # That works only for the first two terms, since their sum overwrites it.
        if self.rank < 2:
            terms[self.rank] = chunk
        _add(terms, chunk)

    def _sum_in_parts(self, chunk: Tensor) -> None:
        dtype, bounds = chunk.dtype, even_parts(len(chunk), self.size)
        start, stop = bounds[self.rank]
        self._view(self._mine(), dtype, len(chunk)).copy_(chunk)
        terms = [self._view(slot, dtype, stop - start, start) for slot in self._hand_over()]
        _add(terms, self._view(self._mine(), dtype, stop - start, start))
        for slot, (start, stop) in zip(self._hand_over(), bounds, strict=True):
            chunk[start:stop].copy_(self._view(slot, dtype, stop - start, start))


def _cut(slots: list[Tensor], slot: int, dtype: torch.dtype, length: int, start: int = 0) -> Tensor:
    """Some of a slot."""
    with torch.inference_mode(False):  # It outlasts the call that makes it.
        return slots[slot].view(dtype)[start : start + length]


def _lock(fd: int, rank: int, exclusive: bool) -> None:
    import fcntl  # Windows has none.

    fcntl.lockf(fd, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, 1, rank)


def _add(terms: list[Tensor], out: Tensor) -> None:
    """Sum in rank order, as simulated ranks do."""
    torch.add(terms[0], terms[1], out=out)
    for term in terms[2:]:
        out.add_(term)
