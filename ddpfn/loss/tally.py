"""What slices know of one term of a scalar, in a form that ranks exchange and add up."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpfn.loss.rules import Key, Rule
from ddpfn.loss.terms import Number
from ddpfn.util import devices

#: What must be the same on all slices for a term to be exact: the number that a sum was divided
#: by, the padded length of the rows, and the side of a threshold that a mean is on.
DIVISOR, WIDTH, SIDE = range(3)


class Tally(NamedTuple):
    rules: frozenset[Rule]
    count: Number
    #: What stands in for `count` until a device has been waited for.
    rough: float
    padding: float = 0
    floor: float = 0
    #: For a mean over a padded or clamped mean, its length, with which padding and floor grow.
    length: Number = 0
    #: Epochs weight a scalar of this one term by its count, and not by rows.
    by_count: bool = False
    #: The term's known rule did not apply to some slice, which was weighted by its rows instead.
    misfit: bool = False
    #: Some slice gave a value other than zero. Reading that waits for a device, so it is noted only
    #: for a term that is not plain, or is dormant.
    live: Number = False
    #: Some slice counted nothing, and ran its backward before the device had said so.
    had_zero_count: Number = False
    #: Pairs such as `(WIDTH, 12)`. A value of NaN says nothing.
    alike: tuple[tuple[int, Number], ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether the trace alone leaves little doubt about the term's weight."""
        return self.rules == {Rule.COUNT}

    def differs_in(self, what: int) -> bool:
        return len({n for kind, n in self.alike if kind == what and not math.isnan(n)}) > 1

    def shortened(self) -> "Tally":
        """With no more of `alike` than `differs_in` needs."""
        if len(self.alike) < 2:
            return self
        pairs = sorted({pair for pair in self.alike if not math.isnan(pair[1])})
        by_kind = itertools.groupby(pairs, key=lambda pair: pair[0])
        return self._replace(alike=tuple(pair for _, same in by_kind for pair in list(same)[:2]))

    def __add__(self, other: Any) -> "Tally":
        return Tally(
            rules=self.rules | other.rules,
            count=self.count + other.count,
            rough=self.rough + other.rough,
            padding=max(self.padding, other.padding),
            floor=max(self.floor, other.floor),
            length=self.length + other.length,
            by_count=self.by_count or other.by_count,
            misfit=self.misfit or other.misfit,
            live=self.live | other.live,
            had_zero_count=self.had_zero_count | other.had_zero_count,
            alike=self.alike + other.alike,
        )

    def denominator(self, copies: int) -> float:
        """`copies` is how many times the ranks together have run each row."""
        if Rule.SUM in self.rules:
            return copies
        times = self.length or copies
        return max(self.count + times * self.padding, times * self.floor or -math.inf)


Tallies = dict[Key, Tally]


def add_to(tallies: Tallies, key: Key, tally: Tally) -> None:
    tallies[key] = tallies[key] + tally if key in tallies else tally


def _numbers(tally: Tally) -> Iterator[Number]:
    yield from (tally.count, tally.length, tally.live, tally.had_zero_count)
    yield from (number for _, number in tally.alike)


def start_reading(tallies: Tallies) -> Callable[[], Tallies]:
    """A function that gives them with their numbers on the host.

    It waits only for the work that the device has been given by now.
    """
    tensors = [n for tally in tallies.values() for n in _numbers(tally) if type(n) is Tensor]
    if not tensors:
        return lambda: tallies
    widest = devices.widest_float(tensors[0].device)
    fetched = devices.start_fetching(torch.stack([t.to(widest) for t in tensors]))
    return lambda: _with_numbers(tallies, iter(fetched().tolist()))


def _with_numbers(tallies: Tallies, values: Iterator[float]) -> Tallies:
    found = {}
    for key, tally in tallies.items():
        count, length, live, had_zero_count, *rest = (
            next(values) if type(n) is Tensor else n for n in _numbers(tally)
        )
        alike = tuple(zip((kind for kind, _ in tally.alike), rest, strict=True))
        found[key] = tally._replace(
            count=count,
            length=length,
            live=bool(live),
            had_zero_count=bool(had_zero_count),
            alike=alike,
        )
    return found


def without_device_numbers(tallies: Tallies) -> Tallies:
    """The tallies without the numbers that may be on a device."""
    return {
        key: tally._replace(count=tally.rough, length=0, live=False, had_zero_count=False, alike=())
        for key, tally in tallies.items()
    }
