"""Deal rows of unequal length into slices with little padding, and slices to ranks evenly.

A slice costs its rows times its longest row. Slices are runs of the rows sorted by length, so a
deal is a list of bounds in that order. Nothing in it is random, so all ranks make the same one.
"""

import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ddpfn.util.cuts import even_parts

#: The cut with the least padding is searched for in full, if that takes no more steps than this.
_MOST_STEPS = 1 << 19
_HALVINGS, _SWEEPS = 12, 12


def deal(
    lengths: np.ndarray, ranks: int, slices: int, max_tokens: float | None, even: bool = False
) -> list[list[np.ndarray]]:
    """For each rank its slices, the longest first, each as the ascending places of its rows.

    Args:
        slices: The most that a rank gets. None of them costs more than an even cut's would.
        max_tokens: In place of that: as few as stay within this cost.
        even: Move no rows to balance the ranks. Without `max_tokens`, cut equal numbers of rows.
    """
    order = np.argsort(-lengths, kind="stable")
    ordered: list[float] = lengths[order].tolist()
    if max_tokens is not None:
        slices = -(-(len(_filled(ordered, max_tokens, len(order))) - 1) // ranks)
    count = min(ranks * slices, len(order))
    most = max_tokens or -(-len(order) // count) * ordered[0]
    if even and max_tokens is None:
        cuts = [[0, *(stop for _, stop in even_parts(len(order), count))]]
    else:
        cuts = [_of_equal_cost(ordered, count, most)]
        if len(order) ** 2 * count <= _MOST_STEPS:
            cuts.append(_of_least_cost(ordered, count, most))
    hands = [_Hands(ordered, bounds, ranks) for bounds in cuts]
    for one in () if even else hands:
        one.balance(most)
    best = min(hands, key=lambda one: max(one.loads))
    found: list[list[np.ndarray]] = [[] for _ in range(ranks)]
    for owner, (start, stop) in zip(best.owners, itertools.pairwise(best.bounds), strict=True):
        found[owner].append(np.sort(order[start:stop]))
    return found


def padding(lengths: np.ndarray, slices: Sequence[np.ndarray]) -> float:
    """The part of these slices that is padding, if each is as wide as its longest row."""
    return float(1 - lengths.sum() / sum(len(one) * lengths[one].max() for one in slices))


def _filled(ordered: list[float], most: float, limit: int) -> list[int]:
    """The bounds of up to `limit` slices, each as full as `most` allows, but never empty."""
    bounds = [0]
    while (start := bounds[-1]) < len(ordered) and len(bounds) <= limit:
        bounds.append(min(len(ordered), start + max(1, int(most / ordered[start] + 1e-9))))
    return bounds


def _of_equal_cost(ordered: list[float], count: int, most: float) -> list[int]:
    """The bounds of `count` slices whose dearest is about as cheap as can be."""
    least = sum(ordered) / count
    for _ in range(_HALVINGS):
        middle = math.sqrt(least * most)
        fits = _filled(ordered, middle, count)[-1] == len(ordered)
        least, most = (least, min(middle, most)) if fits else (middle, most)
    bounds = _filled(ordered, most, count)
    # Where rows are few or alike, fewer slices may have held them all.
    heap = [((a - b) * ordered[a], a, b) for a, b in itertools.pairwise(bounds) if b - a > 1]
    heapq.heapify(heap)
    while len(bounds) <= count:
        _, start, stop = heapq.heappop(heap)
        bounds.append(half := (start + stop) // 2)
        for a, b in (start, half), (half, stop):
            if b - a > 1:
                heapq.heappush(heap, ((a - b) * ordered[a], a, b))
    return sorted(bounds)


def _of_least_cost(ordered: list[float], count: int, most: float) -> list[int]:
    """The bounds of the `count` slices that cost least together, by dynamic programming."""
    places = np.arange(len(ordered) + 1)
    rows = places - places[:-1, None]
    costs = rows * np.array(ordered)[:, None]
    costs = np.where((rows == 1) | ((rows > 1) & (costs <= most * (1 + 1e-9))), costs, np.inf)
    best, starts = np.where(places, np.inf, 0), []
    for _ in range(count):
        totals = best[:-1, None] + costs
        starts.append(totals.argmin(0))
        best = totals.min(0)
    bounds = [len(ordered)]
    for start in reversed(starts):
        bounds.append(int(start[bounds[-1]]))
    return bounds[::-1]


class _Hands:
    """Slices with their ranks. Each rank gets long and short ones, in case costs are misjudged."""

    def __init__(self, ordered: list[float], bounds: list[int], ranks: int) -> None:
        self._ordered, self.bounds = ordered, bounds
        self.owners, self.loads = [0] * (len(bounds) - 1), [0.0] * ranks
        costs = [(b - a) * ordered[a] for a, b in itertools.pairwise(bounds)]
        for first in range(0, len(costs), ranks):
            turn = sorted(range(first, min(first + ranks, len(costs))), key=lambda n: -costs[n])
            idlest = sorted(range(ranks), key=self.loads.__getitem__)
            for number, rank in zip(turn, idlest, strict=False):
                self.owners[number] = rank
                self.loads[rank] += costs[number]

    def balance(self, most: float) -> None:
        """Move rows between neighbouring slices, while that spares the busier of their ranks."""
        for _ in range(_SWEEPS):
            moves = itertools.product(range(1, len(self.owners)), (1, -1))
            if not sum(self._move(number, by, most) for number, by in moves):
                return

    def _move(self, number: int, by: int, most: float) -> bool:
        start, old, stop = self.bounds[number - 1 : number + 2]
        if not start < (new := old + by) < stop:
            return False
        ordered, loads, (a, b) = self._ordered, self.loads, self.owners[number - 1 : number + 1]
        first, second = (new - start) * ordered[start], (stop - new) * ordered[new]
        gains = by * ordered[start], second - (stop - old) * ordered[old]
        gains = (sum(gains), sum(gains)) if a == b else gains
        after = loads[a] + gains[0], loads[b] + gains[1]
        if max(after) >= max(loads[a], loads[b]) or (first if by > 0 else second) > most:
            return False
        self.bounds[number], loads[a], loads[b] = new, *after
        return True
