"""Find out which parameters a backward will reach, before running it."""

from collections.abc import Set
from typing import Any

import attrs
from torch import Tensor

from ddpfn.util import torch_private


@attrs.frozen
class Graph:
    leaves: list[Tensor]
    #: Some part runs a backward of its own, so there may be more leaves than these.
    opaque: bool
    nodes: Set[Any] = frozenset()
    #: It has a custom autograd function, whose backward may make a collective.
    communicates: bool = False


def walk(*tensors: Tensor | None) -> Graph:
    roots = [root for root in tensors if root is not None and root.requires_grad]
    leaves = [root for root in roots if root.grad_fn is None]
    stack = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(stack)
    while stack:
        node = stack.pop()
        edges = node.next_functions
        if not edges and hasattr(node, "variable"):
            leaves.append(node.variable)
        for child, _ in edges:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    kinds = set(map(type, seen))
    custom = any(map(torch_private.is_python_function, kinds))
    return Graph(leaves, custom and any(map(torch_private.is_reentrant, seen)), seen, custom)


def arrival(found: Graph) -> list[Tensor]:
    """The leaves, in the order in which a backward will finish their gradients."""
    first_use: dict[int, int] = {}
    for node in found.nodes:
        for child, _ in node.next_functions:
            if (leaf := getattr(child, "variable", None)) is not None:
                made = torch_private.creation_order(node)
                first_use[id(leaf)] = min(made, first_use.get(id(leaf), made))
    return sorted(found.leaves, key=lambda leaf: -first_use.get(id(leaf), 0))
