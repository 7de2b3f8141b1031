"""Say once what a sink cannot hold."""

import warnings
from typing import Any


class LeftOut:
    def __init__(self) -> None:
        self._told: set[str] = set()

    def note(self, sink: str, name: str, value: Any, holds: str) -> None:
        if name not in self._told:
            self._told.add(name)
            warnings.warn(
                f"logs.{sink} leaves out {name!r}, a {type(value).__name__}, since it holds only "
                f"{holds}. The value is in the run's epochs, and other sinks are given it too.",
                stacklevel=3,
            )
