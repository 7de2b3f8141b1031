"""Notice ranks that read the same rows, where the data should shard itself."""

import collections
import contextlib
import itertools
from typing import Any

from ddpfn.comm.group import Group
from ddpfn.core import context
from ddpfn.data.same_indices import REMEDY
from ddpfn.data.supply import Supply
from ddpfn.util import tree

_MOST_ROWS = 2048
#: How unlikely it must be that the data's own duplicates fell as they did.
_CHANCE = 0.01


def _mark(batch: Any) -> int | None:
    """None if some part of the batch cannot be compared."""
    sums = [tree.fingerprint(leaf) for _, leaf in tree.leaves(batch)]
    return None if None in sums else hash(tuple(sums))


def is_the_same_on_all(batch: Any, group: Group) -> bool:
    """A collective."""
    marks = group.gather_objects("the first batch", _mark(batch))
    return group.size > 1 and len(set(marks)) == 1 and None not in marks


class Overlap:
    """It looks at the first rows of a run.

    Data that has duplicates, or is drawn with replacement, also repeats rows within a rank. Where
    many rows repeat, and only ever on another rank, the ranks' shares overlap.
    """

    def __init__(self, here: context.Context, watching: bool) -> None:
        self._here, self._watching = here, watching and here.run.group.size > 1
        self._marks: list[int | None] = []
        self._batches = self._rows = 0

    def add(self, batch: Any, rows: int, supply: Supply) -> None:
        """`rows` is negative once this rank has run dry. A collective."""
        if not self._watching:
            return
        run, rule = self._here.run, self._here.settings.rows
        if self._batches == 0 and supply.fewest > 0 and is_the_same_on_all(batch, run.group):
            self._warn("every rank has the same first batch, and each copy counts")
            return
        with contextlib.suppress(Exception):  # Not every batch can be cut into rows.
            for row in range(min(rows, _MOST_ROWS)):
                self._marks.append(_mark(rule.cut(batch, rows, row, row + 1)))
        self._batches, self._rows = self._batches + 1, self._rows + max(1, supply.most)
        self._watching = supply.live > 0 and self._rows < _MOST_ROWS
        if not self._watching or self._batches.bit_count() == 1:
            self._compare()

    def _compare(self) -> None:
        group = self._here.run.group
        ranks = group.gather_objects("the first rows", [m for m in self._marks if m is not None])
        if all(len(set(marks)) == len(marks) for marks in ranks):
            times = collections.Counter(itertools.chain(*ranks))
            if (1 - 1 / group.size) ** (repeats := times.total() - len(times)) < _CHANCE:
                self._warn(
                    f"{repeats} of the first {times.total()} rows were read by another rank too, "
                    "so others may be lost. Ranks have different seeds, and so shuffle differently"
                )

    def _warn(self, finding: str) -> None:
        self._watching = False
        self._here.run.warn_once(f"with_batches: {finding}. {REMEDY}")
