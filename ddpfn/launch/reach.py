"""Find the globals and class attributes that a step's code can read."""

import collections
import dis
import enum
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ddpfn.util import closures, frames, torch_private, tree

#: A module's name, and the attributes that lead from the module to a value.
Place = tuple[str, ...]
MISSING = object()
# ddpfn copies the settings of these by name, and their other globals are a process's own.
_NOT_FOLLOWED = ("ddpfn", "torch", "numpy", "cloudpickle", *sys.stdlib_module_names)
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__init_subclass__")
_DEEPEST_ATTRIBUTE = 5
_WHOLE = (type, types.ModuleType, enum.Enum, torch.nn.Module)


def package(module: Any) -> str:
    return str(module).partition(".")[0]


def is_users(module: Any) -> bool:
    """Whether the module of this name is the user's own, rather than an installed one."""
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    if not isinstance(file, str) or package(module) in ("ddpfn", "torch"):
        return module == "__main__"
    return not frames.is_installed(file)


def home(value: Any) -> Any:
    """The name of the module that a function or class was written in."""
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__")  # functools.wraps overwrites `__module__`.
    return value.__module__ if isinstance(value, type) else None


def find(place: Place) -> Any:
    """The value at `place` in this process, or `MISSING`. It runs no property."""
    value: Any = sys.modules.get(place[0], MISSING)
    for name in place[1:]:
        held = vars(value) if isinstance(value, type | types.ModuleType) else tree.attributes(value)
        value = held.get(name, MISSING)
    return value


def items(value: Any) -> list[Any] | None:
    """What a container holds. A subclass's own methods are avoided, since some import modules."""
    if isinstance(value, dict):
        return list(dict.items(value))
    plain = isinstance(value, list | tuple | set | frozenset | collections.deque)
    return list(value) if plain else None


def called_by(value: Any) -> list[Any]:
    """The functions inside a method, a property or a partial function."""
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, classmethod | staticmethod | types.MethodType):
        return [value.__func__]
    return [value.func] if isinstance(value, functools.partial | functools.cached_property) else []


def is_opened(value: Any, place: Place) -> bool:
    """Whether each attribute of this object is a place of its own, so that it stays one object."""
    kind = type(value)
    if isinstance(value, _WHOLE) or items(value) is not None:
        return False
    ours = is_users(kind.__module__) or package(kind.__module__) == package(place[0])
    return ours and len(place) < _DEEPEST_ATTRIBUTE


class _Names(NamedTuple):
    used: frozenset[str]
    assigned: frozenset[str]


@functools.lru_cache(maxsize=1 << 14)
def _names(code: types.CodeType) -> _Names:
    inner = [_names(c) for c in code.co_consts if isinstance(c, types.CodeType)]
    used = {name for name in code.co_names if not name.startswith("__")}
    assigned = set()
    if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:  # Disassembling is slow.
        assigned = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL"}
    return _Names(
        frozenset(used.union(*(one.used for one in inner))),
        frozenset(assigned.union(*(one.assigned for one in inner))),
    )


class Reach:
    """Follows the code of the functions, classes and modules in `roots`.

    It goes through the user's own modules, and through the installed packages that the roots or
    the user's code name.
    """

    def __init__(self, roots: list[Any]) -> None:
        self.values: dict[Place, Any] = {}
        #: The globals that the code assigns to while it runs, constructors apart.
        self.assigned: set[Place] = set()
        self._modules = [root for root in roots if isinstance(root, types.ModuleType)]
        self._packages: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._todo = collections.deque(roots)
        self._constructors: list[Any] = []
        self._constructing = False
        self._admit(roots)
        self._follow()
        self._constructing = True
        self._todo.extend(self._constructors)
        self._follow()
        self._add_torch()

    def functions(self) -> list[types.FunctionType]:
        return [fn for fn in self._seen.values() if type(fn) is types.FunctionType]

    def _admit(self, values: Iterable[Any]) -> None:
        for value in values:
            module = value.__name__ if isinstance(value, types.ModuleType) else home(value)
            if package(module := module or type(value).__module__) not in _NOT_FOLLOWED:
                self._packages.add(package(module))

    def _follows(self, module: Any) -> bool:
        return is_users(module) or package(module) in self._packages

    def _follow(self) -> None:
        while self._todo:
            value = self._todo.popleft()
            if isinstance(value, str | int | float | None) or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if isinstance(value, type):
                self._follow_class(value)
            elif isinstance(value, types.FunctionType):
                self._follow_function(value)
            elif inner := called_by(value):
                self._todo += inner
            elif not isinstance(value, types.ModuleType):
                self._todo += [type(value), *(items(value) or [_cached_function(value)])]

    def _follow_class(self, kind: type) -> None:
        if is_users(kind.__module__):
            self._admit(kind.__bases__)
        self._todo += kind.__bases__
        place = (kind.__module__, *kind.__qualname__.split("."))
        imported = place[0] != "__main__" and find(place) is kind
        followed = self._follows(place[0]) and not issubclass(kind, enum.Enum)
        for name, member in list(vars(kind).items()):
            if followed and (callable(member) or not name.startswith(("__", "_abc_"))):
                later = name in _CONSTRUCTORS and not self._constructing
                (self._constructors if later else self._todo).append(member)
                if imported:
                    self._add((*place, name), member)
            elif imported and package(place[0]) == "torch" and self._is_patch(member):
                self._add((*place, name), member)
                self._todo.append(member)

    def _follow_function(self, fn: types.FunctionType) -> None:
        self._todo += filter(callable, closures.contents(fn))
        if not self._follows(module := home(fn)):
            return
        names, users = _names(fn.__code__), is_users(module)
        if not self._constructing:
            self.assigned |= {(module, name) for name in names.assigned}
        for place, value in self._reads(fn, names.used, users):
            if users:
                self._admit([value])
            self._todo.append(value)
            patch = package(place[0]) == "torch" and self._is_patch(value)
            if place[0] != "__main__" and (self._follows(place[0]) or patch):
                self._add(place, value)

    def _reads(
        self, fn: types.FunctionType, names: frozenset[str], users: bool
    ) -> Iterator[tuple[Place, Any]]:
        spaces = [fn.__globals__]
        if users:  # It may also import a module itself, or reach one through an object.
            imported = [sys.modules[name] for name in names if is_users(name)]
            spaces += map(vars, self._modules + imported)
        for space in spaces:
            for name in names & space.keys():
                value, owner = space[name], space.get("__name__", "")
                module = isinstance(value, types.ModuleType)
                # The user's set-up code may have put one module in another's place.
                if sys.modules.get(owner) and (not module or is_users(owner)):
                    yield (owner, name), value
                if module and not any(vars(value) is known for known in spaces):
                    self._admit([value] if users else [])
                    if users or self._follows(value.__name__):
                        spaces.append(vars(value))

    def _add(self, place: Place, value: Any) -> None:
        if place not in self.values:
            self.values[place] = value
            for name, part in tree.attributes(value).items() if is_opened(value, place) else ():
                self._todo.append(part)
                self._add((*place, name), part)

    def _is_patch(self, value: Any) -> bool:
        """Whether a member of one of torch's modules or classes is a function of this step's."""
        return isinstance(value, types.FunctionType) and self._follows(home(value))

    def _add_torch(self) -> None:
        for name, value in vars(torch.nn.functional).items():
            if self._is_patch(value):
                self._add(("torch.nn.functional", name), value)
        for place in torch_private.global_hook_places():
            if find(place):
                self._add(place, find(place))


def _cached_function(value: Any) -> Any:
    return value.__wrapped__ if type(value) is type(_names) else None
