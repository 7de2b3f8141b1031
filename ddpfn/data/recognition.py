"""Tell whether a resumed run has the data that its checkpoint was trained on, by a few rows.

Random augmentation must not count as a difference. So where rows differ from the saved ones, they
are loaded again, to see whether they differ from themselves too.
"""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, Subset, SubsetRandomSampler

from ddpfn.data import checksums, untouched
from ddpfn.data.checksums import Field, RowSums, View
from ddpfn.data.order import MOST_IN_A_TABLE
from ddpfn.data.source import OtherData

#: Of ten folds, two neighbours differ in at least two of so many evenly spaced rows.
ROWS = 20
#: How often and for how many seconds rows that differ are loaded again, or looked for.
_LOADS, _SECONDS = 32, 10.0
#: From a seed, the checksums of the sampled rows.
Load = Callable[[int], list[RowSums]]
Stored = list[list[list[Any]]]


def spaced(size: int) -> Sequence[int]:
    count = min(ROWS, size)
    return [(2 * number + 1) * size // (2 * count) for number in range(count)]


def sums_of(key: Any, load: Callable[[Any], Any] = lambda row: row) -> RowSums:
    """Nothing for a row that fails. The step that needs it will say so, and it may be mended."""
    with contextlib.suppress(Exception), untouched.undoing_writes():
        return checksums.of_row(load(key))
    return {}


def stored(rows: list[RowSums]) -> Stored:
    """As plain data. Of a path it keeps only as many of the last parts as tell the rows apart."""
    paths = sorted({field for row in rows for field in row if field.view is View.PATH})
    telling = {field.name: field for field in reversed(paths) if not _is_shared(field, rows)}
    dropped = set(paths) - set(telling.values())
    return [[[*map(str, f), sums] for f, sums in row.items() if f not in dropped] for row in rows]


def choice_of_rows(dataset: Any, sampler: Any) -> list[int | None]:
    """Checksums of the indices that a `Subset` and a sampler choose, in whatever order."""
    sampler = sampler.sampler if isinstance(sampler, BatchSampler) else sampler
    # Another sampler's `indices` may be those of one epoch.
    drawn_from = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
    chosen = dataset.indices if isinstance(dataset, Subset) else None
    return [_of_indices(chosen), _of_indices(drawn_from)]


def _of_indices(indices: Any) -> int | None:
    listed = isinstance(indices, list | tuple | range | np.ndarray | Tensor)
    with contextlib.suppress(TypeError, ValueError):  # They may be keys, or ragged batches.
        if listed and len(indices) <= MOST_IN_A_TABLE:
            mixed = (np.asarray(indices).astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
            return int(((mixed ^ mixed >> np.uint64(29)) * mixed).sum())
    return None


def other_choice(saved: list[int | None], now: list[int | None]) -> OtherData | None:
    for what, old, new in zip(("Subset", "sampler"), saved, now, strict=True):
        if None not in (old, new) and old != new:
            return OtherData(f"its {what} chose other rows", certain=True)
    return None


def other_rows(
    sample: Stored, load: Load, every_row: Callable[[], Iterable[RowSums]] | None = None
) -> OtherData | None:
    """With `every_row`, the same rows in another order are told from other rows."""
    saved = [{Field(n, View(view), form): sums for n, view, form, sums in row} for row in sample]
    now = load(0)
    differing = _differing(saved, now)
    # What all rows share, such as the name of the machine, says nothing about them.
    for field in [field for field in differing if field.view is View.EXACT]:
        if _is_shared(field, saved) and _is_shared(field, now):
            del differing[field]
    for _ in _in_time(range(_LOADS)):
        if differing:
            differing = _without(_differing(now, load(0)), differing)
    if not differing:
        return None
    # Another release of a library may draw an augmentation in another way from the same seed.
    steady = _without(_differing(now, load(1)), differing)
    # A single row may have been mended since it ended the run.
    proofs = {f: count for f, count in steady.items() if count > 1 and f.view is not View.DETAIL}
    field, count = max(sorted((proofs or differing).items()), key=lambda pair: pair[1])
    if proofs and every_row is not None and _finds_all(saved, field.name, every_row()):
        return OtherData("its rows were in another order", certain=False)
    return OtherData(f"{count} of {len(saved)} sampled rows had another {field.name}", bool(proofs))


def _differing(a: list[RowSums], b: list[RowSums]) -> dict[Field, int]:
    """For each field that differs, in how many rows."""
    return collections.Counter(
        field
        for one, other in zip(a, b, strict=False)
        for field in one.keys() & other.keys()
        if not checksums.are_alike(one[field], other[field])
    )


def _without(varying: Iterable[Field], counts: dict[Field, int]) -> dict[Field, int]:
    names = {field.name for field in varying}
    return {field: count for field, count in counts.items() if field.name not in names}


def _is_shared(field: Field, rows: list[RowSums]) -> bool:
    found = [tuple(row[field]) for row in rows if field in row]
    return len(set(found)) == 1 < len(found)


def _finds_all(saved: list[RowSums], name: str, rows: Iterable[RowSums]) -> bool:
    wanted = [{field: sums for field, sums in row.items() if field.name == name} for row in saved]
    for row in _in_time(rows):
        wanted = [one for one in wanted if one.keys() - row.keys() or _differing([one], [row])]
        if not wanted:
            return True
    return False


def _in_time(items: Iterable[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + _SECONDS
    return itertools.takewhile(lambda _: time.monotonic() < deadline, items)
