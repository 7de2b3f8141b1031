"""A dataset cut into global batches that do not depend on the world size."""

from collections.abc import Mapping, Sized
from typing import Any, Self

import attrs
import numpy as np
from torch.utils.data import IterableDataset

from ddpfn.core import context
from ddpfn.core.rows import UnclearRows
from ddpfn.data.collating import Collated, Collator
from ddpfn.data.dealer import Dealer
from ddpfn.data.source import Share
from ddpfn.util.cuts import even_parts


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def borrow_empty(here: context.Context, lender: int, batch: Any, loaded: int | None) -> Any:
    """A batch like the lender's, with no rows. A collective."""
    group = here.run.group
    mine = here.settings.rows.empty(batch, loaded) if group.rank == lender else None
    return group.gather_objects("lending an empty batch", mine)[lender]


@attrs.frozen(eq=False, kw_only=True)
class Sharded:
    """The arguments of `with_sharded_sampler`. A subclass for each kind of dataset reads them."""

    dataset: Any
    #: None if the sampler gives whole batches.
    batch_size: int | None
    epochs: int | None
    steps: int | None
    shuffle: bool
    seed: int
    sampler: Any
    drop_last: bool
    replicate: bool
    collate_first: bool
    options: Mapping[str, Any]
    lengths: np.ndarray | None = None
    always_a_table: bool = False
    #: Call `set_epoch` on a map-style dataset.
    tells_epoch: bool = True

    @property
    def collated(self) -> bool:
        return self.options.get("collate_fn") is not None

    def rows(self) -> int | None:
        order = self.dataset if self.sampler is None else self.sampler
        known = self.batch_size and isinstance(order, Sized) and not is_stream(self.dataset)
        return len(order) if known else None

    def batches_in(self, rows: int) -> int:
        assert self.batch_size is not None
        return rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)

    def per_epoch(self) -> int | None:
        # Another batch sampler may have to draw an epoch to count it, and get another number.
        if self.batch_size is None and type(self.sampler) in (list, tuple):
            return len(self.sampler)
        rows = self.rows()
        return None if rows is None else self.batches_in(rows)

    def identity(self, world_size: int) -> dict[str, Any]:
        sized = isinstance(self.dataset, Sized) and not is_stream(self.dataset)
        return {
            "source": "with_sharded_sampler",
            "dataset size": len(self.dataset) if sized else None,
            "sampler size": None if self.sampler is None else self.rows(),
            "sampler": None if self.sampler is None else type(self.sampler).__name__,
            "batch size": self.batch_size,
            "data seed": self.seed,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
        }

    def lasting(self, epochs: int | None, steps: int | None) -> Self:
        return attrs.evolve(self, epochs=epochs, steps=steps)

    def with_a_table(self) -> Self:
        return attrs.evolve(self, always_a_table=True)

    def for_evaluation(self) -> Self:
        return attrs.evolve(self, tells_epoch=False)

    def collator(self, here: context.Context) -> Collator:
        return Collator(self.options.get("collate_fn"), self.seed, here.settings.rows)

    def dealer(self, here: context.Context) -> Dealer | None:
        """Without `lengths`, nobody has asked for a deal, so an audit must vouch for it."""
        settings, slicing = here.settings, here.settings.slicing_in_force
        if self.lengths is None:
            is_checked = settings.audit and not settings.local_statistics
            wanted = slicing.cuts and self.collated and is_checked
        else:
            wanted = slicing.cuts or here.run.group.size > 1
        if not wanted or self.replicate or self.collate_first:
            return None
        return Dealer(slicing, even=settings.compile is not None)

    def collates_apart(self, here: context.Context) -> bool:
        """Whether rows are dealt, or a function of the user's sees only this rank's rows."""
        is_whole = self.replicate or self.collate_first or here.run.group.size == 1
        return (self.collated and not is_whole) or self.dealer(here) is not None

    def in_order(self) -> Self:
        return attrs.evolve(self, collate_first=True)

    def loads(self, rows: int, here: context.Context) -> range:
        """Which of a global batch's rows this rank loads and collates, unless `lengths` decide."""
        group, whole = here.run.group, self.replicate or self.collate_first
        return range(rows) if whole else range(*even_parts(rows, group.size)[group.rank])

    def share(self, here: context.Context, loaded: Collated, total: int) -> Share:
        """From what this rank has loaded of a global batch of `total` rows."""
        (batch, rows), group = loaded, here.run.group
        if self.collate_first and not self.replicate:
            return _cut(here, batch, rows)
        if total < group.size and not self.replicate:
            empty = borrow_empty(here, 0, batch, rows)
            batch = batch if rows else empty
        return Share(batch, rows, total)


def _cut(here: context.Context, batch: Any, loaded: int) -> Share:
    rule, group = here.settings.rows, here.run.group
    try:
        total = rule.count(batch, loaded)
    except UnclearRows:  # The collate_fn has packed rows together, or made several from each.
        total = rule.count(batch)
    start, stop = even_parts(total, group.size)[group.rank]
    if group.size > 1:
        mine = stop > start
        batch = rule.cut(batch, total, start, stop, True) if mine else rule.empty(batch, total)
    return Share(batch, stop - start, total, collated_whole=True)
