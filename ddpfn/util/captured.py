"""Find the objects that a user's function has captured."""

import abc
import collections
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ddpfn.util import closures, frames, tree

CODE = (types.FunctionType, types.MethodType, functools.partial)
#: A longer list or dict is taken for a dataset.
_MOST_ITEMS = 1000
#: How deep a search goes. Another library's object counts as three levels, and code as none.
DEPTH = 12


class Stateful(abc.ABC):  # noqa: B024
    """Any object whose class has `state_dict` and `load_state_dict`."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        return all(
            callable(getattr(kind, name, None)) for name in ("state_dict", "load_state_dict")
        )


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that it names, in its lambdas and comprehensions too."""
    inner = (names_in(one) for one in code.co_consts if isinstance(one, types.CodeType))
    return tuple(dict.fromkeys(sum(inner, code.co_names)))


def namespaces(fn: types.FunctionType) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
    """Its globals and the user's modules among them: a prefix, the dict, and the names it uses."""
    names, space = names_in(fn.__code__), fn.__globals__
    yield "", space, [name for name in names if name in space]
    held = [*(space.get(name) for name in names), *closures.contents(fn)]
    for module in (one for one in held if type(one) is types.ModuleType):
        if (file := vars(module).get("__file__")) and not frames.is_installed(file):
            yield f"{module.__name__}.", vars(module), [n for n in names if n in vars(module)]


def cells(fn: types.FunctionType) -> dict[str, types.CellType]:
    pairs = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    return {name: cell for name, cell in pairs if not closures.is_empty(cell)}


def methods(value: Any) -> list[types.FunctionType]:
    """Those of the user's own classes, which may name globals."""
    kinds = filter(frames.is_users, type(value).__mro__)
    return [one for kind in kinds for one in vars(kind).values() if type(one) is types.FunctionType]


def _parts(value: Any, name: str) -> list[tuple[str, Any]]:
    """What `value` refers to, each under the nearest name that a user would know it by."""
    if isinstance(value, types.FunctionType):
        found = [(n, space[n]) for _, space, used in namespaces(value) for n in used]
        found += [(key, cell.cell_contents) for key, cell in cells(value).items()]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return found + [(name, one) for one in defaults]
    if isinstance(value, functools.partial):
        return [(name, value.func), *((name, one) for one in value.args), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [(name, value.__self__), (name, value.__func__)]
    if isinstance(value, list | tuple | dict):
        pairs = tree.children(value) if len(value) < _MOST_ITEMS else None
        return [(key if type(key) is str else name, part) for key, part in pairs or ()]
    own = tree.children(value) or getattr(value, "__dict__", {}).items()
    return [*((str(key), part) for key, part in own), *((name, one) for one in methods(value))]


def named(
    values: Iterable[Any], kinds: tuple[type, ...], seen: dict[int, Any], depth: int = DEPTH
) -> Iterator[tuple[str, Any]]:
    """The objects of these `kinds` among `values` and what they refer to, if not yet `seen`."""
    todo = collections.deque(("", value, depth) for value in values)
    while todo:
        name, value, left = todo.popleft()
        if type(value) in tree.FIXED or id(value) in seen or left <= 0:
            continue
        if issubclass(type(value), type | types.ModuleType | tree.Leaf):
            continue
        seen[id(value)] = value
        if is_wanted := isinstance(value, kinds):
            yield name, value
        is_users = frames.is_users(type(value))
        # A trainer of the user's may have a `state_dict`, and hold more than that has.
        if not is_wanted or (Stateful in kinds and is_users and not isinstance(value, nn.Module)):
            is_plain = is_users or isinstance(value, list | tuple | dict)
            left -= 0 if isinstance(value, CODE) else 1 if is_plain else 3
            todo += ((at, one, left) for at, one in _parts(value, name))


def held_by(
    values: Iterable[Any], kinds: tuple[type, ...], seen: dict[int, Any], depth: int = DEPTH
) -> Iterator[Any]:
    return (value for _, value in named(values, kinds, seen, depth))


def reach(*functions: Any) -> dict[int, Any]:
    """These, and the callables and the objects of the user's classes that they hold, by id."""
    seen: dict[int, Any] = {}
    collections.deque(held_by(functions, (), seen), maxlen=0)
    return {key: one for key, one in seen.items() if callable(one) or frames.is_users(type(one))}
