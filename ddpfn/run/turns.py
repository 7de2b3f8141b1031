"""Captured objects under simulated and virtual ranks."""

from typing import Any

from ddpfn.util import memo


class Turns:
    """Ranks that are threads share the objects, and each would change them again.

    So between two collectives each rank starts from the same values, and the first rank's are kept.
    """

    def __init__(self, objects: list[Any]) -> None:
        self._objects, self._start = objects, self._noted(objects)
        self._first: list[memo.Change] = []

    @staticmethod
    def _noted(objects: list[Any]) -> memo.Memo:
        return memo.Memo((("", one) for one in objects), weights=True)

    def end_turn(self, is_first: bool, is_last: bool) -> None:
        changes = [one for one in self._start.changes() if one.is_state]
        for change in changes:
            change.put(change.before)
        self._first = changes if is_first else self._first
        if is_last and self._first:
            for change in self._first:
                change.put(change.now)
            self._start, self._first = self._noted(self._objects), []
