"""Read an iterable dataset: every rank reads all of it, and collates its own share."""

import copy
import functools
import itertools
import threading
from collections.abc import Generator, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from ddpfn.comm.group import name_ranks
from ddpfn.comm.threads import RankThread
from ddpfn.core import context
from ddpfn.core.source import Reader, Share
from ddpfn.data.bookmarks import Bookmark, is_stateful, mark, marked
from ddpfn.data.fetch import collate
from ddpfn.data.loader import loader
from ddpfn.data.sharded import Sharded
from ddpfn.util import pickling, rng


class Streamed(Sharded):
    def reader(self, here: context.Context) -> Reader:
        return functools.partial(self._read, here)

    def _read(
        self, here: context.Context, epoch: int, skip: int, most: int | None, bookmarks: list[Any]
    ) -> Generator[Share, None, None]:
        group = here.run.group
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        # Several workers would repeat a stream or reorder it, depending on how it is written.
        options = {**self.options, "num_workers": min(1, self.options.get("num_workers", 0))}
        view = _Chunks(self, here, epoch, skip, bookmarks[0] if bookmarks else None)
        chunks = loader(view, view.dataset, options)
        for batch, rows, checksum, bookmark in itertools.chain(chunks(), [(None, 0, 0, None)]):
            seen = group.exchange("reading the stream", b"%d %d" % (rows, checksum))
            if odd := [rank for rank, one in enumerate(seen) if one != seen[0]]:
                raise RuntimeError(
                    f"with_sharded_sampler: the iterable gives other rows on {name_ranks(odd)} "
                    "than on rank 0, so sharding it would lose some. If it splits itself by rank, "
                    "use with_batches. If it shuffles, give its generator a fixed seed."
                )
            if rows:
                yield self.share(here, batch, rows)._replace(bookmark=bookmark)


class _Chunks(IterableDataset[Any]):
    def __init__(
        self, source: Sharded, here: context.Context, epoch: int, skip: int, start: Bookmark | None
    ) -> None:
        self._source, self._here = source, here
        self._epoch, self._skip, self._start = epoch, skip, start
        self._marking = here.settings.checkpoints is not None and is_stateful(source.dataset)
        # Simulated ranks would share its state, and a loaded state must not outlast its epoch.
        simulated = isinstance(threading.current_thread(), RankThread)
        apart = self._marking and (start or simulated)
        self.dataset = _copy(source.dataset, deep=simulated) if apart else source.dataset

    def _rows(self, first: int) -> Iterator[Any]:
        rows = None
        for position in itertools.count(first):
            rng.reseed("row", self._source.seed, self._epoch, position)
            # A stream that splits itself by ddpfn.rank() must give all of its rows here.
            with context.Context():
                rows = iter(self.dataset) if rows is None else rows
                try:
                    row = next(rows)
                except StopIteration:
                    return
            yield row

    def _chunks(self, number: int) -> Generator[list[Any], None, None]:
        size = self._source.batch_size or 1
        rows, least = self._rows(number * size), size if self._source.drop_last else 1
        while len(chunk := list(itertools.islice(rows, size))) >= least:
            yield chunk

    def __iter__(self) -> Iterator[tuple[Any, int, int, Bookmark | None]]:
        source, fn = self._source, self._source.options.get("collate_fn")
        stream = self.dataset if self._marking else None
        chunks = marked(stream, self._chunks, self._skip, self._start)
        for number, (chunk, bookmark) in enumerate(chunks, self._skip):
            checksum = bookmark[1] if bookmark else self._here.run.group.size > 1 and mark(chunk)
            start, stop = source.loads(len(chunk), self._here)
            first = number * (source.batch_size or 1) + start
            batch = collate(fn, chunk[start:stop], source.seed, self._epoch, first)
            yield batch, len(chunk), checksum, bookmark


def _copy(dataset: Any, deep: bool) -> Any:
    """Attribute by attribute, since a copy of a Hugging Face stream shares the original's."""

    def own(value: Any) -> Any:
        return copy.deepcopy(copy.copy(value)) if deep and pickling.pickles(value) else value

    new = copy.copy(dataset)
    if hasattr(new, "__dict__"):
        new.__dict__ = {name: own(value) for name, value in vars(dataset).items()}
    return new
