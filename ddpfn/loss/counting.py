"""Count the terms of one rank's slices, and give each term its weight in backward."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddpfn.loss.plan import Plan
from ddpfn.loss.rules import LOSS, Key, Rule, length_under, sizes
from ddpfn.loss.tally import DIVISOR, SIDE, WIDTH, Tallies, Tally, add_to
from ddpfn.loss.terms import Number, Term
from ddpfn.metrics import Mean
from ddpfn.metrics.values import wide
from ddpfn.util import devices, tree

# A Mean whose count is 0 drops its total. This weight keeps it, and is lost in any true count.
_NEXT_TO_NOTHING = 2.0**-100
_ONLY = {rule: frozenset([rule]) for rule in Rule}


class Given(NamedTuple):
    """What a loss function was given, and whether it has made a collective."""

    batch: Any
    rows: int
    gathers: bool


class Root(NamedTuple):
    """Backward starts here with `weight / denominator`. With no key, the denominator is 1."""

    tensor: Tensor
    weight: Number
    key: Key | None


class Counts:
    """One rank's terms in one pass, from which it reports its scalars at the end."""

    def __init__(self, plan: Plan, share_rows: int, unsplit: bool, alone: bool) -> None:
        """`unsplit`: the loss is given the global batch at once. `alone`: on one rank only."""
        self._plan, self._share_rows, self._unsplit, self._alone = plan, share_rows, unsplit, alone
        self.tallies: Tallies = {}
        #: For each slice, the keys of the terms that it has.
        self.layouts: set[frozenset[Key]] = set()
        self._totals: dict[Key, Number] = {}

    def add_declared(self, total: Tensor, count: Number | None, rows: int) -> list[Root]:
        """A loss that is a `Mean`, or with no count, a `Sum`. It reports itself."""
        rule, count = (
            (Rule.SUM, 1) if count is None else (Rule.COUNT, self._on_host_if_planned(count))
        )
        if isinstance(count, Tensor):
            add_to(
                self.tallies, (LOSS,), Tally(_ONLY[rule], count, rows, had_zero_count=count == 0)
            )
            if self._alone:
                return [Root(total, torch.where(count == 0, 0.0, 1 / _as_float(count)), None)]
            return [Root(total, count != 0, (LOSS,))]
        add_to(self.tallies, (LOSS,), Tally(_ONLY[rule], count, count))
        if not count:
            return []
        return [Root(total, 1 / count, None) if self._alone else Root(total, 1, (LOSS,))]

    def _on_host_if_planned(self, count: Number) -> Number:
        return (
            count.item()
            if self._plan.reads_counts_before_backward and isinstance(count, Tensor)
            else count
        )

    def add(self, scalars: dict[Any, tuple[Any, list[Term]]], given: Given) -> list[Root]:
        """Count one slice's scalars, and return the roots of its loss."""
        roots, layout, rows = [], [], given.rows
        for name, (scalar, terms) in scalars.items():
            add_to(self.tallies, (name,), Tally(_ONLY[Rule.ROWS], rows, rows))
            mine = []
            for key, term in self._plan.keyed(name, terms):
                value = wide(term.value)
                # A constant zero, or `x.sum() * 0`, is how a loss says that nothing counts.
                constant = not term.reduction and getattr(term.value, "grad_fn", None) is None
                if not term.factor or (constant and not isinstance(value, Tensor) and value == 0):
                    continue
                layout.append(key)
                mine += self._add_term(key, term, value, given)
            if name == LOSS and self._stays_whole(mine, terms, rows):
                roots = [Root(scalar, 1, None) if self._alone else Root(scalar, rows, (LOSS,))]
            elif name == LOSS:
                roots = mine
        self.layouts.add(frozenset(layout))
        return roots

    def _stays_whole(self, roots: list[Root], terms: list[Term], rows: int) -> bool:
        """Whether all terms get one weight, so that backward can start from the loss itself."""
        if len(roots) != len(terms) or not roots:
            return False
        unsplit = self._unsplit and rows == self._share_rows
        # A count that is still on a device may be zero, and the loss itself then NaN.
        sure = not any(isinstance(root.weight, Tensor) for root in roots)
        return (unsplit and sure) or all(root.key == (LOSS,) for root in roots)

    def _add_term(self, key: Key, term: Term, value: Number, given: Given) -> list[Root]:
        rule, rows = self._plan.rule_for(key, term), given.rows
        found = sizes(rule, term, rows, self._share_rows)
        rule, (size, count) = (rule, found) if found else (Rule.ROWS, (rows, rows))
        size, counted = self._on_host_if_planned(size), rule is Rule.COUNT
        guarded = rule in (Rule.COUNT, Rule.ELEMENTS) and bool(term.padding or term.floor)
        tally = Tally(
            _ONLY[rule],
            count,
            rough=(term.most or rows) if isinstance(count, Tensor) or term.most else count,
            padding=term.padding * guarded,
            floor=term.floor * guarded,
            length=length_under(rule, term) if guarded and term.length is not None else 0,
            # An unsplit run has no audit, and must weight its steps in the same way.
            by_count=bool(counted and term.reduction and not given.gathers)
            and term.most is not None,
            misfit=found is None,
            live=(not counted or key in self._plan.dormant) and value != 0,
            had_zero_count=isinstance(size, Tensor) and size == 0,
            alike=_alike(rule, term, size, given),
        )
        add_to(self.tallies, key, tally)
        weight: Number = term.factor * size
        total = weight * value
        if isinstance(size, Tensor):
            weight, total = (torch.where(size == 0, 0.0, one) for one in (weight, total))
        elif not size:  # Its value is 0 / 0, and it adds nothing.
            return []
        over = key[:1] if rule is Rule.ROWS else key
        self._totals[over] = self._totals.get(over, 0.0) + total
        if not self._alone:
            return [Root(term.value, weight, over)]
        counts = _as_float(size != 0) if isinstance(size, Tensor) else 1
        return [Root(term.value, term.factor * counts, None)]

    def metric(self, name: Any, everyone: Tallies, copies: int) -> Mean:
        """This rank's part of a scalar. The ranks' parts merge to the whole batch's value."""
        keys = [key for key in everyone if key[0] == name]
        denominators = {key: everyone[key].denominator(copies) for key in keys}
        part = sum(
            self._totals[k] / denominators[k] for k in keys if k in self._totals and denominators[k]
        )
        weight, mine = self._weights(name, keys, everyone)
        return Mean(part * weight, mine)

    def _weights(self, name: Any, keys: list[Key], everyone: Tallies) -> tuple[float, Number]:
        """How much a scalar counts among an epoch's steps, and this rank's part of that."""
        by_count = len(keys) == 2 and everyone[keys[1]].by_count
        weighed_by = keys[1] if by_count else (name,)
        mine = self.tallies[weighed_by].count if weighed_by in self.tallies else 0
        tally = everyone[weighed_by]
        weight = float(tally.count)
        if (tally.padding or tally.floor) and (name,) in self.tallies:
            # Such a term has a value even where it counts nothing.
            mine = mine or _NEXT_TO_NOTHING * self.tallies[name,].count
            weight = weight or _NEXT_TO_NOTHING * everyone[name,].count
        return weight, mine


def _as_float(number: Tensor) -> Tensor:
    return number.to(devices.widest_float(number.device))


def _alike(rule: Rule, term: Term, size: Number, given: Given) -> tuple[tuple[int, Number], ...]:
    """As `Tally.alike`, for one slice."""
    found: list[tuple[int, Number]] = []
    if rule is Rule.SUM and term.reduction == "sum" and term.divisor is not None:
        found.append((DIVISOR, term.divisor))
    if rule is Rule.COUNT and term.reduction == "mean" and _is_by_row(term, given):
        found.append((WIDTH, math.prod(term.shape) // given.rows))
    if term.bent is not None and isinstance(size, Tensor):
        found.append((SIDE, torch.where(size == 0, math.nan, term.bent.float())))
    elif term.bent is not None and size:
        found.append((SIDE, wide(term.bent)))
    return tuple(found)


def _is_by_row(term: Term, given: Given) -> bool:
    """Whether a mean is over the same number of places in each row, flattened or not."""
    # One row has no padding, so it cannot show whether the loss would have masked any.
    if given.gathers or not term.shape or (term.most is not None and given.rows == 1):
        return False
    places, rest = divmod(term.shape[0], given.rows)
    if rest or places == 1:
        return not rest
    shapes = (getattr(leaf, "shape", ()) for _, leaf in tree.leaves(given.batch))
    # A language model has one target fewer than it has tokens.
    return any(s[:2] in ((given.rows, places), (given.rows, places + 1)) for s in shapes)
