"""Read an iterable dataset: every rank reads all of it, and collates its own share."""

import collections
import contextlib
import copy
import functools
import itertools
import operator
import pickle
import threading
from collections.abc import Generator, Iterator
from typing import Any

import attrs
from torch.utils.data import IterableDataset, get_worker_info

from ddpfn.comm.group import name_ranks
from ddpfn.comm.threads import RankThread
from ddpfn.core import context
from ddpfn.data import recognition
from ddpfn.data.bookmarks import (
    Bookmark,
    at_the_end,
    is_stateful,
    mark,
    marked,
    may_count,
    must_catch_up,
    own_copy,
)
from ddpfn.data.checksums import RowSums
from ddpfn.data.collating import FEW_ROWS, Collated, audited_places
from ddpfn.data.dealer import Loaded
from ddpfn.data.loader import loader, where_rows_load
from ddpfn.data.sharded import Sharded
from ddpfn.data.source import OtherData, Reader, Share
from ddpfn.util import pickling, rng, tree
from ddpfn.util.exceptions import SplitError

_MOST_SENT = 16 << 20
_END: Any = None, 0, None, None, None


class Streamed(Sharded):
    def reader(self, here: context.Context) -> Reader:
        return _Reader(self, here)

    def sample(self, here: context.Context) -> None:
        return None

    def compare(
        self, here: context.Context, sample: Any, at_an_end: bool, finished: bool
    ) -> OtherData | None:
        # Inside an epoch, a stream with a state is not read again. Its next batch is checked.
        if here.run.world.rank or (is_stateful(self.dataset) and not at_an_end):
            return None
        job = functools.partial(self._other_rows, sample["rows"])
        return where_rows_load(job, self.dataset, self.options)

    def few_rows(
        self, here: context.Context, may_use_up: bool, count: int = FEW_ROWS
    ) -> Collated | None:
        def load() -> Collated:
            stream = own_copy(self.dataset, deep=may_count(self.dataset))
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(0)
            rows = list(itertools.islice(_rows(stream, self.seed, 0, 0), count))
            return self.collator(here).aside(rows)

        return where_rows_load(load, self.dataset, self.options) if may_use_up else None

    def glimpse(self, here: context.Context, epoch: int) -> None:
        return None

    def _other_rows(self, saved: recognition.Stored) -> OtherData | None:
        was_read_whole = False

        def sums(seed: int = 0) -> Iterator[RowSums]:
            nonlocal was_read_whole
            was_read_whole, stream = False, own_copy(self.dataset, deep=may_count(self.dataset))
            if hasattr(stream, "set_epoch"):
                stream.set_epoch(0)
            with contextlib.suppress(Exception):  # The run will meet any fault of the stream.
                yield from map(recognition.sums_of, _rows(stream, self.seed + seed, 0, 0))
                was_read_whole = True

        other = recognition.other_rows(
            saved, lambda seed: list(itertools.islice(sums(seed), len(saved))), sums
        )
        # The saved rows may come later in a long stream that is shuffled without a seed.
        return other and other._replace(certain=other.certain and was_read_whole)


class _Reader:
    def __init__(self, source: Sharded, here: context.Context) -> None:
        self._source, self._here, self._stream = source, here, source.dataset
        self._marking = here.settings.checkpoints is not None and is_stateful(source.dataset)
        if self._marking and isinstance(threading.current_thread(), RankThread):
            self._stream = own_copy(source.dataset, deep=True)  # Simulated ranks would share it.
        self._collator, self._in_order = source.collator(here), False
        #: How the epoch ended that a resume began in, which a copy of the stream has read.
        self._end: Bookmark | None = None

    def __call__(
        self, epoch: int, skip: int, most: int | None, bookmarks: list[Any]
    ) -> Generator[Share, None, Bookmark | None]:
        source = self._source = self._source.in_order() if self._in_order else self._source
        here, stream = self._here, self._stream
        group, start = here.run.group, bookmarks[0] if bookmarks else self._end
        if not skip:
            for past in range(epoch) if must_catch_up([stream], start) else ():
                collections.deque(_Chunks(source, here, stream, past, 0, None).rows(0), maxlen=0)
            start = None
        elif self._marking:  # A loaded state must not outlast its epoch.
            stream = own_copy(stream, deep=may_count(stream))
        if hasattr(stream, "set_epoch"):
            stream.set_epoch(epoch)
        # Several workers would repeat a stream or reorder it, depending on how it is written.
        options = {**source.options, "num_workers": min(1, source.options.get("num_workers", 0))}
        chunks = loader(_Chunks(source, here, stream, epoch, skip, start), stream, options)
        for loaded, rows, bookmark, sample, raw in itertools.chain(chunks(), [_END]):
            checksum = bookmark[1] if bookmark else 0
            if not group.agree("reading the stream", (rows, checksum)):
                seen = group.gather_objects("comparing the streams", (rows, checksum))
                odd = [rank for rank, one in enumerate(seen) if one != seen[0]]
                raise RuntimeError(
                    f"with_sharded_sampler: the iterable gives other rows on {name_ranks(odd)} "
                    "than on rank 0, so sharding it would lose some. If it splits itself by rank, "
                    "use with_batches. If it shuffles, give its generator a fixed seed."
                )
            if rows:
                yield self._share(loaded, rows, raw)._replace(bookmark=bookmark, sample=sample)
        end = at_the_end([stream]) if self._marking else None
        self._end = end if skip else None
        return end

    def _share(self, loaded: Loaded, rows: int, raw: "_Raw | None") -> Share:
        """A stream cannot be read again, so a batch comes with its rows, to be collated whole."""
        source, here = self._source, self._here
        if raw is None:
            return source.share(here, loaded.whole, rows)

        def in_order() -> Share:
            self._in_order = True
            whole = self._collator(raw.rows(), raw.epoch, raw.position)
            return source.in_order().share(here, whole, rows)

        if self._in_order:
            return in_order()
        dealer = source.dealer(here)
        deal = context.Deal(dealer.slicing, loaded.slices) if dealer else None

        def audited() -> list[Any]:
            found = raw.rows()
            return [found[n] for n in audited_places(rows, source.loads(rows, here), deal)]

        made = source.share(here, loaded.whole, rows)
        return made._replace(
            collation=self._collator.collation(audited), deal=deal, in_order=in_order
        )


@attrs.frozen
class _Raw(tree.Leaf):
    """A global batch's rows. From a worker they come pickled, and are seldom needed."""

    epoch: int
    position: int
    _rows: list[Any] | bytes | None

    def rows(self) -> list[Any]:
        if self._rows is None:
            raise SplitError(
                "with_sharded_sampler: to be exact, the global batch must be collated whole, but "
                "its rows are too large for a loader worker to send, or cannot be pickled. Pass "
                "collate_first=True."
            )
        return pickle.loads(self._rows) if isinstance(self._rows, bytes) else self._rows


def _rows(stream: Any, seed: int, epoch: int, first: int) -> Iterator[Any]:
    rows = None
    for position in itertools.count(first):
        rng.reseed("row", seed, epoch, position)
        # A stream that splits itself by ddpfn.rank() must give all of its rows here.
        with context.Context():
            rows = iter(stream) if rows is None else rows
            try:
                row = next(rows)
            except StopIteration:
                return
        yield row


class _Chunks(IterableDataset[Any]):
    def __init__(
        self,
        source: Sharded,
        here: context.Context,
        stream: Any,
        epoch: int,
        skip: int,
        start: Bookmark | None,
    ) -> None:
        self._source, self._here, self._stream = source, here, stream
        self._epoch, self._skip, self._start = epoch, skip, start
        self._sends_rows = True

    def rows(self, first: int) -> Iterator[Any]:
        return _rows(self._stream, self._source.seed, self._epoch, first)

    def _chunks(self, number: int) -> Generator[list[Any], None, None]:
        size = self._source.batch_size or 1
        rows, least = self.rows(number * size), size if self._source.drop_last else 1
        while len(chunk := list(itertools.islice(rows, size))) >= least:
            yield chunk

    def __iter__(self) -> Iterator[tuple[Loaded, int, Bookmark | None, Any, _Raw | None]]:
        source, collator = self._source, self._source.collator(self._here)
        saving, dealer = self._here.settings.checkpoints is not None, source.dealer(self._here)
        stream = self._stream if saving and is_stateful(self._stream) else None
        chunks = marked(stream, self._chunks, self._skip, self._start)
        for number, (chunk, bookmark) in enumerate(chunks, self._skip):
            if bookmark is None and (saving or self._here.run.group.size > 1):
                bookmark = None, mark(chunk)
            sample = None
            if saving and number == self._epoch == 0:
                sample = {
                    "rows": recognition.stored(
                        list(map(recognition.sums_of, chunk[: recognition.ROWS]))
                    )
                }
            mine = source.loads(len(chunk), self._here)
            start, stop = mine.start, mine.stop
            first, raw = number * (source.batch_size or 1), None
            if source.collates_apart(self._here):
                raw = _Raw(self._epoch, first, self._kept(chunk, number - self._skip + 1))
            others = functools.partial(operator.add, chunk[:start], chunk[stop:])
            slices = dealer.slices(collator, chunk[start:stop], None) if dealer else []
            whole = collator(chunk[start:stop], self._epoch, first + start, others)
            yield Loaded.of(whole, slices), len(chunk), bookmark, sample, raw

    def _kept(self, chunk: list[Any], count: int) -> list[Any] | bytes | None:
        """The rows as they are now, since a `collate_fn` may pop from them."""
        if get_worker_info() is None:
            return [copy.copy(row) if type(row) in (dict, list) else row for row in chunk]
        # The first batches are audited. Sending large rows at every step would slow the others.
        if self._sends_rows or count <= 2:
            with contextlib.suppress(Exception):
                self._sends_rows = False
                data = pickling.dumps(chunk)
                self._sends_rows = len(data) < _MOST_SENT
                return data
        return None
