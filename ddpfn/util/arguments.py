"""Argument checks that several public functions share."""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any


def whole(where: str, name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{where}: {name} must be an integer, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{where}: {name} must be at least {least}, got {value}.")
    if int(value) > most:
        raise ValueError(f"{where}: {name} must be at most {most}, got {value}.")
    return int(value)


def finite(where: str, name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"{where}: {name} must be a finite number, got {value!r}.")
    return float(value)


def flag(where: str, name: str, value: Any) -> bool:
    """Text is refused, because `"false"` from a command line or a config file would be true."""
    if isinstance(value, str | bytes):
        raise TypeError(f"{where}: {name} must be True or False, got {value!r}.")
    return bool(value)


def path(where: str, value: str | os.PathLike[str]) -> Path:
    """An absolute path. A URL would become a local folder with a name such as `s3:`."""
    if re.match(r"[A-Za-z][\w+.-]+:/", os.fspath(value)):
        raise ValueError(
            f"{where}: {os.fspath(value)!r} is a URL, and only files can be used. Give a local "
            "path, such as that of a mounted bucket, and copy from there."
        )
    return Path(value).expanduser().absolute()


def period(where: str, every: Any) -> int | str:
    if isinstance(every, str):
        if every != "epoch":
            raise ValueError(f'{where}: every must be a number of steps or "epoch", got {every!r}.')
        return every
    return whole(where, "every", every)


def function(where: str, name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{where}: {name} must be callable, got {type(value).__name__}.")


def wrapped(where: str, wraps: Iterable[Callable[[Any], Any]], fn: Any) -> Any:
    """`fn` inside each of `wraps` in turn."""
    for wrap in wraps:
        if not callable(fn := wrap(fn)):
            name = getattr(wrap, "__name__", type(wrap).__name__)
            raise TypeError(f"{where}: {name} must return a function, got {type(fn).__name__}.")
    return fn


def one_of(where: str, name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        listed = " or ".join(map(repr, choices))
        raise ValueError(f"{where}: {name} must be {listed}, got {value!r}.")
