"""Spare the trace where a loss is one mean, whose count its autograd node holds already."""

import math
from typing import Any, NamedTuple

import attrs
import torch

from ddpfn.loss import graph
from ddpfn.loss.terms import Number, Scalars, Term
from ddpfn.metrics.values import wide
from ddpfn.util import torch_private


class Measure(NamedTuple):
    """What the node of a mean shows. `length` and `most` are as in a `Term`."""

    kind: type
    dtype: torch.dtype
    shape: tuple[int, ...]
    most: int
    length: Number


def measure(loss: Any) -> Measure | None:
    node = getattr(loss, "grad_fn", None)
    if (found := torch_private.mean_of(node)) is None:
        return None
    shape, count = found
    if count is None:
        length = shape[0] if shape else 1
        return Measure(type(node), loss.dtype, shape, length, length)
    length = int(count) if count.is_cpu else wide(count)
    return Measure(type(node), loss.dtype, shape, math.prod(shape), length)


class Shortcut(Scalars):
    """It gives the terms that a trace would, so each rank decides for itself whether to use it."""

    def __init__(self) -> None:
        super().__init__([])
        self._like: Term | None = None
        #: As `graph.top`, of the mean that it stands for.
        self.top: tuple[type, ...] = ()
        #: As `Glance.names`, at the first call that was not traced.
        self._names: list[str] | None = None
        #: A call has returned something else than that mean.
        self.missed = False

    @property
    def usable(self) -> bool:
        return self._like is not None

    def is_as_before(self, names: list[str]) -> bool:
        """Whether a call that was not traced has done what the first such call did."""
        self._names = self._names or names
        return names == self._names

    def learn(self, loss: Any, terms: list[Term]) -> None:
        """From a traced call whose only plain scalar is its loss."""
        self._like = None
        if len(terms) == 1 and (term := terms[0]).value is loss and term.reduction == "mean":
            found = measure(loss)
            if found is not None and found.shape == term.shape:
                self._like, self.top = attrs.evolve(term, value=None), graph.top(loss)

    def terms(self, scalar: Any) -> list[Term]:
        found = measure(scalar)
        self.missed |= found is None or graph.top(scalar) != self.top
        if self._like is None or found is None:
            return [Term(scalar)]
        most = None if self._like.most is None else found.most
        return [Term(scalar, 1, self._like.site, "mean", found.shape, found.length, most=most)]
