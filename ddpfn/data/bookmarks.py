"""Resume a stream from its own `state_dict`, rather than by reading the epoch again."""

import contextlib
import copy
import itertools
import warnings
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from ddpfn.core import context
from ddpfn.util import pickling, rng, tree

T = TypeVar("T")
#: A stream's state before a batch, if it has one, and that batch's `mark`. Between epochs it is
#: what `at_the_end` gives.
Bookmark = tuple[Any, int | None]
_COMPARED = 32


def is_stateful(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def mark(batch: Any) -> int:
    with tree.explaining_loops(batch, "rows"):
        return zlib.crc32(repr([tree.fingerprint(leaf) for _, leaf in tree.leaves(batch)]).encode())


def check_next(batch: Any, start: Bookmark | None) -> None:
    """`batch` is the first after a resume inside an epoch."""
    if start and mark(batch) != start[1]:
        warnings.warn(
            "with_checkpoints: the data does not go on with the batch that came next when it was "
            "saved, so in this epoch some rows will be lost or repeated. Give the sampler or the "
            "stream a fixed seed, and keep it the same in each run.",
            stacklevel=1,
        )


def marked(
    stream: Any, read: Callable[[int], Generator[T, None, None]], skip: int, start: Bookmark | None
) -> Iterator[tuple[T, Bookmark | None]]:
    """The batches after the first `skip`, each with its bookmark.

    Args:
        stream: What to take states from, or None for no bookmarks.
        read: From the number of the batch at which the stream stands, its remaining batches.
    """
    batches = None
    if stream is not None and start is not None and start[0] is not None:
        batches = _resumed(stream, read, skip, start)
    state, unchecked = None, None if batches else start
    for batch in batches or itertools.islice(read(0), skip, None):
        check_next(batch, unchecked)
        unchecked = None
        bookmark = None if state is None else (state, mark(batch))
        state = None if stream is None else copy.deepcopy(stream.state_dict())
        yield batch, bookmark


def _resumed(
    stream: Any, read: Callable[[int], Generator[T, None, None]], skip: int, start: Bookmark
) -> Iterator[T] | None:
    """None if the state does not lead to the batch that came next, as with a shuffle buffer."""
    fresh = copy.deepcopy(stream.state_dict())
    with contextlib.suppress(Exception):  # Reading again will meet any fault of the stream itself.
        stream.load_state_dict(start[0])
        batches = read(skip)
        if mark(first := next(batches)) == start[1]:
            return itertools.chain([first], batches)
        batches.close()
    stream.load_state_dict(fresh)
    warnings.warn(
        "with_checkpoints: the stream's load_state_dict() does not lead to the batch that came "
        "next, so the epoch is read again from its start. That is right, but slower.",
        stacklevel=1,
    )
    return None


def at_the_end(streams: list[Any]) -> Bookmark | None:
    """The states of those streams that are not told their epoch, and so may count it themselves."""
    states = [copy.deepcopy(stream.state_dict()) for stream in filter(may_count, streams)]
    return (states, None) if states else None


def must_catch_up(streams: list[Any], end: Bookmark | None) -> bool:
    """Whether a new stream would begin the next epoch with other rows than one that has run.

    Its loaded state only shows that it may: the state could also be one that a real next epoch
    would have reset. So the earlier epochs must be read again.
    """
    pairs = zip(filter(may_count, streams), end[0] if end else (), strict=False)
    if behind := any(itertools.starmap(_leads_elsewhere, pairs)):
        warnings.warn(
            "with_checkpoints: the stream's rows depend on its earlier epochs, so those are read "
            "again. That is right, but slower. To spare it, give the stream a set_epoch(epoch).",
            stacklevel=1,
        )
    return behind


def _leads_elsewhere(stream: Any, state: Any) -> bool:
    with contextlib.suppress(Exception):  # Reading will meet any fault of the stream itself.
        (loaded := own_copy(stream, deep=True)).load_state_dict(state)
        return _first_rows(loaded) not in ([], _first_rows(own_copy(stream, deep=True)))
    return False


def may_count(stream: Any) -> bool:
    return is_stateful(stream) and not hasattr(stream, "set_epoch")


def _first_rows(stream: Any) -> list[int]:
    with rng.seeded("first rows"), context.Context():
        return list(map(mark, itertools.islice(stream, _COMPARED)))


def own_copy(dataset: Any, deep: bool) -> Any:
    """Attribute by attribute, since a copy of a Hugging Face stream shares the original's."""

    def own(value: Any) -> Any:
        return copy.deepcopy(copy.copy(value)) if deep and pickling.pickles(value) else value

    new = copy.copy(dataset)
    if hasattr(new, "__dict__"):
        new.__dict__ = {name: own(value) for name, value in vars(dataset).items()}
    return new
