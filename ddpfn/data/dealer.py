"""Make the slices of a share for the plan Dealt, where its rows are loaded.

The share is also collated whole, for a step of the user's and for a loss that refuses the deal.
"""

import contextlib
from typing import Any, NamedTuple

import attrs
import numpy as np

from ddpfn.core.settings import Slicing
from ddpfn.core.sizes import fields_of, size_of, width_of
from ddpfn.data import dealing
from ddpfn.data.collating import Collated, Collator

#: Slices must spare this part of the rows' padded size, to be worth collating.
_LEAST_SAVING = 0.05
Slices = list[tuple[Any, list[int]]]


class Loaded(NamedTuple):
    whole: Collated
    slices: Slices

    @classmethod
    def of(cls, whole: Collated, slices: Slices) -> "Loaded":
        """A function may add a field only if some row has it, and so leave it out of a slice."""
        are_alike = all(fields_of(batch) == fields_of(whole.batch) for batch, _ in slices)
        return cls(whole, slices if are_alike else [])


@attrs.frozen
class Dealer:
    slicing: Slicing
    #: A compiler makes new code, or a new CUDA graph, for new numbers of rows.
    even: bool

    def deal(self, lengths: np.ndarray, ranks: int) -> list[list[np.ndarray]]:
        slicing = self.slicing
        return dealing.deal(lengths, ranks, slicing.count, slicing.max_tokens, self.even)

    def slices(self, collator: Collator, rows: list[Any], chosen: list[list[int]] | None) -> Slices:
        """`chosen` has the rows of each, if `lengths` have decided that. Call it before the
        share itself is collated, since a `collate_fn` may change its rows, or count its calls.
        """
        if len(rows) < 2 or not self.slicing.cuts:
            return []
        # An error in a collate_fn is for the call on the whole share to report.
        with contextlib.suppress(Exception):
            return _collated(collator, rows, chosen) if chosen else self._by_size(collator, rows)
        return []

    def _by_size(self, collator: Collator, rows: list[Any]) -> Slices:
        sizes = np.array([max(1, size_of(row)) for row in rows], dtype=np.float64)
        if sizes.mean() > (1 - _LEAST_SAVING) * sizes.max():
            return []
        ends = [[int(sizes.argmin())], [int(sizes.argmax())]]
        if not (probes := _collated(collator, rows, ends)):
            return []
        (shortest, _), (longest, _) = probes
        if size_of(shortest) > (1 - _LEAST_SAVING) * size_of(longest):
            return []  # It pads all rows to one width.
        [hand] = self.deal(sizes * width_of(longest) / sizes.max(), 1)
        return _collated(collator, rows, [one.tolist() for one in hand])


def _collated(collator: Collator, rows: list[Any], chosen: list[list[int]]) -> Slices:
    """There are none if the function drops a row or draws random numbers."""
    slices = []
    for numbers in chosen if len(chosen) > 1 else ():
        batch, kept, drew = collator.tried([rows[number] for number in numbers])
        if drew or kept < len(numbers):
            return []
        slices.append((batch, numbers))
    return slices
