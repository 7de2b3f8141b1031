"""Read a map-style dataset: every rank knows each batch's indices, and loads its own."""

import functools
import itertools
import numbers
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ddpfn.core import context
from ddpfn.data import agreement, dealing, recognition
from ddpfn.data.bookmarks import check_next, mark
from ddpfn.data.checksums import RowSums
from ddpfn.data.collating import FEW_ROWS, Collated, audited_places
from ddpfn.data.dealer import Loaded
from ddpfn.data.fetch import Fetch, Key
from ddpfn.data.loader import loader, where_rows_load
from ddpfn.data.order import shuffled
from ddpfn.data.own_sampler import OwnSampler
from ddpfn.data.sharded import Sharded
from ddpfn.data.source import Glimpse, OtherData, Share
from ddpfn.util import rng, tree

_GLIMPSED = 8


class Indexed(Sharded):
    def reader(self, here: context.Context) -> "_Reader":
        return _Reader(self, here)

    def sample(self, here: context.Context) -> Any:
        if here.run.world.rank:
            return None
        rows = where_rows_load(functools.partial(self._sampled, 0), self.dataset, self.options)
        return {
            "rows": recognition.stored(rows),
            "choice": recognition.choice_of_rows(self.dataset, self.sampler),
        }

    def compare(
        self, here: context.Context, sample: Any, at_an_end: bool, finished: bool
    ) -> OtherData | None:
        if here.run.world.rank:
            return None
        choice = recognition.choice_of_rows(self.dataset, self.sampler)
        every_row = (
            functools.partial(self._sums, range(len(self.dataset)), 0) if at_an_end else None
        )
        rows = functools.partial(recognition.other_rows, sample["rows"], self._sampled, every_row)
        other = recognition.other_choice(sample["choice"], choice)
        return other or where_rows_load(rows, self.dataset, self.options)

    def few_rows(self, here: context.Context, may_use_up: bool, count: int = FEW_ROWS) -> Collated:
        return self._batch_of(here, 0, count)

    def glimpse(self, here: context.Context, epoch: int) -> Glimpse:
        rows, draws = tree.mark(self._batch_of(here, epoch, _GLIMPSED).batch), None
        if self.sampler is not None:
            sampler = OwnSampler(self.sampler, self.dataset).up_to_date()
            with rng.seeded("glimpse"):
                draws = tree.mark(list(itertools.islice(sampler, _GLIMPSED**2)))
        return Glimpse(rows, draws, not self.options.get("persistent_workers"))

    def _batch_of(self, here: context.Context, epoch: int, count: int) -> Collated:
        def load() -> Collated:
            size, collator = len(self.dataset), self.collator(here)
            key = Key.of_all(epoch, range(0, size, max(1, size // count))[:count])
            fetch = Fetch(self.dataset, self.seed, collator, self.tells_epoch)
            return collator.aside(fetch.rows_aside(key))

        with rng.preserved():
            return where_rows_load(load, self.dataset, self.options)

    def _sampled(self, seed: int) -> list[RowSums]:
        return list(self._sums(recognition.spaced(len(self.dataset)), seed))

    def _sums(self, indices: Sequence[int], seed: int) -> Iterator[RowSums]:
        for index in indices:
            rng.reseed("sampled row", seed, index)
            yield recognition.sums_of(index, self.dataset.__getitem__)


class _Keys:
    """A sampler that can be refilled, since persistent workers need one loader for all epochs."""

    def __init__(self) -> None:
        self.make: Any = None

    def __iter__(self) -> Iterator[Any]:
        return self.make()


class _Asked(NamedTuple):
    key: Key
    #: As in `Share`.
    longest: float | None = None
    padding: tuple[float, float] | None = None


class _Reader:
    def __init__(self, source: Sharded, here: context.Context) -> None:
        self._source, self._here, self._keys = source, here, _Keys()
        self._collator = source.collator(here)
        self._fetch = Fetch(source.dataset, source.seed, self._collator, source.tells_epoch)
        self._dealer, self._collates_apart = source.dealer(here), source.collates_apart(here)
        self._loader = None
        # With nothing for it to do, a DataLoader would still cost a small step 3% of its time.
        if source.options.keys() - {"collate_fn"}:
            options = {**source.options, "sampler": self._keys}
            self._loader = loader(self._fetch, source.dataset, options)
        self._sampler: OwnSampler | None = None
        self._drawn = 0
        self._unchecked = here.run.separate and here.run.world.size > 1
        if self._unchecked:
            # Only rank 0's sampler is used, and without shuffling the seed chooses no rows.
            unused = {"sampler size": None, "data seed": source.shuffle and source.seed}
            lengths = {"checksum of the lengths": tree.checksum(source.lengths)}
            agreement.check_settings(here.run.world, source.identity(1) | unused | lengths)

    def __call__(
        self, epoch: int, skip: int, most: int | None, bookmarks: list[Any]
    ) -> Generator[Share, None, None]:
        source, world = self._source, self._here.run.world
        first = ({} if world.common is None else world.common).setdefault(Fetch, world.rank)
        self._fetch.set_epoch(epoch, tells=first == world.rank)
        # One batch more than will be used shows that the epoch was cut short.
        order, starts = self._batches(epoch, None if most is None else skip + most + 1)
        used = range(skip, len(starts) - 1)[:most]
        sample = [agreement.Sample.of(order)] if self._unchecked else []
        self._unchecked = False

        def indices(number: int) -> list[Any]:
            return order[starts[number] : starts[number + 1]]

        marking = source.sampler is not None and self._here.settings.checkpoints is not None

        def marked(share: Share, number: int) -> Share:
            return share._replace(bookmark=(None, mark(indices(number)))) if marking else share

        if skip and bookmarks and used:
            check_next(indices(skip), bookmarks[0])

        #: By a batch's number, what was asked of the loader, until that batch arrives.
        asked: dict[int, _Asked] = {}

        def keys(numbers: Sequence[int]) -> Iterator[Key | agreement.Sample]:
            yield from sample[:]  # A dataset may count on being read only in the loader's workers.
            for number in numbers:
                asked[number] = self._asked(epoch, starts[number], indices(number))
                yield asked[number].key

        def begin(numbers: Sequence[int]) -> Iterator[Any]:
            self._keys.make = functools.partial(keys, numbers)
            return self._loader() if self._loader else map(self._fetch.__getitem__, keys(numbers))

        batches = begin(used)

        def share(number: int) -> Share:
            made = marked(self._share(next(batches), asked.pop(number)), number)
            if made.collation is None:
                return made
            return made._replace(in_order=functools.partial(in_order, number))

        def in_order(number: int) -> Share:
            nonlocal batches
            self._source, batches = source.in_order(), iter(())  # The old workers end first.
            self._dealer, self._collates_apart = None, False
            batches = begin(range(number, used.stop))
            return share(number)

        if sample:
            agreement.check_rows(self._here.run, next(batches))
            sample.clear()
        for number in used:
            yield share(number)
        if skip + len(used) < len(starts) - 1:
            yield marked(Share((), 0, 0), skip + len(used))

    def _asked(self, epoch: int, first: int, indices: Any) -> _Asked:
        source, group, dealer = self._source, self._here.run.group, self._dealer
        key = Key(epoch, first, indices, source.loads(len(indices), self._here), dealer)
        if source.lengths is None:
            return _Asked(key)
        lengths = _lengths_of(indices, source.lengths)
        if dealer is None:
            padding = dealing.padding(lengths, [np.arange(len(lengths))])
            return _Asked(key, lengths.max(), (padding, padding))
        hands = dealer.deal(lengths, group.size)
        shares = [np.sort(np.concatenate(hand or [np.arange(0)])) for hand in hands]
        mine, slices = shares[group.rank], list(itertools.chain(*hands))
        chosen = [mine.searchsorted(one).tolist() for one in hands[group.rank]]
        return _Asked(
            key._replace(places=mine.tolist(), chosen=chosen),
            lengths[mine].max(initial=0),
            (dealing.padding(lengths, slices), dealing.padding(lengths, list(filter(len, shares)))),
        )

    def _share(self, loaded: Loaded, asked: _Asked) -> Share:
        key, dealer = asked.key, self._dealer
        made = self._source.share(self._here, loaded.whole, len(key.batch))
        if asked.padding:
            made = made._replace(longest=asked.longest, padding=asked.padding)
        if not self._collates_apart:
            return made
        is_scattered = key.chosen is not None and self._here.run.group.size > 1
        places = list(key.places) if is_scattered else None
        deal = context.Deal(dealer.slicing, loaded.slices, places) if dealer else None
        rows = functools.partial(self._rows_for_an_audit, key, deal)
        return made._replace(
            collation=self._collator.collation(rows), deal=deal, decline=self._decline
        )

    def _decline(self) -> None:
        self._dealer = None

    def _rows_for_an_audit(self, key: Key, deal: context.Deal | None) -> list[Any]:
        places = audited_places(len(key.batch), key.places, deal)
        if self._source.lengths is not None:  # The rows may be padded to one size already.
            places.sort(key=_lengths_of(key.batch, self._source.lengths).__getitem__)
        load = functools.partial(self._fetch.rows_aside, key._replace(places=places))
        return where_rows_load(load, self._source.dataset, self._source.options)

    def _batches(self, epoch: int, most: int | None) -> tuple[Any, Sequence[int]]:
        """An epoch's indices in order, and where each batch starts and the last one ends."""
        source, size = self._source, self._source.batch_size
        if size is None:
            batches = self._drawn_once(epoch, most)
            return list(itertools.chain(*batches)), [0, *itertools.accumulate(map(len, batches))]
        order: Any = range(len(source.dataset))
        if source.sampler is not None:
            order = self._drawn_once(epoch, most and most * size)
        elif source.shuffle:
            order = shuffled(len(order), source.seed, epoch, source.always_a_table)
        return order, range(0, source.batches_in(len(order)) * size + 1, size)

    def _drawn_once(self, epoch: int, most: int | None) -> list[Any]:
        """A sampler may take its randomness from anywhere, so only one rank draws."""
        world = self._here.run.world
        drawn = self._draw(epoch, most) if world.rank == 0 else None
        return world.gather_objects("the sampler's draw", drawn)[0]

    def _draw(self, epoch: int, most: int | None) -> list[Any]:
        source = self._source
        self._sampler = self._sampler or OwnSampler(source.sampler, source.dataset)
        batched, sampler = source.batch_size is None, self._sampler.up_to_date()
        inner = getattr(sampler, "sampler", None) if batched else None
        drawn: list[Any] = []
        # After a resume, earlier epochs are drawn again: a sampler may own a generator.
        for past in range(min(self._drawn, epoch), epoch + 1):
            if told := getattr(sampler, "set_epoch", None) or getattr(inner, "set_epoch", None):
                told(past)
            rng.reseed("sampler", source.seed, past)
            items = filter(None, map(_indices, sampler)) if batched else map(_index, sampler)
            drawn = list(itertools.islice(items, most if past == epoch else None))
        self._drawn = epoch + 1
        return drawn


def _lengths_of(indices: Any, lengths: np.ndarray) -> np.ndarray:
    found = np.array(indices if isinstance(indices, np.ndarray) else list(indices), dtype=object)
    if not all(isinstance(index, numbers.Integral) for index in found):
        raise TypeError(
            f"with_sharded_sampler: lengths needs a sampler of row numbers, but this one gave "
            f"{found[0]!r}. Leave out lengths."
        )
    return lengths[found.astype(np.int64)]


def _index(index: Any) -> Any:
    return index.item() if isinstance(index, Tensor) and not index.ndim else index


def _indices(batch: Any) -> list[Any]:
    if isinstance(batch := _index(batch), numbers.Number):
        raise TypeError(
            f"with_sharded_sampler: a batch_sampler gives lists of indices, but this one gave "
            f"{batch!r}. Pass it as sampler=, with a batch_size."
        )
    return batch.tolist() if hasattr(batch, "tolist") else list(map(_index, batch))
