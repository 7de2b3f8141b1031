"""The variables of a closure."""

import dis
import types
from typing import Any

Recipe = tuple[Any, ...]
#: By the id of a closure's cell: that cell, which keeps the id in use, and what is sent for it.
Cells = dict[int, tuple[types.CellType, types.CellType]]


def sharing_cells(fn: types.FunctionType, recipe: Recipe, sent: Cells) -> Recipe:
    """Edit cloudpickle's recipe for `fn`, so that it still sees what another closure assigns."""
    make, (*arguments, cells), *rest = recipe
    pairs = zip(fn.__closure__ or (), cells or (), strict=True)
    shared = tuple(sent.setdefault(id(pair[0]), pair)[1] for pair in pairs)
    return make, (*arguments, shared or None), *rest


def is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()


def contents(fn: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in fn.__closure__ or () if not is_empty(cell)]


def arguments(fn: types.FunctionType) -> list[Any]:
    """The contents that tell two closures of one factory apart, in any process.

    A wrapper is known by what it wraps, since it may also hold a clock or a lock. Containers and
    the variables of a closure that assigns any are left out, since calls may change them.
    """
    wrapped = [value for value in contents(fn) if isinstance(value, types.FunctionType)]
    if wrapped or dis.opmap["STORE_DEREF"] in fn.__code__.co_code[::2]:
        return wrapped
    return [value for value in contents(fn) if not isinstance(value, dict | list | set)]
