"""The interface that every transport implements, and the checks that they all share."""

import contextlib
import functools
import hashlib
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ddpfn.util import frames, pickling, tree

Wait = Callable[[], object]
#: From the messages of some neighbouring ranks, fewer that tell as much. It is told whether they
#: are on their way to rank 0.
Shorten = Callable[[list[bytes], bool], list[bytes]]
_NARROW_TERMS = 8
#: A message begins with the 8 bytes of its call's stamp, and one that says whether it asks to meet.
_HEAD = 9
#: No stamp of a call is so high.
_BREAK, _INTERRUPT = b"\xff" * 8, b"\xfe" * 8


class PeerLost(ConnectionError):
    """Another rank went away. Its failure is the cause, not this one."""


class PeerFailed(BaseException):
    """Another rank has called `break_off`. It is no Exception, so that no step catches it."""


class Interrupted(BaseException):
    """Some ranks have called `interrupt`, and all are in step again. No step may catch it."""

    def __init__(self, swapped: list[bytes]) -> None:
        self.messages = [one[8:] for one in swapped if one.startswith(_INTERRUPT)]


class Disagreement(RuntimeError):
    """The ranks have made different collectives. All of them raise it, and can go on together."""


class Stalled(TimeoutError):
    """A collective waited for the whole timeout."""


def done() -> None:
    """The `Wait` of an operation that has already finished."""


def as_they_are(messages: list[bytes], are_for_rank_0: bool) -> list[bytes]:
    return messages


def distinct(messages: list[bytes], are_for_rank_0: bool) -> list[bytes]:
    return list(dict.fromkeys(messages))


def for_rank_0(messages: list[bytes], are_for_rank_0: bool) -> list[bytes]:
    """The other ranks are sure of only the first."""
    return messages if are_for_rank_0 else messages[:1]


def merging(merge: Callable[[list[Any]], list[Any]]) -> Shorten:
    """For messages that are pickles. `merge` makes fewer values of some neighbouring ranks'."""

    def shorten(messages: list[bytes], are_for_rank_0: bool) -> list[bytes]:
        try:
            return list(map(pickling.dumps, merge(list(map(pickle.loads, messages)))))
        except Exception:  # Only some ranks are here. All raise it when they merge the rest.
            return messages

    return shorten


def _keeping_heads(
    stamp: bytes, shorten: Shorten, messages: list[bytes], are_for_rank_0: bool
) -> list[bytes]:
    if len(messages) < 2 or not all(message.startswith(stamp) for message in messages):
        return messages
    head = max(message[:_HEAD] for message in messages)
    return [head + one for one in shorten([one[_HEAD:] for one in messages], are_for_rank_0)]


def name_ranks(ranks: Iterable[int]) -> str:
    listed = [str(rank) for rank in ranks]
    more = f" and {len(listed) - 8} more" if len(listed) > 8 else ""
    return f"rank{'s' * (len(listed) > 1)} {', '.join(listed[:8])}{more}"


def met_a_sum(call: str, step: int, rank: int) -> RuntimeError:
    return RuntimeError(
        f"Ranks disagree on a collective: {call}, on rank {rank} in step {step}, has met the "
        "gradient sum of another. A collective in backward must be made on every rank, even one "
        "without rows. After an error in backward, every rank must skip or repeat the pass."
    )


@functools.lru_cache(maxsize=256)
def _digest(call: str) -> int:
    """It leaves room in 8 bytes to add a step."""
    return int.from_bytes(hashlib.blake2b(call.encode(), digest_size=8).digest()) >> 1


def where(tensor: Tensor) -> str:
    """For the name of a call: each kind of device has a backend of its own."""
    return "" if tensor.is_cpu else f" on {tensor.device.type}"


class Group:
    """Ranks that compute together. This base class is the group of one.

    A transport sets `rank` and `size`, implements `swap` and `start_sum`, and sets `since` while
    it waits in a sum. `swap` is safe whatever the others send, so each operation starts with one,
    in `exchange`, to confirm that all ranks are making the same call. `start_sum` is unchecked,
    so it follows an exchange that has fixed its size and dtype. Where it `overlaps`, that exchange
    may come later, but before the wait. If that then fails, `drop_sums` puts the ranks in step.
    """

    rank = 0
    size = 1
    #: The loop's step. It is part of each call, so that calls of different steps never pair up.
    step = 0
    #: Since when this rank's host has been waiting for the others.
    since: float | None = None
    #: The most recent call.
    call = ""
    #: Whether `start_sum` returns before the sum is done. Never so in a group of one.
    overlaps = False
    #: Whether the ranks have met in `break_off`, which they do only once.
    broken = False
    #: Whether an error has kept this rank from a sum that the others have begun.
    has_missed_a_sum = False
    #: Whether an error has left sums of this rank's that nothing will wait for.
    has_left_sums = False
    #: Whether this rank wants the loop to hold a meeting. Every exchange carries the answer.
    asks_to_meet: Callable[[], bool] = staticmethod(bool)
    #: Whether any rank has asked, and how many exchanges have been made. The loop resets them.
    is_asked_to_meet, exchanges = False, 0

    def place(self) -> tuple[int, int]:
        return self.rank, self.size

    @property
    def processes(self) -> "Group":
        """The group with one rank for each process."""
        return self

    @property
    def common(self) -> dict[Any, Any] | None:
        """A dict for the ranks that share this process, if there are several."""
        return None

    def take_turns_with(self, make: Callable[[], Callable[[bool, bool], None]]) -> None:
        """Where ranks share a process, call what `make` returns whenever one gives way to the next.

        It is told whether that rank is the first, and whether it is the last.
        """

    def swap(self, message: bytes, shorten: Shorten = as_they_are) -> list[bytes]:
        """Every rank's message, in rank order. A transport may `shorten` any stretch of them."""
        return [message]

    def start_sum(self, flat: Tensor) -> Wait:
        """Start to replace a contiguous 1-D tensor with its sum, bit-identical on all ranks."""
        return done

    @property
    def unfinished_sums(self) -> int:
        """Those that this rank has started, and not waited for."""
        return 0

    def drop_sums(self) -> None:
        """Leave none unfinished, though ranks may have started different numbers. A collective."""
        self.has_left_sums = False

    def start_wide_sum(self, flat: Tensor) -> Wait:
        """As `start_sum`, but in float32 where half precision would lose the later terms."""
        if self.size <= _NARROW_TERMS or flat.itemsize >= 4 or not flat.is_floating_point():
            return self.start_sum(flat)
        wait = self.start_sum(wide := flat.float())
        return lambda: (wait(), flat.copy_(wide))

    def sum_in_order(self, sums: list[tuple[Tensor, ...]], counts: list[int]) -> None:
        """In each sum, replace this rank's terms with all ranks', added one by one in order.

        `counts` says how many terms each rank has in a sum.
        """
        for total, *others in sums:
            for flat in others:
                total.add_(flat)
            for flat in others:
                flat.copy_(total)

    def device_waiting_since(self) -> float | None:
        """As `since`, for a sum that the device has yet to finish. Another thread asks."""
        return None

    def bucket_bytes(self, device: torch.device) -> int:
        """Tensors are worth packing together up to this size."""
        return 1 << 20

    def record(self, kind: str, size: int) -> None:
        """Note a collective and this rank's bytes in it. Only simulated ranks keep these."""

    def close(self) -> None:
        """Release the transport."""

    def break_off(self, patience: float) -> None:
        """Make the other ranks' present or next collective raise `PeerFailed`, and wait for that.

        The ranks are then in step again. If one takes over `patience` seconds, this raises.
        """
        self.broken = True
        self.swap(_BREAK)
        self.drop_sums()

    @contextlib.contextmanager
    def owing_a_sum(self) -> Iterator[None]:
        """For the code between an exchange and its sum, when nothing can interrupt the others."""
        try:
            yield
        except Exception:
            self.has_missed_a_sum = self.size > 1
            raise

    def interrupt(self, message: bytes) -> Interrupted:
        """Make the other ranks' present or next exchange raise what this returns."""
        self.call, self.since = "an interruption", time.monotonic()
        messages = self.swap(_INTERRUPT + message)
        self.since = None
        self._get_in_step(messages)
        return Interrupted(messages)

    def _get_in_step(self, messages: list[bytes]) -> None:
        """After a swap in which some rank has not made the call that the others have."""
        self.drop_sums()
        if _BREAK in messages:
            self.broken = True
            raise PeerFailed

    def exchange(
        self,
        call: str,
        payload: bytes = b"",
        shorten: Shorten = as_they_are,
        amid_sums: bool = False,
    ) -> list[bytes]:
        """Every rank's payload, or an error on every rank if they are not all making `call`.

        With `amid_sums`, ranks may have come more or less far in one series of sums.
        """
        if self.size == 1:
            return [payload]
        if self.has_left_sums:
            call = f"{call}, after an error in backward"
        elif not amid_sums and self.unfinished_sums:
            call = f"{call}, during gradient sum number {self.unfinished_sums}"
        self.call, self.since = call, time.monotonic()
        stamp = (_digest(call) + self.step).to_bytes(8)
        asking = stamp + b"\1"
        head = asking if self.asks_to_meet() else stamp + b"\0"
        messages = self.swap(head + payload, functools.partial(_keeping_heads, stamp, shorten))
        self.since = None
        payloads = [message[_HEAD:] for message in messages if message.startswith(stamp)]
        if len(payloads) < len(messages):
            self._get_in_step(messages)
            if (interrupted := Interrupted(messages)).messages:
                raise interrupted
            raise Disagreement(self._disagreement(call))
        if self.has_left_sums:
            self.drop_sums()
        self.exchanges += 1
        self.is_asked_to_meet |= max(messages).startswith(asking)
        return payloads

    def confirm(self, call: str, amid_sums: bool = False) -> None:
        """An exchange of nothing, which shows that all ranks have come as far as `call`."""
        self.exchange(call, shorten=distinct, amid_sums=amid_sums)

    def _disagreement(self, call: str) -> str:
        sides: dict[bytes, list[int]] = {}
        mine = f"{call}{frames.innermost_user_line()}, in step {self.step}".encode(errors="replace")
        for rank, side in enumerate(self.swap(mine)):
            sides.setdefault(side, []).append(rank)
        lines = "".join(f"\n  {name_ranks(r)}: {side.decode()}" for side, r in sides.items())
        return (
            f"Ranks disagree on a collective:{lines}\n"
            "Every rank must make the same calls in the same order, with the same shapes and "
            "dtypes, even when it has no rows. Look for a branch on the rank or on the data."
        )

    def gather_objects(
        self,
        call: str,
        value: Any,
        kind: str = "control",
        shorten: Shorten = as_they_are,
        amid_sums: bool = False,
    ) -> list[Any]:
        """Every rank's object, unless they are shortened. The tensors in them arrive on the CPU."""
        if self.size == 1:
            return [value]
        payload = pickling.dumps(value)
        self.record(kind, len(payload))
        return list(map(pickle.loads, self.exchange(call, payload, shorten, amid_sums)))

    def any(self, call: str, flag: bool) -> bool:
        return b"\1" in self.exchange(call, bytes([flag]), distinct)

    def agree(self, call: str, value: Any) -> bool:
        """Whether every rank's value is true, and has the same `repr`."""
        return len(set(self.exchange(call, repr(value).encode(), distinct))) == 1 and bool(value)

    def gather_rows(self, call: str, rows: Tensor) -> tuple[Tensor, int]:
        """All ranks' rows joined, and where this rank's rows begin."""
        call = f"{call}({rows.dtype} rows of shape {tuple(rows.shape[1:])}{where(rows)})"
        sizes = [int.from_bytes(size) for size in self.exchange(call, len(rows).to_bytes(8))]
        start = sum(sizes[: self.rank])
        with self.owing_a_sum():
            joined = rows.new_empty((sum(sizes), *rows.shape[1:]))
            if joined.numel():
                joined[start : start + len(rows)] = rows
                row = joined.nbytes // len(joined)
                self._fill(tree.raw_bytes(joined), [size * row for size in sizes])
        return joined, start

    def _fill(self, joined: Tensor, sizes: list[int]) -> None:
        """`joined` has so many bytes for each rank, and so far holds only this rank's."""
        start = sum(sizes[: self.rank])
        joined[:start].zero_()
        joined[start + sizes[self.rank] :].zero_()
        self.start_sum(joined)()  # Adding zero bytes copies values of any dtype exactly.
