"""Checksums of a row that hold on another machine, which has other paths and other rounding."""

import math
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpfn.util import tree

#: For each field of a row, a few checksums. Two fields are alike if they share one.
RowSums = dict[str, list[int]]
#: From this many numbers, a field may have come from a decoder or from another model.
_MANY = 16
_MOST_NUMBERS, _DEEPEST = 1 << 20, 6
#: Seven directions that are as good as random, and the same in every release of NumPy.
_AXES = np.cos(np.arange(1, 7 * 1021 + 1) ** 3 % 10007).reshape(7, 1021)


def of_row(row: Any) -> RowSums:
    """A field's name has its dtypes, so that a cast makes it another field and no other row."""
    has_fields = isinstance(row, tuple | Mapping) or (isinstance(row, list) and len(row) < _MANY)
    sums = {}
    for key, field in (has_fields and tree.children(row)) or [(None, row)]:
        parts = list(_parts(field, _DEEPEST))
        arrays = [part for part in parts if isinstance(part, np.ndarray)]
        kinds = sorted({"text" if isinstance(p, str) else p.dtype.str for p in parts})
        exact = [p if isinstance(p, str) else _exact(p) for p in parts]
        rough = [array.ravel() for array in arrays if _may_be_rounded(array)]
        cells = _cells(np.concatenate(rough)) if rough else [()]
        name = " ".join(["row" if key is None else tree.extend("row", key), *kinds])
        sums[name] = [zlib.crc32(ascii((exact, cell)).encode()) for cell in cells]
    return sums


def are_alike(a: list[int], b: list[int]) -> bool:
    return not set(a).isdisjoint(b)


def _parts(value: Any, depth: int, with_text: bool = True) -> Iterator[str | np.ndarray]:
    if isinstance(value, str | os.PathLike):
        text = str(value)
        is_path = os.path.isabs(text) or "://" in text[:12] or os.path.exists(text)
        yield from [os.path.basename(text) if is_path else text] * with_text
    elif isinstance(value, bytes):
        yield str(zlib.crc32(value))
    elif isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested:
            host = value.detach().cpu().clone()  # NumPy would mark the row's own memory as shared.
            yield (host.half() if host.dtype == torch.bfloat16 else host).numpy()
    elif _is_numeric(value):
        yield np.asarray(value)
    elif depth and not callable(value):
        if (pairs := tree.children(value.tolist() if type(value) is np.ndarray else value)) is None:
            # An object's own text and numbers may say where and when it was made.
            pairs, with_text = list(tree.attributes(value).items()), False
        for _, child in pairs:
            if with_text or type(child) not in tree.FIXED:
                yield from _parts(child, depth - 1, with_text)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and set(map(type, value)) <= {int, float}
    is_array = isinstance(value, int | float) or hasattr(value, "__array_interface__")
    return is_array and np.asarray(value).dtype.kind in "biufc"


def _may_be_rounded(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or (array.dtype == np.uint8 and array.size >= _MANY**2)


def _exact(array: np.ndarray) -> Any:
    return array.shape, None if _may_be_rounded(array) else zlib.crc32(array.tobytes())


def _cells(numbers: np.ndarray) -> list[tuple[int, ...]]:
    """The cells that the size and the direction of the numbers fall in, on several shifted grids.

    There is one more grid than there are coordinates. So a small change, which takes a coordinate
    over a line of at most one grid, leaves the cell on some grid as it was.
    """
    taken = numbers[:: len(numbers) // _MOST_NUMBERS + 1].real.astype(np.float64)
    values = np.nan_to_num(taken).clip(-1e30, 1e30)
    tamed, many = np.arcsinh(values), len(values) >= _MANY  # No column may hide the others.
    centred = tamed - tamed.mean() * many
    folded = np.bincount(np.arange(len(values)) % _AXES.shape[1], centred, _AXES.shape[1])
    direction = _AXES @ folded / (np.linalg.norm(centred) + 1e-2 * np.linalg.norm(tamed) + 1e-6)
    size = math.log(np.linalg.norm(values) + 1e-6)
    point = np.append(direction, 3 * size) / (0.3 if many else 0.01)
    grids = len(point) + 1
    return [(n, *map(int, np.floor(point + n / grids))) for n in range(grids)]
