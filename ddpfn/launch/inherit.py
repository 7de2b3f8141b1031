"""Give a rank what constructors and set-up code have left in the caller's modules.

A rank imports modules afresh. It would miss `config.LR = 0.1`, a patched method, and the registry
that a Hugging Face model fills when it is built. The user's own data always travels with the step.
For every other place that the step's code can read, a fingerprint travels, and the rank asks for
the values that differ from its own.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import gc
import importlib
import numbers
import os
import pickle
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import torch

from ddpfn.launch import fingerprint, reach
from ddpfn.launch.reach import MISSING, Place
from ddpfn.util import pickling, tree

_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_DATA = (
    *(type(None), numbers.Number, str, bytes, set, frozenset, os.PathLike, np.ndarray, np.generic),
    *(torch.Tensor, torch.dtype, torch.device, torch.nn.Module, torch.utils.data.Dataset),
    *(*_NAMESPACES, types.FunctionType),
)


class Survey:
    """The caller's side. It is pickled after the step, and arrives as an `Inheritance`."""

    def __init__(self) -> None:
        #: By id, what the pickler has met.
        self.met: dict[int, Any] = {}
        #: What the step's code can read.
        self.values: dict[Place, Any] = {}

    def code(self) -> list[Any]:
        """The functions, classes and modules that the pickler has met."""
        return [value for value in self.met.values() if _module_of(value)]

    def __reduce__(self) -> Any:
        found = reach.Reach(self.code())
        self.values = found.values
        data = {
            place: value
            for place, value in found.values.items()
            if len(place) == 2 and reach.is_users(place[0]) and _is_data(value)
        }
        marks = {p: fingerprint.of(p, v) for p, v in found.values.items() if p[:2] not in data}
        # A function goes by name, so only its fingerprint shows whether the right one arrived.
        functions = {p: v for p, v in data.items() if isinstance(v, types.FunctionType)}
        marks |= {p: fingerprint.of(p, v) for p, v in functions.items()}
        # A script's functions share its globals only within one pickle, so they cannot go later.
        code = {p: v for p in marks if _has_script(v := found.values[p]) and pickling.pickles(v)}
        return Inheritance, (data, marks, code, found.assigned)

    def modules(self) -> set[str]:
        """Those that a rank will import: for the step, and at the top of the user's modules."""
        found = {*map(_module_of, self.code()), *(place[0] for place in self.values)}
        unread = found - {"__main__"}  # A script is sent by value, and is not run again.
        while unread:
            if reach.is_users(name := unread.pop()):
                new = set(map(_module_of, list(vars(sys.modules[name]).values()))) - found
                found |= new
                unread |= new - {"__main__"}
        return found

    def pickles(self, places: dict[Place, bool]) -> dict[Place, bytes]:
        """The values that a rank has asked for. Those that cannot be sent are left out.

        With each place, the rank says whether it has a dict there, which needs only the entries.
        """
        found = {}
        for place, has_dict in places.items():
            value = self.values[place]
            if has_dict and isinstance(value, dict):
                all_or_none = reach.is_users(place[0])
                value = {
                    k: v for k, v in dict.items(value) if all_or_none or pickling.pickles((k, v))
                }
            with contextlib.suppress(Exception):
                found[place] = pickling.dumps(value)
        return found


@attrs.frozen
class Inheritance:
    """The rank's side."""

    _data: dict[Place, Any]
    _marks: dict[Place, str]
    #: The values at some of the marked places, which need not be asked for.
    _code: dict[Place, Any]
    _assigned: set[Place]

    def install(self, ask: Callable[[dict[Place, bool]], dict[Place, bytes]]) -> list[Place]:
        """Set the caller's values, and return the places that matter and still differ."""
        for module in {place[0] for place in (*self._data, *self._marks)}:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        replaced = {}
        for place, value in self._data.items():
            if not self._is_ours(place):
                if _fill(imported := reach.find(place), value) and imported is not value:
                    replaced[id(imported)] = imported, value
                _set(place, value)  # The step may hold this very object.
        _repoint(replaced)
        stale: list[Place] = []
        for place in self._marks:
            inside = any(place[: len(outer)] == outer for outer in stale)
            if not inside and not self._is_ours(place) and not self._agrees(place):
                stale.append(place)
        wanted = {p: isinstance(reach.find(p), dict) for p in stale if p not in self._code}
        sent = ask(wanted) if wanted else {}
        missed = []
        for place in stale:
            try:
                value = self._code[place] if place in self._code else pickle.loads(sent[place])
                if not _fill(reach.find(place), value):
                    _set(place, value)
                arrived = self._agrees(place) or not self._marks[place].startswith("function")
            except Exception:
                arrived = False
            # What a library cannot pickle is its own handle, unless the user's code is in it.
            if not arrived and (reach.is_users(place[0]) or self._marks[place].endswith("patch")):
                missed.append(place)
        return missed

    def _agrees(self, place: Place) -> bool:
        return fingerprint.of(place, reach.find(place)) == self._marks[place]

    def _is_ours(self, place: Place) -> bool:
        """Whether the step's code fills this global on first use, in each process for itself."""
        fresh = reach.find(place[:2])
        return place[:2] in self._assigned and (fresh is None or fresh is False or fresh is MISSING)


def warn(missed: list[Place]) -> None:
    if missed:
        names = ", ".join(".".join(place) for place in missed[:5]) + ", ..." * (len(missed) > 5)
        warnings.warn(
            f"{names} was changed in this process, and the change cannot be sent "
            "to the ranks, which import that module afresh. Make the change inside a function "
            "that builds the state, with_state(function), which runs on every rank.",
            stacklevel=1,
        )


def _module_of(value: Any) -> str:
    # Not isinstance, which would wake a lazy object by asking for its class.
    if issubclass(type(value), types.ModuleType):
        return value.__name__
    return str(reach.home(value)) if issubclass(type(value), type | types.FunctionType) else ""


def _is_data(value: Any) -> bool:
    return all(isinstance(leaf, _DATA) for _, leaf in tree.leaves(value)) and pickling.pickles(
        value
    )


def _has_script(value: Any, depth: int = 3) -> bool:
    """Whether it is or holds a function of the script's."""
    if isinstance(value := fingerprint.as_written(value), types.FunctionType):
        return reach.home(value) == "__main__"
    plain = type(value) in (list, tuple, dict, collections.OrderedDict)
    parts = (plain and reach.items(value)) or reach.called_by(value)
    return depth > 0 and any(_has_script(part, depth - 1) for part in parts)


def _fill(present: Any, value: Any) -> bool:
    """Change a container in place, since another module or a default argument may hold it too."""
    record = isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(type(value))
    if present is value:
        return True
    if isinstance(present, dict) and isinstance(value, dict):
        # Through the base class, since a registry's own methods may take other keys than it stores.
        base = collections.OrderedDict if isinstance(present, collections.OrderedDict) else dict
        base.clear(present)
        for key, item in dict.items(value):
            base.__setitem__(present, key, item)
    elif type(present) is type(value) is list:
        present[:] = value
    elif type(present) is type(value) is set:
        present.clear()
        present.update(value)
    elif type(present) is type(value) and record and not isinstance(value, enum.Enum):
        for name, item in tree.attributes(value).items():
            object.__setattr__(present, name, item)
    else:
        return False
    return True


def _repoint(replaced: dict[int, tuple[Any, Any]]) -> None:
    """Where an import has kept a global elsewhere too, as in a default, put its replacement."""

    def new(value: Any) -> Any:
        return replaced[id(value)][1] if id(value) in replaced else value

    holders = gc.get_referrers(*(old for old, _ in replaced.values())) if replaced else []
    tuples = [holder for holder in holders if type(holder) is tuple]
    for holder in (*holders, *(gc.get_referrers(*tuples) if tuples else ())):
        if type(holder) is types.CellType:
            holder.cell_contents = new(holder.cell_contents)
        elif type(holder) is types.FunctionType and holder.__defaults__:
            holder.__defaults__ = tuple(map(new, holder.__defaults__))
        elif type(table := holder if type(holder) is dict else _own_table(holder)) is dict:
            table.update({key: new(item) for key, item in table.items() if id(item) in replaced})


def _own_table(holder: Any) -> Any:
    return getattr(holder, "__dict__", None) if reach.is_users(type(holder).__module__) else None


def _set(place: Place, value: Any) -> None:
    owner = reach.find(place[:-1])
    (type if isinstance(owner, type) else object).__setattr__(owner, place[-1], value)
