"""Data that shards itself."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence, Sized
from typing import Any, Self

import attrs
from torch.utils.data import DistributedSampler, IterableDataset

from ddpfn.core import context
from ddpfn.core.rows import UnclearRows
from ddpfn.data import recognition, same_indices
from ddpfn.data.bookmarks import Bookmark, at_the_end, is_stateful, marked, must_catch_up
from ddpfn.data.checksums import RowSums
from ddpfn.data.loader import watched
from ddpfn.data.order import MOST_IN_A_TABLE, Computed, shuffled
from ddpfn.data.overlap import Overlap
from ddpfn.data.sharded import borrow_empty
from ddpfn.data.source import OtherData, Reader, Share
from ddpfn.data.supply import DRY, Supply
from ddpfn.util import arguments, captured, rng

_NO_BATCH = object()


@attrs.frozen
class Shard:
    """What `with_batches` tells the function that makes a rank's batches.

    Attributes:
        rank: This rank's place among those that share out the data.
        world_size: How many they are.
        epoch: Counted from 0.
        seed: The one given to `with_batches`.
    """

    rank: int
    world_size: int
    epoch: int
    seed: int = 0
    _always_a_table: bool = attrs.field(default=False, kw_only=True, repr=False, eq=False)

    def sampler(self, dataset: Sized, *, shuffle: bool = False) -> Sequence[int]:
        """This rank's indices into `dataset`. Each index goes to one rank, and none is repeated.

        They are a list, or above 2**24 rows a sequence that works them out as it is read.

        Examples:
            >>> Shard(rank=1, world_size=3, epoch=0).sampler("abcdefgh")
            [1, 4, 7]
        """
        size, mine = len(dataset), slice(self.rank, None, self.world_size)
        if not arguments.flag("Shard.sampler", "shuffle", shuffle):
            return range(size)[mine] if size > MOST_IN_A_TABLE else list(range(size)[mine])
        order = shuffled(size, self.seed, self.epoch, self._always_a_table)
        return order[mine] if isinstance(order, Computed) else order[mine].tolist()


@attrs.frozen(eq=False)
class Batches:
    """The arguments of `with_batches`."""

    make: Callable[[Shard], Iterable[Any]]
    epochs: int | None
    steps: int | None
    seed: int
    replicate: bool = False
    collated: bool = False
    always_a_table: bool = False

    def per_epoch(self) -> None:
        return None

    def identity(self, world_size: int) -> dict[str, Any]:
        return {"source": "with_batches", "data seed": self.seed, "world size": world_size}

    def sample(self, here: context.Context) -> None:
        return None

    def compare(
        self, here: context.Context, sample: Any, at_an_end: bool, finished: bool
    ) -> OtherData | None:
        """By rank 0's first batch. Every rank makes its own, since `make` may be a collective."""
        if not finished or sample["world size"] != here.run.group.size:
            return None
        group = here.run.group

        def load(_: int) -> list[RowSums]:
            if group.rank == 0:
                group.any("reading the first batch again", True)
            with contextlib.closing(self.own_batches(self._shard(here, 0))) as batches:
                return [recognition.sums_of(batch) for batch, _ in itertools.islice(batches, 1)]

        if group.rank:
            while group.any("reading the first batch again", False):
                load(0)
            return None
        other = recognition.other_rows(sample["rows"], load)
        group.any("reading the first batch again", False)
        return other and other._replace(text="its first batch had other rows")

    def few_rows(self, here: context.Context, may_use_up: bool, count: int = 0) -> None:
        return None  # `make` may be a collective.

    def glimpse(self, here: context.Context, epoch: int) -> None:
        return None

    def lasting(self, epochs: int | None, steps: int | None) -> Self:
        return attrs.evolve(self, epochs=epochs, steps=steps)

    def with_a_table(self) -> Self:
        return attrs.evolve(self, always_a_table=True)

    def for_evaluation(self) -> Self:
        return self

    def reader(self, here: context.Context) -> Reader:
        return functools.partial(self._read, here)

    def _shard(self, here: context.Context, epoch: int) -> Shard:
        return Shard(*here.run.group.place(), epoch, self.seed, always_a_table=self.always_a_table)

    def own_batches(
        self,
        shard: Shard,
        skip: int = 0,
        start: Bookmark | None = None,
        marking: bool = False,
        check: Callable[[Any], object] = lambda made: None,
    ) -> Generator[tuple[Any, Bookmark | None], None, None]:
        """One rank's batches, each drawn under a seed of its own, with their bookmarks."""

        def seed(*index: int) -> None:
            rng.reseed("batches", self.seed, shard.epoch, shard.rank, *index)

        def read(first: int) -> Generator[Any, None, None]:
            rng.restore(after_making)
            batches = watched(iter(made))
            for index in itertools.count(first):
                seed(index)
                if (batch := next(batches, _NO_BATCH)) is _NO_BATCH:
                    return
                yield batch

        seed()
        made = self.make(shard)
        if not isinstance(made, Iterable) and not hasattr(made, "__getitem__"):
            raise TypeError(
                f"with_batches: the function must return an iterable of batches, but returned "
                f"{type(made).__name__}. Return [] for a rank that has none."
            )
        _prepare_sampler(made, shard.epoch)
        after_making = rng.save()
        check(made)
        yield from marked(made if marking and is_stateful(made) else None, read, skip, start)

    def _read(
        self, here: context.Context, epoch: int, skip: int, most: int | None, bookmarks: list[Any]
    ) -> Generator[Share, None, Bookmark | None]:
        group, marking = here.run.group, here.settings.checkpoints is not None
        shard = self._shard(here, epoch)
        # Between epochs, the world size may have changed.
        start = bookmarks[group.rank % len(bookmarks)] if bookmarks else None
        lasting = list(captured.held_by([self.make], (IterableDataset,), {})) if marking else []
        for past in range(epoch) if not skip and must_catch_up(lasting, start) else ():
            collections.deque(self.own_batches(attrs.evolve(shard, epoch=past)), maxlen=0)
        check = functools.partial(same_indices.check, here=here) if epoch == 0 else lambda _: None
        batches = self.own_batches(shard, skip, start if skip else None, marking, check)
        live, empty = group.size, ()
        unsampled = marking and epoch == skip == 0
        overlap = Overlap(here, watching=epoch == skip == 0)
        while True:
            batch, bookmark = next(batches, (_NO_BATCH, None))
            rows = _rows(here, batch)
            supply = Supply.of_all(rows, group)
            overlap.add(batch, rows, supply)
            if not supply.live:
                return at_the_end(lasting)
            if supply.live != live:
                live, empty = supply.live, borrow_empty(here, supply.lender, batch, None)
            total = supply.rows
            share = (
                Share(empty, 0, total)
                if batch is _NO_BATCH
                else Share(batch, None, total, bookmark)
            )
            if unsampled:
                first = recognition.stored([recognition.sums_of(share.batch)])
                sample = {"rows": first, "world size": group.size}
                share, unsampled = share._replace(sample=sample), False
            yield share


def _rows(here: context.Context, batch: Any) -> int:
    try:
        return DRY if batch is _NO_BATCH else here.settings.rows.count(batch)
    except UnclearRows:
        return 0  # This count is only for the progress bar.


def _prepare_sampler(made: Any, epoch: int) -> None:
    sampler = getattr(getattr(made, "batch_sampler", None), "sampler", None)
    if sampler is None:
        sampler = getattr(made, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        rows = len(sampler.dataset)  # type: ignore[arg-type]
        if sampler.total_size > rows:
            raise ValueError(
                f"with_batches: the DistributedSampler pads {rows} rows to {sampler.total_size}, "
                "so some would count twice. Use sampler=shard.sampler(dataset) instead."
            )
        if sampler.epoch == 0:
            sampler.set_epoch(epoch)
