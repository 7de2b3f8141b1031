"""What a row or a batch holds: its size, its width and its fields."""

import math
import numbers
from typing import Any

from ddpfn.util import tree


def size_of(node: Any) -> int:
    """Its numbers and characters. Any other object counts as one."""
    if isinstance(node, str | bytes):
        return len(node)
    if isinstance(shape := getattr(node, "shape", None), tuple):
        return math.prod(shape)
    ends = (node[0], node[-1]) if type(node) in (list, tuple) and node else (None,)
    if all(isinstance(one, numbers.Number) for one in ends):
        return len(node)  # A list of tokens is too long to visit.
    pairs = tree.children(node)
    return 1 if pairs is None else sum(size_of(child) for _, child in pairs)


def width_of(batch: Any) -> int:
    """The tokens of each row: the longest second dimension of its integers, else of its floats."""
    tables = [leaf for _, leaf in tree.leaves(batch) if getattr(leaf, "ndim", 0) > 1]
    tokens = [one for one in tables if "float" not in str(one.dtype)]
    return max([1, *(one.shape[1] for one in tokens or tables)])


def outline_of(batch: Any) -> list[Any]:
    """Equal for two batches with the same keys and values. It waits for a device."""
    return [
        (path, getattr(leaf, "shape", None), getattr(leaf, "dtype", None), tree.fingerprint(leaf))
        for path, leaf in tree.leaves(batch)
    ]


def fields_of(node: Any) -> Any:
    """Its keys and dtypes, whatever its rows. A list may hold rows, so it is not opened."""
    if isinstance(node, list) or (pairs := tree.children(node)) is None:
        return node is not None and str(getattr(node, "dtype", ""))
    if type(node) is tuple:
        return sorted({repr(fields_of(child)) for child in node})
    return sorted((str(key), repr(fields_of(child))) for key, child in pairs)
