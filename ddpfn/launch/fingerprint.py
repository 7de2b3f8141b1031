"""Short texts by which two processes can compare values without sending them."""

import contextlib
import enum
import os
import types
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ddpfn.launch import reach
from ddpfn.launch.reach import Place
from ddpfn.util import closures, frames, pickling, tree

_SIZES: dict[type, Callable[[Any], int]] = {
    torch.Tensor: torch.numel,
    torch.nn.Parameter: torch.numel,
    np.ndarray: np.size,
    np.memmap: np.size,
    str: len,
}
_DEEPEST = 6


def of(place: Place, value: Any) -> str:
    """A fingerprint that is the same in every process that holds an equal value."""
    if reach.is_opened(value, place):
        return _describe(type(value), False, 0)
    text = _describe(value, reach.is_users(place[0]), _DEEPEST)
    if not text.startswith("function"):
        return f"{zlib.crc32(text.encode(errors='replace')):x}"
    foreign = reach.package(reach.home(as_written(value))) != reach.package(place[0])
    return text + " patch" * foreign


def glance(value: Any) -> str:
    """A fingerprint of a number, a function, or a short string or array. Otherwise its type."""
    large = type(value) in _SIZES and _SIZES[type(value)](value) >= pickling.LARGE
    return type(value).__name__ if large else _describe(value, False, 0)


def as_written(value: Any) -> Any:
    """A function without the wrappers that a class or torch puts round it."""
    if isinstance(value, classmethod | staticmethod):
        value = value.__func__
    if isinstance(value, types.FunctionType):
        # torch wraps the methods of optimizers and modules when they are first used.
        while reach.package(reach.home(value)) == "torch" and reach.home(_wrapped(value)):
            value = _wrapped(value)
    return value


def _describe(value: Any, users: bool, depth: int) -> str:
    if isinstance(value := as_written(value), types.FunctionType):
        code, text = value.__code__, ""
        # The user's lambdas and closures share names, so their line and contents tell them apart.
        library = code.co_filename.startswith("<") or frames.is_installed(code.co_filename)
        if depth and "<" in value.__qualname__ and not library:
            held = [_describe(part, False, depth - 1) for part in closures.arguments(value)]
            text = f" {code.co_firstlineno} {zlib.crc32(ascii(held).encode()):x}"
        return f"function {reach.home(value)}.{code.co_qualname}{text}"
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if issubclass(type(value), types.ModuleType):
        return value.__name__
    if isinstance(value, enum.Enum | torch.dtype | torch.device | os.PathLike | complex):
        return str(value)
    if isinstance(value, str | int | float | None):
        return repr(value)
    with contextlib.suppress(Exception):
        if (known := tree.checksum(value)) is not None:
            return str(known)
        if depth and (parts := reach.items(value)) is not None:
            texts = [_describe(part, users, depth - 1) for part in parts]
            return repr(sorted(texts) if isinstance(value, dict | set | frozenset) else texts)
        if users:
            return str(zlib.crc32(pickling.dumps(value)))
    return type(value).__name__


def _wrapped(fn: types.FunctionType) -> Any:
    return vars(fn).get("__wrapped__")
