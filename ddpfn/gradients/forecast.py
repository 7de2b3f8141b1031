"""What a loss's last pass suggests of the next, so that backward need not wait for the count.

All of it comes from totals that every rank has, so the ranks forecast alike.
"""

from typing import NamedTuple

from ddpfn.gradients.denominators import Denominators
from ddpfn.gradients.notes import Early, Note, Saw

#: What a pass may have met, and still start its sums while backward runs. Any other may make a
#: collective of its own, which could fall between different buckets on two ranks.
ORDINARY = frozenset([Saw.COMPILED_LOSS])


class Forecast(NamedTuple):
    """Of a loss that has one denominator."""

    last: Denominators

    @classmethod
    def after(cls, total: Note, true: Denominators) -> "Forecast | None":
        key = true.only_key
        return cls(true) if key and true.by_key[key] > 0 and total.saw <= ORDINARY else None

    def early(self, rows: int | None) -> Early:
        """For a global batch of so many rows, where that is known."""
        last, key = self.last, self.last.only_key
        assert key is not None
        return Early(key, last.rounded(rows or last.total.rows).of(key), last.total.used)


class Sequence:
    """Which pass has followed which in a run.

    Two ranks that began different sums unchecked would add garbage, or abort. So at any moment only
    one pass may begin early: the one that has come next before.
    """

    def __init__(self) -> None:
        self._last: tuple[str, int] | None = None
        self._next: dict[tuple[str, int] | None, tuple[str, int]] = {}

    def expects(self, name: str, forecast: Forecast) -> bool:
        return self._next.get(self._last) == (name, forecast.last.total.used)

    def note(self, name: str, used: int) -> None:
        if len(self._next) > 64:  # A mixture of experts can use a new set at each step.
            self._next.clear()
        self._next[self._last] = name, used
        self._last = name, used
