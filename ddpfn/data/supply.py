"""How many rows the ranks have for a step, where the data shards itself."""

from typing import NamedTuple

from ddpfn.comm.group import Group, merging

#: In place of the rows of a rank that has no more batches.
DRY = -1


class Supply(NamedTuple):
    """Of one rank or of many. Its size does not grow with their number."""

    rows: int
    #: The fewest and the most rows of a rank, either of which may be `DRY`.
    fewest: int
    most: int
    #: How many ranks still have a batch, and the first of those.
    live: int
    lender: int

    @classmethod
    def of_all(cls, rows: int, group: Group) -> "Supply":
        """From this rank's `rows`. A collective."""
        is_live = rows != DRY
        mine = max(rows, 0), rows, rows, int(is_live), group.rank if is_live else group.size
        parts = group.gather_objects("the next batch", mine, shorten=merging(_as_one))
        return cls(*_as_one(parts)[0])


def _as_one(parts: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    rows, fewest, most, live, lender = zip(*parts, strict=True)
    return [(sum(rows), min(fewest), max(most), sum(live), min(lender))]
