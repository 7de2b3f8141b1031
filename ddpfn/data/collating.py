"""Make a batch from rows, with a function of the user's that may pad, draw or drop rows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from ddpfn.core.context import Collation, Deal, Tried
from ddpfn.core.rows import Rows, UnclearRows
from ddpfn.core.sizes import size_of
from ddpfn.data import untouched
from ddpfn.data.generators import Generators
from ddpfn.util import memo, rng, schedule, tree

#: The rows of a global batch among which an audit looks for the shortest and the longest.
AUDITED_ROWS = 32
#: The rows whose loss a checkpoint keeps. One would not do for a loss across rows.
FEW_ROWS = 2


class Collated(NamedTuple):
    batch: Any
    #: The rows that went into it, less any that the function has dropped.
    rows: int


class Collator:
    def __init__(self, fn: Any, seed: int, rule: Rows) -> None:
        self._fn, self._seed, self._rule = fn, seed, rule
        self.is_default = fn is None
        self._generators = Generators(fn)
        #: False once it has made a batch whose rows are not those that it was given.
        self._may_drop = True
        self._tries, self._changes_captures = 0, False

    def __call__(
        self, rows: list[Any], epoch: int, position: int, others: Callable[[], list[Any]] = list
    ) -> Collated:
        """`position` is the first row's place in the epoch. `others` loads other ranks' rows."""
        if not rows:
            return Collated(None, 0)
        if self._fn is None:
            with tree.explaining_loops(rows, "rows"):
                return Collated(default_collate(rows), len(rows))
        try:
            batch = self._seeded(rows, epoch, position)
        except Exception:
            if (empty := self._empty_if_all_are_dropped(rows, others)) is None:
                raise
            return empty
        if batch is None and (empty := self._empty_if_all_are_dropped(rows, others)):
            return empty
        return Collated(batch, self._kept(batch, rows))

    def aside(self, rows: list[Any]) -> Collated:
        return Collated(*self.tried(rows)[:2])

    def tried(self, rows: list[Any]) -> Tried:
        """For a check or a slice, which must leave no trace in the rows or in the function."""

        def generators() -> Any:
            return torch.get_rng_state().numpy().tobytes(), rng.others(), self._generators.marks()

        with self._restoring(), untouched.restoring(self._fn), self._generators.preserved():
            rng.reseed("aside")
            self._generators.seed("aside")
            before = generators()
            batch = (self._fn or default_collate)(untouched.copied(rows))
            drew = generators() != before
            return Tried(batch, 0 if batch is None else self._kept(batch, rows), drew)

    @contextlib.contextmanager
    def _restoring(self) -> Iterator[None]:
        """Undo changes to variables that it has captured. Few do, and looking can be slow."""
        self._tries += 1
        if not (self._changes_captures or schedule.is_due(self._tries)):
            yield
            return
        with memo.restored(self._fn) as before:
            yield
            self._changes_captures |= bool(before.changes())

    def collation(self, rows: Callable[[], list[Any]]) -> Collation:
        def by_size() -> list[Any]:
            return sorted((row for row in rows() if row is not None), key=size_of)

        return Collation(by_size, self.tried)

    def _seeded(self, rows: list[Any], epoch: int, position: int) -> Any:
        rng.reseed("collate", self._seed, epoch, position)
        with self._generators.preserved():
            self._generators.seed("collate", self._seed, epoch, position)
            batch = self._fn(rows)
        return self._seeded(rows, epoch, position) if self._generators.has_grown() else batch

    def _kept(self, batch: Any, rows: list[Any]) -> int:
        """Fewer rows are believed only if they add up row by row. The batch may be time-major."""
        if not self._may_drop or not self._seems_short(batch, len(rows)):
            return len(rows)
        with contextlib.suppress(UnclearRows):
            kept = sum(map(self._is_kept, rows))
            if self._rule.count(batch, kept) == kept:
                return kept
        self._may_drop = False
        return len(rows)

    def _seems_short(self, batch: Any, rows: int) -> bool:
        try:
            self._rule.count(batch, rows)
        except UnclearRows:
            return True
        # Two fields of one row each can pass for two rows.
        is_list = type(batch) is list and len(batch) == rows
        return is_list and all(getattr(one, "ndim", 0) and len(one) < rows for one in batch)

    def _is_kept(self, row: Any) -> bool:
        try:
            return (batch := self._fn([row])) is not None and self._rule.count(batch) > 0
        except Exception:
            return False

    def _empty_if_all_are_dropped(
        self, rows: list[Any], others: Callable[[], list[Any]]
    ) -> Collated | None:
        """A function that drops bad rows may fail when none is left, as one process never sees."""
        with contextlib.suppress(Exception):
            if theirs := others():
                without = self._fn(theirs)
                if self._rule.count(self._fn([*rows, *theirs])) == self._rule.count(without):
                    return Collated(self._rule.empty(without, None), 0)
        return None


def audited_places(rows: int, share: Sequence[int], deal: Deal | None) -> list[int]:
    """Some of a global batch's, evenly spaced, with a long and a short row of this rank's deal."""
    count = min(rows, AUDITED_ROWS)
    spaced = {n * (rows - 1) // max(1, count - 1) for n in range(count)}
    ends = (deal.slices[0], deal.slices[-1]) if deal and deal.slices else ()
    return sorted(spaced.union(int(share[numbers[0]]) for _, numbers in ends))
