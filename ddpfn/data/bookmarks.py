"""Resume a stream from its own `state_dict`, rather than by reading the epoch again."""

import contextlib
import copy
import itertools
import warnings
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from ddpfn.util import tree

T = TypeVar("T")
#: A stream's state before a batch, and that batch's `mark`.
Bookmark = tuple[Any, int]


def is_stateful(stream: Any) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def mark(batch: Any) -> int:
    with tree.explaining_loops(batch, "rows"):
        return zlib.crc32(repr([tree.fingerprint(leaf) for _, leaf in tree.leaves(batch)]).encode())


def marked(
    stream: Any, read: Callable[[int], Generator[T, None, None]], skip: int, start: Bookmark | None
) -> Iterator[tuple[T, Bookmark | None]]:
    """The batches after the first `skip`, each with its bookmark.

    Args:
        stream: What to take states from, or None for no bookmarks.
        read: From the number of the batch at which the stream stands, its remaining batches.
    """
    batches = _resumed(stream, read, skip, start) if stream is not None and start else None
    state = None
    for batch in batches or itertools.islice(read(0), skip, None):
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
