"""Checksums of a row that hold on another machine, which has other paths and other rounding.

Checkpoints store them, so a change to how one is computed needs a new name for its `View`.
"""

import enum
import inspect
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpfn.util import frames, tree


class View(enum.StrEnum):
    #: Text and integers.
    EXACT = "exact"
    #: A few floats, to within rounding.
    FINE = "fine"
    #: Many floats or pixels, to within what another decoder or another GPU would change.
    COARSE = "coarse"
    #: Many floats, to within rounding. A difference here alone proves nothing.
    DETAIL = "detail"
    #: The last parts of its paths.
    PATH = "path"


class Field(NamedTuple):
    name: str
    view: View
    #: Its dtypes, so that a cast makes another field and no other row. For paths, how many parts.
    form: str


#: For each field of a row, a few checksums. Two fields are alike if they share one.
RowSums = dict[Field, list[int]]
_Part = str | PurePath | np.ndarray
#: A longer list is one field. An image or an embedding has at least `_MANY` numbers.
_MOST_FIELDS, _MANY = 16, 256
_MOST_NUMBERS, _DEEPEST, _MOST_PATH_PARTS = 1 << 20, 6, 4
#: The sides of a cell. A change of a tenth of that is sure to pass.
_FINE, _COARSE = 0.003, 0.3
#: Seven directions that are as good as random, and the same in every release of NumPy.
_AXES = np.cos(np.arange(1, 7 * 1021 + 1) ** 3 % 10007).reshape(7, 1021)


def of_row(row: Any) -> RowSums:
    is_short_list = isinstance(row, list) and len(row) < _MOST_FIELDS
    pairs = tree.children(row) if is_short_list or isinstance(row, tuple | Mapping) else None
    named = [(tree.extend("row", key), field) for key, field in pairs] if pairs else [("row", row)]
    return {key: sums for name, field in named for key, sums in _of_field(name, field)}


def are_alike(a: list[int], b: list[int]) -> bool:
    return not set(a).isdisjoint(b)


def _of_field(name: str, value: Any) -> Iterator[tuple[Field, list[int]]]:
    parts = list(_parts(value, _DEEPEST))
    paths = [part for part in parts if isinstance(part, PurePath)]
    for count in range(1, _MOST_PATH_PARTS + 1) if paths else ():
        yield Field(name, View.PATH, str(count)), [_crc([path.parts[-count:] for path in paths])]
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    rounded = [array.ravel() for array in arrays if _may_be_rounded(array)]
    exact = [part for part in parts if isinstance(part, str)]
    exact += [str((a.shape, _may_be_rounded(a) or zlib.crc32(a.tobytes()))) for a in arrays]
    form = " ".join(sorted({array.dtype.str for array in arrays}))
    if not rounded:
        yield Field(name, View.EXACT, form), [_crc(exact)]
        return
    numbers = np.concatenate(rounded)
    views = {View.FINE: _FINE} if len(numbers) < _MANY else {View.COARSE: _COARSE}
    if View.COARSE in views and numbers.dtype != np.uint8:
        views[View.DETAIL] = _FINE
    point = _coordinates(numbers)
    for view, side in views.items():
        yield Field(name, view, form), [_crc((exact, cell)) for cell in _cells(point / side)]


def _crc(value: Any) -> int:
    return zlib.crc32(ascii(value).encode())


def _parts(value: Any, depth: int) -> Iterator[_Part]:
    if isinstance(value, str | os.PathLike):
        text = str(value)
        is_path = os.path.isabs(text) or "://" in text[:12] or os.path.exists(text)
        yield PurePath(text) if is_path and "\n" not in text else text
    elif isinstance(value, bytes):
        yield str(zlib.crc32(value))
    elif isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_nested:
            host = value.detach().cpu().clone()  # NumPy would mark the row's own memory as shared.
            yield (host.half() if host.dtype == torch.bfloat16 else host).numpy()
    elif (array := _as_numbers(value)) is not None:
        yield array
    elif type(value) is int:  # It is too large for NumPy.
        yield str(value)
    elif depth:
        for child in _inside(value):
            yield from _parts(child, depth - 1)


def _as_numbers(value: Any) -> np.ndarray | None:
    numbers = isinstance(value, list) and set(map(type, value)) in ({int}, {float}, {int, float})
    if numbers or isinstance(value, int | float) or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        return array if array.dtype.kind in "biufc" else None
    return None


def _inside(value: Any) -> list[Any]:
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return []
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if (pairs := tree.children(value)) is not None:
        return [child for _, child in pairs]
    if hasattr(value, "to_dict"):  # As a graph or a pandas row has.
        return [value.to_dict()]
    held = list(tree.attributes(value).values())
    # The text and numbers of a library's object may say where and when it was made.
    return held if frames.is_users(type(value)) else [v for v in held if type(v) not in tree.FIXED]


def _may_be_rounded(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or (array.dtype == np.uint8 and array.size >= _MANY)


def _coordinates(numbers: np.ndarray) -> np.ndarray:
    """Their size, mean and direction. A small relative change to them moves each about as far."""
    taken = numbers[:: len(numbers) // _MOST_NUMBERS + 1].real.astype(np.float64)
    values, tiny = np.nan_to_num(taken).clip(-1e30, 1e30), 1e-6  # Zero may be rounded to 1e-9.
    tamed = np.arcsinh(values)  # No large column may hide the others.
    length, centred = float(np.linalg.norm(tamed)) + tiny, tamed - tamed.mean()
    folded = np.bincount(np.arange(len(values)) % _AXES.shape[1], centred, _AXES.shape[1])
    # Values that are nearly equal have no direction but that of their rounding.
    direction = _AXES @ folded / (np.linalg.norm(centred) + length / 100)
    mean = tamed.mean() * math.sqrt(len(values)) / length
    return np.append(direction, [mean, math.log(np.linalg.norm(values) + tiny)])


def _cells(point: np.ndarray) -> list[tuple[int, ...]]:
    """Its cell on each of several shifted grids, of which there is one more than it has axes.

    A small move takes each axis over a line of at most one grid, so some cell stays as it was.
    """
    grids = len(point) + 1
    return [(n, *map(int, np.floor(point + n / grids))) for n in range(grids)]
