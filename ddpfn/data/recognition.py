"""Tell whether a resumed run has the data that its checkpoint was trained on, by a few rows.

Random augmentation must not count as a difference. So where rows differ from the saved ones, they
are loaded again, to see whether they differ from themselves too.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from ddpfn.core.source import OtherData
from ddpfn.data import checksums
from ddpfn.data.checksums import RowSums
from ddpfn.data.order import MOST_IN_A_TABLE

#: Of ten folds, two neighbours differ in at least two of so many evenly spaced rows.
ROWS = 20
#: How often and for how many seconds rows that differ are loaded again, or looked for.
_LOADS, _SECONDS = 32, 10.0
#: From a seed, the checksums of the sampled rows.
Load = Callable[[int], list[RowSums]]


def spaced(size: int) -> Sequence[int]:
    count = min(ROWS, size)
    return [(2 * number + 1) * size // (2 * count) for number in range(count)]


def sums_of(key: Any, load: Callable[[Any], Any] = lambda row: row) -> RowSums:
    """Nothing for a row that fails. The step that needs it will say so, and it may be mended."""
    with contextlib.suppress(Exception):
        return checksums.of_row(load(key))
    return {}


def choice_of_rows(dataset: Any, sampler: Any) -> list[int | None]:
    """Checksums of the indices that a `Subset` and a sampler choose, in whatever order."""
    sampler = getattr(sampler, "sampler", sampler)
    chosen = dataset.indices if isinstance(dataset, Subset) else None
    return [_of_indices(chosen), _of_indices(getattr(sampler, "indices", sampler))]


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
    saved: list[RowSums], load: Load, every_row: Callable[[], Iterable[RowSums]] | None
) -> OtherData | None:
    """With `every_row`, the same rows in another order are told from other rows."""
    first = load(0)
    differing = _differing(saved, first)
    for _ in _in_time(range(_LOADS)):
        if not differing:
            return None
        differing = {f: differing[f] for f in differing.keys() - _differing(first, load(0)).keys()}
    # Text that all rows share, such as the name of the machine, says nothing about them.
    differing = {f: n for f, n in differing.items() if not _is_shared_text(f, saved, first)}
    if not differing:
        return None
    # Another release of a library may draw an augmentation in another way from the same seed.
    augmented = _differing(first, load(1)).keys() if max(differing.values()) > 1 else ()
    field = max(sorted(differing), key=lambda name: (name not in augmented, differing[name]))
    text = f"{differing[field]} of {len(saved)} sampled rows had another {field.rpartition(' ')[0]}"
    # A single row may have been mended since it ended the run.
    certain = differing[field] > 1 and field not in augmented
    if certain and every_row is not None and _finds_all(saved, field, every_row()):
        return OtherData("its rows were in another order", certain=False)
    return OtherData(text, certain)


def _differing(a: list[RowSums], b: list[RowSums]) -> dict[str, int]:
    """For each field that differs, in how many rows."""
    counts: dict[str, int] = {}
    for one, other in zip(a, b, strict=False):
        for field in one.keys() & other.keys():
            if not checksums.are_alike(one[field], other[field]):
                counts[field] = counts.get(field, 0) + 1
    return counts


def _is_shared_text(field: str, *samples: list[RowSums]) -> bool:
    shared = all(
        len({tuple(row.get(field, ())) for row in rows}) == 1 < len(rows) for rows in samples
    )
    return shared and field.endswith(" text")


def _finds_all(saved: list[RowSums], field: str, rows: Iterable[RowSums]) -> bool:
    wanted = [row[field] for row in saved if field in row]
    for row in _in_time(rows):
        wanted = [sums for sums in wanted if not checksums.are_alike(sums, row.get(field, []))]
        if not wanted:
            return True
    return False


def _in_time(items: Iterable[Any]) -> Iterator[Any]:
    deadline = time.monotonic() + _SECONDS
    return itertools.takewhile(lambda _: time.monotonic() < deadline, items)
