"""The shuffled order of an epoch."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from ddpfn.util import rng

#: Up to this many rows the order is a table, which takes 8 bytes a row on every rank.
MOST_IN_A_TABLE = 1 << 24
_ROUNDS, _CHUNK = 6, 1 << 16


def shuffled(size: int, seed: int, epoch: int, always_a_table: bool) -> "np.ndarray | Computed":
    """A table is the order of torch's DistributedSampler, so that a ported run sees the same rows.

    It is an array, since a slice of a tensor would take all of it to a loader worker.
    """
    if size <= MOST_IN_A_TABLE or always_a_table:
        return torch.randperm(size, generator=torch.Generator().manual_seed(seed + epoch)).numpy()
    keys = tuple(rng.mix("order", seed, epoch, number) for number in range(_ROUNDS))
    return Computed(size, keys, range(size))


@attrs.frozen
class Computed(Sequence[int]):
    """Some `places` of a permutation of `range(size)`, which is worked out only where it is read.

    Checkpoints rely on it, so what it computes must never change.
    """

    size: int
    keys: tuple[int, ...]
    places: range

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return attrs.evolve(self, places=self.places[at])
        return self._at(range(self.places[at], self.places[at] + 1))[0]

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _CHUNK):
            yield from self._at(self.places[start : start + _CHUNK])

    def _at(self, places: range) -> list[int]:
        rows = self._scrambled(np.arange(places.start, places.stop, places.step).astype(np.uint64))
        # The square is a little larger than `size`. Following its cycle leads back inside.
        while (outside := rows >= self.size).any():
            rows[outside] = self._scrambled(rows[outside])
        return rows.tolist()

    def _scrambled(self, numbers: Any) -> Any:
        """A Feistel network, which permutes the cells of the smallest square that holds `size`."""
        side = np.uint64(math.isqrt(self.size - 1) + 1)
        left, right = np.divmod(numbers, side)
        for key in self.keys:
            mixed = (right ^ np.uint64(key)) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, (left + (mixed >> np.uint64(24))) % side
        return left * side + right
