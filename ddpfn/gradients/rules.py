"""The ways to weight a term so that slices add up to the whole batch.

A slice adds `size * term / denominator`, where the denominator comes from all slices of all ranks.
A `Rule` says what the two are.
"""

import enum
import math
from collections.abc import Iterator, Set
from typing import Any

import attrs

from ddpfn.gradients.terms import Number, Site, Term, merged

#: A scalar's name, the site of one of its terms, and which of the terms from that site it is.
#: The name alone is the key of the rows for which that scalar was reported.
Key = tuple[Any, ...]
LOSS = "loss"
_LOOP = -1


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


def length_under(rule: Rule, term: Term) -> Number:
    """What a mean is taken to have divided by. For any other term it is 1."""
    if rule is Rule.ELEMENTS:
        return math.prod(term.shape)
    return 1 if term.length is None else term.length


def sizes(rule: Rule, term: Term, rows: int, share_rows: int) -> tuple[Number, Number] | None:
    """A slice's size and what it adds to the denominator, or None if the rule does not apply."""
    if rule is Rule.ROWS:
        return rows, rows
    if rule in (Rule.SUM, Rule.SLICES):
        return 1, 1
    if rule is Rule.SHARE:
        return None if term.divisor is None else (term.divisor, term.divisor * rows / share_rows)
    if rule is Rule.ELEMENTS and term.reduction != "mean":
        return None
    length = length_under(rule, term)
    if rule is Rule.DIVISORS:
        size = length * term.divisors / (abs(term.factor) or 1)
        size = size if term.counted is None else size * (term.counted != 0)
        return size, size
    if term.divisor is None:
        return None if term.length is None else (length, length)
    return length * term.divisor, length * term.counted


class Rules:
    """What is known of the terms of one loss function. All ranks keep the same."""

    def __init__(self, parameter_shapes: Set[tuple[int, ...]]) -> None:
        self._parameter_shapes = parameter_shapes
        self.known: dict[Key, Rule] = {}
        #: For a site with several terms: whether it has as many on any rows, as a loop over
        #: layers does and a loop over rows does not.
        self.steady: dict[tuple[Any, Site], bool] = {}
        #: The terms that an audit has seen divided by a count of targets, and not by a length.
        self.over_targets: set[Key] = set()
        #: Compiled code does not show where a term was made, so sites are only function names.
        self.compiled = False
        #: Wait for each slice's counts, since the backward of one that counts nothing gives NaN.
        self.patient = False

    def by_site(self, name: Any, terms: list[Term]) -> dict[tuple[Any, Site], list[Term]]:
        found: dict[tuple[Any, Site], list[Term]] = {}
        for term in terms:
            site = (term.site[0], None) if self.compiled else term.site
            found.setdefault((name, site), []).append(term)
        return found

    def keyed(self, name: Any, terms: list[Term]) -> Iterator[tuple[Key, Term]]:
        for place, group in self.by_site(name, terms).items():
            if not self.steady.get(place, len(group) == 1):
                yield (*place, _LOOP), merged(group)
                continue
            for number, term in enumerate(group):
                key = (*place, number)
                if term.may_count is not None and key in self.over_targets:
                    term = attrs.evolve(term, counted=term.may_count, floor=term.divisor)
                yield key, term

    def proposal(self, term: Term) -> Rule:
        """The rule that the trace alone suggests."""
        if term.length is not None or (term.reduction and term.divisor is not None):
            return Rule.COUNT
        of_rows = term.reduction == "sum" and term.shape not in self._parameter_shapes
        return Rule.SUM if of_rows else Rule.ROWS
