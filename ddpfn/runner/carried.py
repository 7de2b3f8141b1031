"""Give ranks the present values of the globals that the user's imported code reads.

A rank imports the user's modules afresh. Without this it would miss `config.LR = 0.1`, and would
draw its own `WEIGHTS = torch.randn(3)`.
"""

import argparse
import dis
import importlib
import numbers
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ddpfn import serial, tree

_DATA = (
    *(type(None), numbers.Number, str, bytes, set, frozenset, os.PathLike, np.ndarray, np.generic),
    *(torch.Tensor, torch.dtype, torch.device, torch.nn.Module, torch.utils.data.Dataset),
    *(argparse.Namespace, types.SimpleNamespace, types.FunctionType),
)
_STANDARD = sysconfig.get_path("stdlib")


def _is_users(name: Any) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if not isinstance(file, str) or name.partition(".")[0] in ("ddpfn", "torch"):
        return name == "__main__"
    return not file.startswith(_STANDARD) and "-packages/" not in file


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


class Globals:
    """Pickle it last. When it is unpickled, it sets the values in the modules of that process."""

    def __init__(self) -> None:
        #: The functions and classes that the pickler has met.
        self.met: list[Any] = []

    def __reduce__(self) -> Any:
        read: dict[tuple[str, str], Any] = {}
        written: set[tuple[str, str]] = set()
        todo, seen = list(self.met), set()
        while todo:
            obj = todo.pop()
            if id(obj) in seen or not _is_users(getattr(obj, "__module__", None)):
                continue
            seen.add(id(obj))
            if isinstance(obj, type):
                members = (getattr(m, "__func__", m) for m in vars(obj).values())
                todo += [*obj.__bases__, *members]
            elif isinstance(obj, types.FunctionType):
                todo += [*_follow(obj, read, written), vars(obj).get("__wrapped__")]
        # What the step's own code assigns to is a process's own, such as a flag that it has set up.
        values = {at: value for at, value in read.items() if at not in written and _is_data(value)}
        return _install, (values,)


def _follow(
    fn: types.FunctionType, read: dict[tuple[str, str], Any], written: set[tuple[str, str]]
) -> Iterator[Any]:
    codes = list(_codes(fn.__code__))
    names = {name for code in codes for name in code.co_names if not name.startswith("__")}
    steps = (step for code in codes for step in dis.get_instructions(code))
    written |= {(fn.__module__, step.argval) for step in steps if step.opname == "STORE_GLOBAL"}
    spaces = [fn.__globals__]
    for space in spaces:
        for name in names & space.keys():
            value = space[name]
            if not isinstance(value, types.ModuleType):
                if space.get("__name__") != "__main__" and _is_users(space.get("__name__")):
                    read[space["__name__"], name] = value
                yield value
            elif _is_users(value.__name__) and not any(vars(value) is known for known in spaces):
                spaces.append(vars(value))


def _is_data(value: Any) -> bool:
    return all(isinstance(leaf, _DATA) for _, leaf in tree.leaves(value)) and serial.pickles(value)


def _install(values: dict[tuple[str, str], Any]) -> None:
    for (module, name), value in values.items():
        setattr(importlib.import_module(module), name, value)
