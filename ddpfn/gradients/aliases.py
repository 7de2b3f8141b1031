"""Give each gradient memory of its own, before anything writes to it.

Autograd keeps a view as a parameter's gradient, without a copy. So after `x + a[None] + b[None]` on
one row, `a` and `b` share one gradient, and adding to it, summing it or scaling it counts twice.
"""

from collections.abc import Iterable
from typing import Any

from ddpfn.loss.graph import Graph
from ddpfn.util import dtensor, torch_private

#: Graph nodes that compute new gradients, each with the first of its inputs for which it does.
_MAKERS = {
    "MmBackward0": 0,
    "AddmmBackward0": 1,
    "ConvolutionBackward0": 0,
    "EmbeddingBackward0": 0,
}
_BETWEEN = "TBackward0", "ToCopyBackward0"


def sure_to_be_own(found: Graph) -> set[int]:
    """The ids of leaves whose gradients will share no memory, as those of the usual layers."""
    own = set()
    for node in found.nodes:
        if (first := _MAKERS.get(type(node).__name__)) is not None:
            for child, _ in node.next_functions[first:]:
                while type(child).__name__ in _BETWEEN:
                    child = child.next_functions[0][0]
                if type(child) is torch_private.LeafNode:
                    own.add(id(child.variable))
    return own


def separate(params: Iterable[Any]) -> None:
    """Copy the gradients that overlap another. The parts of a wrapper's buffer stay in it."""
    by_storage: dict[int, list[Any]] = {}
    for param in params:
        if (grad := param.grad) is not None and grad.is_sparse:
            param.grad = grad.clone()
        elif grad is not None:
            by_storage.setdefault(torch_private.memory_of(dtensor.local(grad)), []).append(param)
    for sharing in (found for found in by_storage.values() if len(found) > 1):
        free = 0
        for param in sorted(sharing, key=lambda param: _span(param.grad)):
            start, end = _span(param.grad)
            if start < free:
                param.grad = param.grad.clone()
            else:
                free = end


def _span(grad: Any) -> tuple[int, int]:
    start = torch_private.address(grad := dtensor.local(grad))
    return start, start + grad.nbytes
