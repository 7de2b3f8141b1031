"""Cut a rank's share into the slices that a pass runs."""

import sys
from typing import Any, NamedTuple

from ddpfn.core.context import Context
from ddpfn.core.rows import UnclearRows, to_device
from ddpfn.core.sizes import size_of, width_of

#: As `Cut.most`, where the size of the slices decides their number.
UNLIMITED = sys.maxsize
Slices = list[tuple[Any, int]]


class Cut(NamedTuple):
    """A rank's share as slices, each with its rows."""

    slices: Slices
    rows: int
    #: The most slices that any rank may have.
    most: int
    #: Why the rows could not be counted. That matters only if a plain scalar needs a weight.
    unclear: UnclearRows | None = None
    #: If the slices are those of a deal: the numbers in the share of all their rows, in turn.
    order: list[int] | None = None

    @property
    def largest(self) -> int:
        """How many of its widest rows take as much room as its largest slice."""
        if self.order is None:
            return max((rows for _, rows in self.slices), default=0)
        sizes = [(size_of(batch), rows) for batch, rows in self.slices]
        return round(max(sizes)[0] / (max(size / rows for size, rows in sizes) or 1)) or 1


def bulk(batch: Any, rows: int) -> int:
    """The measure of a slice that a limit bounds. `size_of` cannot open every kind of batch."""
    return max(size_of(batch), rows)


def cut_of(
    share: Any, here: Context, train: bool, deals: bool, limit: int | None, group_size: int
) -> Cut:
    """With `deals`, the slices may be the sampler's. `limit` is the most `bulk` of a slice."""
    slicing, deal, rule = here.settings.slicing_in_force, here.call.deal, here.settings.rows
    most = slicing.count if slicing.max_tokens is None and limit is None else UNLIMITED
    try:
        rows = here.count(share)
    except UnclearRows as error:
        if slicing.cuts and train:
            raise
        return Cut([(share, 1)], 1, most, error)
    if most == 1 and rows:
        return Cut([(share, rows)], rows, 1)
    order, max_tokens, longest = None, slicing.max_tokens, here.call.longest
    if deals and deal and deal.slices and deal.slicing == slicing and here.is_as_loaded(share):
        slices = [(to_device(batch, here.run.device), len(found)) for batch, found in deal.slices]
        order = [number for _, found in deal.slices for number in found]
        max_tokens = None if longest else max_tokens  # By the lengths, they are within it already.
    else:
        slices = rule.slices(share, rows, slicing.count, here.collated)

    def within_bounds(batch: Any, count: int) -> Slices:
        fitting = count if limit is None else count * limit // bulk(batch, count)
        if max_tokens is not None:
            fitting = min(fitting, int(max_tokens // (longest or width_of(batch))))
        parts = -(-count // max(group_size, fitting - fitting % group_size))
        if len(found := rule.slices(batch, count, parts, here.collated, group_size)) < 2:
            return found
        # The rows of a list may differ in size.
        return [part for one in found for part in within_bounds(*one)]

    if most == UNLIMITED:
        slices = [part for batch, count in slices for part in within_bounds(batch, count)]
    return Cut(slices, rows, most, order=order)
