"""Make functions that are pickled by value go on sharing their variables.

cloudpickle gives each one a copy of its closure's variables and of its module's globals, so what
one function assigned, another would never see. These edit the recipe that it has made for one.
"""

import importlib
import sys
import types
from typing import Any

import attrs

Recipe = tuple[Any, ...]
#: By the id of a closure's cell: that cell, which keeps the id in use, and what is sent for it.
Cells = dict[int, tuple[types.CellType, types.CellType]]


def sharing_cells(fn: types.FunctionType, recipe: Recipe, sent: Cells) -> Recipe:
    make, (*arguments, cells), *rest = recipe
    pairs = zip(fn.__closure__ or (), cells or (), strict=True)
    shared = tuple(sent.setdefault(id(pair[0]), pair)[1] for pair in pairs)
    return make, (*arguments, shared or None), *rest


def sharing_globals(fn: types.FunctionType, recipe: Recipe) -> Recipe:
    """It will live in the receiver's own import of its module, as a function with a name does."""
    make, (code, _, *arguments), state, *rest, fill = recipe
    name, used = fn.__globals__["__name__"], state[1]["__globals__"].items()
    # An import runs the module, which is not worth it for a function that only names others.
    needed = any(key[:2] != "__" and not isinstance(value, types.ModuleType) for key, value in used)
    if not needed or vars(sys.modules[name]) is not fn.__globals__:
        return recipe
    return make, (code, _Globals(name), *arguments), (fill, state), *rest, _fill


def is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()


def contents(fn: types.FunctionType) -> list[Any]:
    """The values of its closure's variables."""
    return [cell.cell_contents for cell in fn.__closure__ or () if not is_empty(cell)]


def is_unset(value: Any) -> bool:
    """Whether a global looks as if code has yet to fill it."""
    return value is None or value is False


@attrs.frozen
class _Globals:
    module: str

    def __reduce__(self) -> Any:
        return _globals_of, (self.module,)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _fill(fn: types.FunctionType, given: tuple[Any, Any]) -> None:
    """The module keeps the objects that it has, since other modules may hold them too."""
    fill, (attributes, slots) = given
    lacking = {k: v for k, v in slots["__globals__"].items() if is_unset(fn.__globals__.get(k))}
    fill(fn, (attributes, slots | {"__globals__": lacking}))
