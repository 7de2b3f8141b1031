"""Find out which parameters a backward will reach, before running it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ddpfn.util import torch_private

_TOP = 6


class Graph(NamedTuple):
    leaves: list[Tensor]
    #: Some part runs a backward of its own, so there may be more leaves than these.
    opaque: bool
    #: Those nearest to the roots come first.
    nodes: Sequence[Any] = ()
    #: It has a custom autograd function, whose backward may make a collective.
    communicates: bool = False


def _under(nodes: list[Any], most: int | None = None) -> list[Any]:
    """The list, with the nodes under its `most` first ones added to it."""
    seen, leaf = {None, *nodes}, torch_private.LeafNode
    for node in itertools.islice(nodes, most):
        for child, _ in () if type(node) is leaf else node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def walk(*tensors: Tensor | None) -> Graph:
    leaves: list[Tensor] = []
    starts: dict[Any, None] = {}
    for root in tensors:
        if root is not None and root.grad_fn is not None:
            starts[root.grad_fn] = None
        elif root is not None and root.requires_grad:
            leaves.append(root)
    nodes, leaf = _under(list(starts)), torch_private.LeafNode
    leaves += [node.variable for node in nodes if type(node) is leaf]
    custom = any(map(torch_private.is_python_function, set(map(type, nodes))))
    return Graph(leaves, custom and any(map(torch_private.is_reentrant, nodes)), nodes, custom)


def top(loss: Tensor) -> tuple[type, ...]:
    """The types of its nearest nodes, which tell apart the means that a loss may return."""
    return tuple(map(type, _under([loss.grad_fn], _TOP)[:_TOP]))


def arrival(found: Graph) -> list[Tensor]:
    """The leaves, in the order in which a backward will finish their gradients."""
    first_use: dict[int, int] = {}
    for node in found.nodes:
        for child, _ in node.next_functions:
            if (leaf := getattr(child, "variable", None)) is not None:
                made = torch_private.creation_order(node)
                first_use[id(leaf)] = min(made, first_use.get(id(leaf), made))
    return sorted(found.leaves, key=lambda leaf: -first_use.get(id(leaf), 0))
