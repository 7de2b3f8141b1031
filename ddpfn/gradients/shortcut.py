"""Spare the trace where a loss is one mean, whose count its autograd node holds already."""

import math
from typing import Any

import attrs

from ddpfn.core.metrics.values import wide
from ddpfn.gradients.terms import Scalars, Term
from ddpfn.util import torch_private


class Shortcut(Scalars):
    """It gives the terms that a trace would, so each rank decides for itself whether to use it."""

    def __init__(self) -> None:
        super().__init__([])
        self._like: Term | None = None
        self._kind: type | None = None
        #: The loss has returned something else, so it is traced from now on.
        self.failed = False

    @property
    def usable(self) -> bool:
        return self._like is not None and not self.failed

    def learn(self, loss: Any, terms: list[Term]) -> None:
        """From a traced call whose only plain scalar is its loss."""
        self._like = None
        if len(terms) == 1 and (term := terms[0]).value is loss and term.reduction == "mean":
            found = _from_node(loss, term)
            if found is not None and found.shape == term.shape:
                self._like, self._kind = attrs.evolve(term, value=None), type(loss.grad_fn)

    def terms(self, scalar: Any) -> list[Term]:
        same = self._like is not None and type(getattr(scalar, "grad_fn", None)) is self._kind
        found = _from_node(scalar, self._like) if same and self._like else None
        self.failed |= found is None
        return [found or Term(scalar)]


def _from_node(loss: Any, like: Term) -> Term | None:
    if (found := torch_private.mean_of(loss.grad_fn)) is None:
        return None
    shape, count = found
    length = (shape[0] if shape else 1) if count is None else wide(count)
    most = None if like.most is None else length if count is None else math.prod(shape)
    length = int(length) if type(length) is float else length
    return Term(loss, 1, like.site, "mean", shape, length, most=most)
