"""A dataset cut into global batches that do not depend on the world size."""

import copy
import itertools
import zlib
from collections.abc import Generator, Iterator, Mapping, Sized
from typing import Any, Self

import attrs
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ddpfn.comm.group import Group, name_ranks
from ddpfn.core import context
from ddpfn.core.source import Reader, Share
from ddpfn.data import agreement
from ddpfn.data.fetch import Fetch, Key, collate
from ddpfn.data.loader import loader
from ddpfn.util import rng, tree
from ddpfn.util.cuts import even_parts


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def borrow_empty(here: context.Context, lender: int, batch: Any, loaded: int | None) -> Any:
    """A batch like the lender's, with no rows. A collective."""
    group = here.run.group
    mine = here.settings.rows.empty(batch, loaded) if group.rank == lender else None
    return group.gather_objects("lending an empty batch", mine)[lender]


def permutation(size: int, seed: int, epoch: int) -> Tensor:
    """The order that torch's DistributedSampler uses, so that a ported run sees the same rows."""
    return torch.randperm(size, generator=torch.Generator().manual_seed(seed + epoch))


@attrs.frozen(eq=False, kw_only=True)
class Sharded:
    """The arguments of `with_sharded_sampler`."""

    dataset: Any
    batch_size: int
    epochs: int | None
    steps: int | None
    shuffle: bool
    seed: int
    sampler: Any
    drop_last: bool
    replicate: bool
    options: Mapping[str, Any]

    @property
    def collated(self) -> bool:
        return self.options.get("collate_fn") is not None

    def rows(self) -> int | None:
        order = self.dataset if self.sampler is None else self.sampler
        return len(order) if isinstance(order, Sized) and not is_stream(self.dataset) else None

    def batches_in(self, rows: int) -> int:
        return rows // self.batch_size if self.drop_last else -(-rows // self.batch_size)

    def per_epoch(self) -> int | None:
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

    def reader(self, here: context.Context) -> Reader:
        return (_Stream if is_stream(self.dataset) else _Indexed)(self, here)

    def bounds(self, rows: int, group: Group) -> tuple[int, int]:
        return (0, rows) if self.replicate else even_parts(rows, group.size)[group.rank]

    def share(self, here: context.Context, batch: Any, total: int) -> Share:
        start, stop = self.bounds(total, here.run.group)
        if total < here.run.group.size and not self.replicate:
            empty = borrow_empty(here, 0, batch, stop - start)
            batch = batch if stop > start else empty
        return Share(batch, stop - start, total)


class _Keys:
    """A sampler that can be refilled, since persistent workers need one loader for all epochs."""

    def __init__(self) -> None:
        self.make: Any = None

    def __iter__(self) -> Iterator[Any]:
        return self.make()


class _Indexed:
    def __init__(self, source: Sharded, here: context.Context) -> None:
        self._source, self._here, self._keys = source, here, _Keys()
        self._fetch = Fetch(source.dataset, source.seed, source.options.get("collate_fn"))
        self._loader = None
        # With nothing for it to do, a DataLoader would still cost a small step 3% of its time.
        if source.options.keys() - {"collate_fn"}:
            options = {**source.options, "sampler": self._keys}
            self._loader = loader(self._fetch, source.dataset, options)
        self._sampler: Any = None
        self._drawn = 0
        self._unchecked = here.run.separate and here.run.world.size > 1
        if self._unchecked:
            # Only rank 0's sampler is used, and without shuffling the seed chooses no rows.
            unused = {"sampler size": None, "data seed": source.shuffle and source.seed}
            agreement.check_settings(here.run.world, source.identity(1) | unused)

    def __call__(self, epoch: int, skip: int, most: int | None) -> Generator[Share, None, None]:
        source, size = self._source, self._source.batch_size
        # One batch more than will be used shows that the epoch was cut short.
        order = self._order(epoch, None if most is None else (skip + most + 1) * size)
        firsts = range(skip * size, source.batches_in(len(order)) * size, size)
        used = firsts[:most]

        sample = [agreement.Sample.of(order)] if self._unchecked else []
        self._unchecked = False

        def keys() -> Iterator[Key | agreement.Sample]:
            yield from sample  # A dataset may count on being read only in the loader's workers.
            for first in used:
                start, stop = source.bounds(min(size, len(order) - first), self._here.run.group)
                yield Key(epoch, first + start, order[first + start : first + stop])

        self._keys.make = keys
        batches = map(self._fetch.__getitem__, keys()) if self._loader is None else self._loader()
        if sample:
            agreement.check_rows(self._here.run, next(batches))
        for first, batch in zip(used, batches, strict=True):
            yield source.share(self._here, batch, min(size, len(order) - first))
        if len(used) < len(firsts):
            yield Share((), 0, 0)

    def _order(self, epoch: int, most: int | None) -> Any:
        source, world = self._source, self._here.run.world
        if source.sampler is None:
            size = len(source.dataset)
            # As an array, since a slice of a tensor would take all of it to a worker.
            return permutation(size, source.seed, epoch).numpy() if source.shuffle else range(size)
        # A sampler may take its randomness from anywhere, so only one rank draws.
        drawn = self._draw(epoch, most) if world.rank == 0 else None
        return world.gather_objects("the sampler's draw", drawn)[0]

    def _draw(self, epoch: int, most: int | None) -> list[Any]:
        source = self._source
        if self._sampler is None:
            self._sampler = copy.deepcopy(source.sampler, {id(source.dataset): source.dataset})
        drawn: list[Any] = []
        # After a resume, earlier epochs are drawn again: a sampler may own a generator.
        for past in range(min(self._drawn, epoch), epoch + 1):
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(past)
            rng.reseed("sampler", source.seed, past)
            drawn = list(itertools.islice(self._sampler, most if past == epoch else None))
        self._drawn = epoch + 1
        return [i.item() if isinstance(i, Tensor) and not i.ndim else i for i in drawn]


class _Chunks(IterableDataset[Any]):
    """Reads the whole stream, and collates one rank's share of each batch."""

    def __init__(self, source: Sharded, group: Group, epoch: int, skip: int) -> None:
        self._source, self._group, self._epoch, self._skip = source, group, epoch, skip

    def _rows(self) -> Iterator[Any]:
        source, rows = self._source, None
        for position in itertools.count():
            rng.reseed("row", source.seed, self._epoch, position)
            # A stream that splits itself by ddpfn.rank() must give all of its rows here.
            with context.Context():
                rows = iter(source.dataset) if rows is None else rows
                try:
                    row = next(rows)
                except StopIteration:
                    return
            yield row

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        source, size = self._source, self._source.batch_size
        rows = itertools.islice(self._rows(), self._skip * size, None)
        for first in itertools.count(self._skip * size, size):
            chunk = list(itertools.islice(rows, size))
            if len(chunk) < (size if source.drop_last else 1):
                return
            with tree.explaining_loops(chunk, "rows"):
                sums = [tree.fingerprint(v) for _, v in tree.leaves(chunk) if self._group.size > 1]
            start, stop = source.bounds(len(chunk), self._group)
            fn = source.options.get("collate_fn")
            batch = collate(fn, chunk[start:stop], source.seed, self._epoch, first + start)
            yield batch, len(chunk), zlib.crc32(repr(sums).encode())


class _Stream:
    def __init__(self, source: Sharded, here: context.Context) -> None:
        self._source, self._here = source, here

    def __call__(self, epoch: int, skip: int, most: int | None) -> Generator[Share, None, None]:
        source, group = self._source, self._here.run.group
        if hasattr(source.dataset, "set_epoch"):
            source.dataset.set_epoch(epoch)
        # Several workers would repeat a stream or reorder it, depending on how it is written.
        options = {**source.options, "num_workers": min(1, source.options.get("num_workers", 0))}
        chunks = loader(_Chunks(source, group, epoch, skip), source.dataset, options)
        for batch, rows, checksum in itertools.chain(chunks(), [(None, 0, 0)]):
            seen = group.exchange("reading the stream", b"%d %d" % (rows, checksum))
            if odd := [rank for rank, mark in enumerate(seen) if mark != seen[0]]:
                raise RuntimeError(
                    f"with_sharded_sampler: the iterable gives other rows on {name_ranks(odd)} "
                    "than on rank 0, so sharding it would lose some. If it splits itself by rank, "
                    "use with_batches. If it shuffles, give its generator a fixed seed."
                )
            if rows:
                yield source.share(self._here, batch, rows)
