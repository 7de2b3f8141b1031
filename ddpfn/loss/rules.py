"""The ways to weight a term so that slices add up to the whole batch.

A slice adds `size * term / denominator`, where the denominator comes from all slices of all ranks.
A `Rule` says what the two are.
"""

import enum
import math
from typing import Any

from ddpfn.loss.terms import Number, Term

#: A scalar's name, the site of one of its terms, and which of the terms from that site it is.
#: The name alone is the key of the rows for which that scalar was reported.
Key = tuple[Any, ...]
LOSS = "loss"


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
