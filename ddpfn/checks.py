"""Argument checks that several public functions share."""

import numbers
from typing import Any


def whole(where: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{where}: {name} must be an integer, got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{where}: {name} must be at least {least}, got {value}.")
    return int(value)


def period(where: str, every: Any) -> int | str:
    if isinstance(every, str):
        if every != "epoch":
            raise ValueError(f'{where}: every must be a number of steps or "epoch", got {every!r}.')
        return every
    return whole(where, "every", every)


def function(where: str, name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{where}: {name} must be callable, got {type(value).__name__}.")


def one_of(where: str, name: str, value: Any, *choices: Any) -> None:
    if value not in choices:
        listed = " or ".join(map(repr, choices))
        raise ValueError(f"{where}: {name} must be {listed}, got {value!r}.")
