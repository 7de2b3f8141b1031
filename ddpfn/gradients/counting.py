"""Give each term of a scalar the weight with which the slices add up to the whole batch.

A slice adds `size * term / denominator`, where the denominator comes from all slices of all ranks.
A `Rule` says what the two are.
"""

import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpfn.core.metrics import Mean
from ddpfn.core.metrics.values import wide
from ddpfn.gradients.terms import Number, Site, Term, merged

#: A scalar's name, the site of one of its terms, and which of the terms from that site it is.
#: The name alone is the key of the rows for which that scalar was reported.
Key = tuple[Any, ...]
LOSS = "loss"
_LOOP = -1
# A Mean whose count is 0 drops its total. This weight keeps it, and is lost in any true count.
_NEXT_TO_NOTHING = 2.0**-100


class Rule(enum.IntEnum):
    """Where several rules fit a term, the first is taken."""

    #: By the count that the trace saw.
    COUNT = enum.auto()
    #: By all that the term was divided by, plain numbers too, as in `total / 2 / len(x)`.
    DIVISORS = enum.auto()
    #: By a mean's elements, where its first dimension is not the rows.
    ELEMENTS = enum.auto()
    #: By rows. It also suits a term that is the same on every slice, such as a penalty.
    ROWS = enum.auto()
    #: A sum over a count that came with the rank's share, and that each slice gets whole.
    SHARE = enum.auto()
    SUM = enum.auto()
    #: Every slice alike, as for a loss that multiplies by `world_size()`.
    SLICES = enum.auto()


def sizes(rule: Rule, term: Term, rows: int, share_rows: int) -> tuple[Number, Number] | None:
    """A slice's size and what it adds to the denominator, or None if the rule does not apply."""
    if rule is Rule.ROWS:
        return rows, rows
    if rule in (Rule.SUM, Rule.SLICES):
        return 1, 1
    if rule is Rule.SHARE:
        return None if term.divisor is None else (term.divisor, term.divisor * rows / share_rows)
    length = 1 if term.length is None else term.length
    if rule is Rule.DIVISORS:
        size = length * term.divisors / (abs(term.factor) or 1)
        size = size if term.counted is None else size * (term.counted != 0)
        return size, size
    if rule is Rule.ELEMENTS:
        if term.reduction != "mean":
            return None
        length = math.prod(term.shape)
    if term.divisor is None:
        return None if term.length is None else (length, length)
    return length * term.divisor, length * term.counted


class Tally(NamedTuple):
    """What some slices know of one term. Ranks exchange these."""

    rules: frozenset[Rule]
    count: Number
    #: What stands in for `count` until a device has been waited for.
    rough: float
    padding: float = 0
    floor: float = 0
    #: Epochs weight a scalar of this one term by its count, and not by rows.
    by_count: bool = False
    #: What the slices divided a sum by, where that was taken for a constant.
    constants: tuple[Number, ...] = ()
    #: For a mean over a padded or clamped mean, its length, with which padding and floor grow.
    length: Number = 0
    #: How many slices gave a value other than zero, for a term that is not plain.
    live: Number = 0
    #: For a mean over all of a tensor, how many elements each row had.
    widths: frozenset[int] = frozenset()

    @property
    def is_plain(self) -> bool:
        """Whether the trace alone leaves little doubt about the term's weight."""
        return self.rules == {Rule.COUNT}

    @property
    def on_device(self) -> tuple[Number, ...]:
        """The numbers that may be tensors."""
        return self.count, self.length, self.live, *self.constants

    def __add__(self, other: Any) -> "Tally":
        return Tally(
            self.rules | other.rules,
            self.count + other.count,
            self.rough + other.rough,
            max(self.padding, other.padding),
            max(self.floor, other.floor),
            self.by_count or other.by_count,
            self.constants + other.constants,
            self.length + other.length,
            self.live + other.live,
            self.widths | other.widths,
        )

    def denominator(self, copies: int) -> float:
        """`copies` is how many times the ranks together have run each row."""
        if Rule.SUM in self.rules:
            return copies
        times = self.length or copies
        return max(self.count + times * self.padding, times * self.floor or -math.inf)


def add_up(tallies: Iterable[dict[Key, Tally]]) -> dict[Key, Tally]:
    total: dict[Key, Tally] = {}
    for key, tally in itertools.chain.from_iterable(one.items() for one in tallies):
        total[key] = total[key] + tally if key in total else tally
    return total


class Root(NamedTuple):
    """Backward starts here with `weight / denominator`. With no key, the denominator is 1."""

    tensor: Tensor
    weight: Number
    key: Key | None


class Rules:
    """What is known of the terms of one loss function. All ranks keep the same."""

    def __init__(self, parameter_shapes: Set[tuple[int, ...]]) -> None:
        self._parameter_shapes = parameter_shapes
        self.known: dict[Key, Rule] = {}
        #: For a site with several terms: whether it has as many on any rows, as a loop over
        #: layers does and a loop over rows does not.
        self.steady: dict[tuple[Any, Site], bool] = {}
        #: Compiled code does not show where a term was made, so sites are only function names.
        self.compiled = False

    def by_site(self, name: Any, terms: list[Term]) -> dict[tuple[Any, Site], list[Term]]:
        found: dict[tuple[Any, Site], list[Term]] = {}
        for term in terms:
            site = (term.site[0], None) if self.compiled else term.site
            found.setdefault((name, site), []).append(term)
        return found

    def keyed(self, name: Any, terms: list[Term]) -> Iterator[tuple[Key, Term]]:
        for place, group in self.by_site(name, terms).items():
            if self.steady.get(place, len(group) == 1):
                yield from (((*place, number), term) for number, term in enumerate(group))
            else:
                yield (*place, _LOOP), merged(group)

    def proposal(self, term: Term) -> Rule:
        """The rule that the trace alone suggests."""
        if term.length is not None or (term.reduction and term.divisor is not None):
            return Rule.COUNT
        of_rows = term.reduction == "sum" and term.shape not in self._parameter_shapes
        return Rule.SUM if of_rows else Rule.ROWS


class Counts:
    """One rank's terms in one pass, from which it reports its scalars at the end."""

    def __init__(self, rules: Rules, share_rows: int, alone: bool) -> None:
        """`alone` says that the batch is neither shared with other ranks nor sliced."""
        self._rules, self._share_rows, self._alone = rules, share_rows, alone
        self.tallies: dict[Key, Tally] = {}
        #: For each slice, the keys of the terms that it has.
        self.layouts: set[frozenset[Key]] = set()
        self._totals: dict[Key, Number] = {}

    def add_declared(self, total: Tensor, count: float | None) -> list[Root]:
        """A loss that is a `Mean`, or with no count, a `Sum`. It reports itself."""
        rule, count = (Rule.SUM, 1) if count is None else (Rule.COUNT, count)
        self._tally((LOSS,), Tally(frozenset([rule]), count, count))
        return [Root(total, 1, (LOSS,))] if count else []

    def add(
        self, scalars: dict[Any, tuple[Any, list[Term]]], rows: int, gathers: bool
    ) -> list[Root]:
        """Count one slice's scalars, and return the roots of its loss."""
        roots, layout = [], []
        for name, (scalar, terms) in scalars.items():
            self._tally((name,), Tally(_BY_ROWS, rows, rows))
            mine = []
            for key, term in self._rules.keyed(name, terms):
                value = wide(term.value)
                # A constant zero, or `x.sum() * 0`, is how a loss says that nothing counts.
                constant = not term.reduction and getattr(term.value, "grad_fn", None) is None
                if not term.factor or (constant and not isinstance(value, Tensor) and value == 0):
                    continue
                layout.append(key)
                mine += self._add_term(key, term, value, rows, gathers)
            if name == LOSS:
                roots = (
                    [Root(scalar, rows, (LOSS,))] if self._stays_whole(mine, terms, rows) else mine
                )
        self.layouts.add(frozenset(layout))
        return roots

    def _stays_whole(self, roots: list[Root], terms: list[Term], rows: int) -> bool:
        """Whether all terms get one weight, so that backward can start from the loss itself."""
        if len(roots) != len(terms) or not roots:
            return False
        unsplit = self._alone and rows == self._share_rows
        # A count that is still on a device may be zero, and the loss itself then NaN.
        sure = not any(isinstance(root.weight, Tensor) for root in roots)
        return (unsplit and sure) or all(root.key == (LOSS,) for root in roots)

    def _add_term(
        self, key: Key, term: Term, value: Number, rows: int, gathers: bool
    ) -> list[Root]:
        rule = self._rules.known.get(key) or self._rules.proposal(term)
        if (found := sizes(rule, term, rows, self._share_rows)) is None:
            rule, found = Rule.ROWS, (rows, rows)
        size, count = found
        counted = rule is Rule.COUNT
        guarded = rule in (Rule.COUNT, Rule.ELEMENTS) and bool(term.padding or term.floor)
        length = term.length if counted else math.prod(term.shape)
        of_rows = counted and term.reduction == "mean" and term.shape[:1] == (rows,)
        whole = of_rows and term.most is None and not gathers
        rough = (term.most or rows) if isinstance(count, Tensor) or term.most else count
        fixed = rule is Rule.SUM and term.reduction == "sum" and term.divisor is not None
        tally = Tally(
            frozenset([rule]),
            count,
            rough,
            term.padding * guarded,
            term.floor * guarded,
            # An unsplit run has no audit, and must weight its steps in the same way.
            counted and bool(term.reduction) and term.most is not None and not gathers,
            (term.divisor,) * fixed,
            length if guarded and length is not None else 0,
            0 if counted else 1 * (value != 0),
            frozenset([math.prod(term.shape[1:])] * whole),
        )
        self._tally(key, tally)
        weight: Number = term.factor * size
        total = weight * value
        if isinstance(size, Tensor):
            weight, total = (torch.where(size == 0, 0.0, one) for one in (weight, total))
        elif not size:  # Its value is 0 / 0, and it adds nothing.
            return []
        over = key[:1] if rule is Rule.ROWS else key
        self._totals[over] = self._totals.get(over, 0.0) + total
        return [Root(term.value, weight, over)]

    def _tally(self, key: Key, tally: Tally) -> None:
        self.tallies[key] = self.tallies[key] + tally if key in self.tallies else tally

    def read(self) -> None:
        """Bring the counts that are on a device to the host, with one wait for them all."""
        numbers = [n for t in self.tallies.values() for n in t.on_device]
        if tensors := [number.double() for number in numbers if isinstance(number, Tensor)]:
            values = iter(torch.stack(tensors).tolist())
            for key, tally in self.tallies.items():
                count, length, live, *constants = (
                    next(values) if isinstance(n, Tensor) else n for n in tally.on_device
                )
                self.tallies[key] = tally._replace(
                    count=count, length=length, live=live, constants=tuple(constants)
                )

    def unread(self) -> dict[Key, Tally]:
        """The tallies without the numbers that may be on a device."""
        return {
            key: tally._replace(count=tally.rough, length=0, live=0, constants=())
            for key, tally in self.tallies.items()
        }

    def metric(self, name: Any, everyone: dict[Key, Tally], copies: int) -> Mean:
        """This rank's part of a scalar. The ranks' parts merge to the whole batch's value."""
        keys = [key for key in everyone if key[0] == name]
        denominators = {key: everyone[key].denominator(copies) for key in keys}
        part = sum(
            self._totals[k] / denominators[k] for k in keys if k in self._totals and denominators[k]
        )
        by_count = len(keys) == 2 and everyone[keys[1]].by_count
        weighed_by = keys[1] if by_count else (name,)
        mine = self.tallies[weighed_by].count if weighed_by in self.tallies else 0
        tally = everyone[weighed_by]
        weight = float(tally.count)
        if (tally.padding or tally.floor) and (name,) in self.tallies:
            # Such a term has a value even where it counts nothing.
            mine = mine or _NEXT_TO_NOTHING * self.tallies[name,].count
            weight = weight or _NEXT_TO_NOTHING * everyone[name,].count
        return Mean(part * weight, mine)


_BY_ROWS = frozenset([Rule.ROWS])
