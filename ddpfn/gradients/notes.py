"""What ranks tell each other during a pass: one small message, with no pickling."""

import functools
import operator
import struct
from typing import NamedTuple

from ddpfn.comm.group import name_ranks
from ddpfn.gradients.loss import Kind

_NUMBERS = struct.Struct("?B?qqqdqq")


class Note(NamedTuple):
    """What a rank tells the others."""

    #: It needs every rank to run a forward.
    asks: bool
    kind: int
    #: `used` is complete, not a lower bound.
    certain: bool
    slices: int
    rows: int
    #: The rows that its loss function has been given so far, and what they counted.
    seen: int
    counted: float
    footprint: int
    #: Bit sets: the parameters that it used, and the buffers that it changed.
    used: int
    changed: int

    def pack(self) -> bytes:
        used, changed = (bits.to_bytes((bits.bit_length() + 7) // 8) for bits in self[-2:])
        return _NUMBERS.pack(*self[:-2], len(used)) + used + changed

    @classmethod
    def unpack(cls, data: bytes) -> "Note":
        *numbers, size = _NUMBERS.unpack_from(data)
        bits = data[_NUMBERS.size :]
        return cls._make([*numbers, int.from_bytes(bits[:size]), int.from_bytes(bits[size:])])

    @classmethod
    def total(cls, notes: list["Note"]) -> "Note":
        """All ranks' notes as one. It refuses ranks whose losses do not go together."""
        if len(notes) == 1:
            return notes[0]
        asks, kinds, certain, *sums, footprints, used, changed = zip(*notes, strict=True)
        if len(set(kinds) - {Kind.NONE}) > 1:
            sides = {
                kind: f"{Kind(kind)} on rank {rank}" for rank, kind in enumerate(kinds) if kind
            }
            raise TypeError(mixed_kinds(*list(sides.values())[:2]))
        if odd := [rank for rank, mark in enumerate(footprints) if mark != footprints[0]]:
            raise RuntimeError(
                f"wrap_with: the loss on {name_ranks(odd)} uses other sharded parts of the model "
                "than on rank 0, which FSDP cannot reduce. Use them on every rank, or shard them "
                "as one."
            )
        unions = (functools.reduce(operator.or_, bits) for bits in (used, changed))
        return cls._make([any(asks), max(kinds), all(certain), *map(sum, sums), 0, *unions])

    def estimate(self) -> float:
        """The global count as the first slices suggest it, so that gradients have their size.

        It is exact for a scalar loss and for a single slice. Otherwise it is corrected at the end.
        """
        if self.kind == Kind.SUM:
            return 1.0
        count = (
            self.counted if self.seen in (0, self.rows) else self.counted * self.rows / self.seen
        )
        return count or self.rows or 1.0


def mixed_kinds(first: str, second: str) -> str:
    return f"loss_fn returned {first} and {second}. Always return one kind; Mean(0, 0) is no loss."
