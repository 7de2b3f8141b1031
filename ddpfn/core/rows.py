"""Count, cut and move batches of any ordinary shape."""

import collections
import copy
import enum
import itertools
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from ddpfn.util import devices, tree
from ddpfn.util.cuts import even_parts

_HOOK = "Say what a row is with ddpfn.with_rows(count, cut)."
_WHOLE = (
    *(type(None), str, bytes, numbers.Number, np.generic),
    *(enum.Enum, os.PathLike, torch.dtype, torch.device, torch.Size),
)
# A shorter list of like tensors is taken for fields, such as [anchor, positive, negative].
_MANY = 6
_DICTS = (dict, collections.UserDict)
# The row counts that a part of a batch could have. None: any, because it holds no rows.
_Counts = frozenset[int] | None
_Example = Callable[[int], tuple[Any, int] | None]


class UnclearRows(ValueError):
    """The batch does not show what its rows are."""


class _TwoReadings(UnclearRows):
    """A list is as long as the batch, and so is each of its items."""


@attrs.frozen
class Rows:
    """How to count and cut batches: by the user's functions, else by their structure."""

    counter: Callable[[Any], int] | None = None
    cutter: Callable[[Any, int, int], Any] | None = None
    #: From a number of rows, a batch of the data with its rows, or None. It settles whether a list
    #: holds rows or fields, where their numbers are equal: only a list of rows grows with them.
    example: _Example = attrs.field(default=lambda rows: None, eq=False, repr=False)

    def count(self, batch: Any, loaded: int | None = None) -> int:
        """The rows of `batch`. `loaded` is how many the sampler put into it, if known."""
        if type(batch) is tuple and not batch:
            return 0
        if self.counter is not None:
            return int(self.counter(batch))
        if type(batch) in (list, tuple, dict):
            parts = batch.values() if type(batch) is dict else batch
            sizes = {p.shape[0] if type(p) is Tensor and p.ndim else -1 for p in parts}
            if loaded is None and len(batch) >= _MANY and len(sizes) == 1 and _are_alike(batch):
                raise UnclearRows(
                    f"Cannot count the rows of a list of {len(batch)} like tensors, which may be "
                    f"rows or fields. Stack rows, and put fields in a tuple. {_HOOK}"
                )
            if len(sizes) == 1 and (size := sizes.pop()) >= 0 and loaded in (None, size):
                return size
        with tree.explaining_loops(batch, "batch"):
            return _count(batch, loaded)

    def cut(self, batch: Any, rows: int, start: int, stop: int, collated: bool = False) -> Any:
        """A batch that the user's own function has `collated` may be a list of rows."""
        if self.cutter is not None:
            return self.cutter(batch, start, stop)
        return _cut(batch, rows, slice(start, stop), "batch", self.example, collated)

    def slices(
        self, batch: Any, rows: int, parts: int, collated: bool, group_size: int = 1
    ) -> list[tuple[Any, int]]:
        """Up to `parts` slices with their sizes, none empty. Each has whole groups, if all can."""
        unit = 1 if rows % group_size else group_size
        parts = min(parts, rows // unit)
        if parts <= 1:
            return [(batch, rows)] * parts
        bounds = [(a * unit, b * unit) for a, b in even_parts(rows // unit, parts)]
        try:
            return [(self.cut(batch, rows, a, b, collated), b - a) for a, b in bounds]
        except _TwoReadings:
            return [(batch, rows)]  # It is a small batch, and left whole it gives the same answer.

    def share(self, batch: Any, rank: int, size: int) -> tuple[Any, int]:
        """One rank's share of a global batch, and its rows."""
        start, stop = even_parts(rows := self.count(batch), size)[rank]
        share = self.cut(batch, rows, start, stop) if stop > start else self.empty(batch, rows)
        return share, stop - start

    def joined(self, batches: list[Any], first_rows: int, *, pad: bool) -> Any:
        """The batches as one.

        With `pad`, zeros fill in where their widths differ, and the first gives what holds no rows.
        Without it, such a difference is an error.
        """
        return _join(batches, self.empty(batches[0], first_rows), "batch", pad)

    def empty(self, batch: Any, loaded: int | None) -> Any:
        """`batch` with no rows, or `()` for a kind of batch that cannot be empty."""
        try:
            empty = self.cut(batch, self.count(batch, loaded), 0, 0)
            return empty if self.count(empty, 0) == 0 else ()
        except UnclearRows:
            return ()


def to_device(batch: Any, device: torch.device) -> Any:
    def move(node: Any) -> Any:
        if isinstance(node, Tensor):
            return devices.uploaded(node, device)
        if isinstance(node, PackedSequence):  # It keeps its sizes on the host.
            return node.to(device)  # type: ignore[arg-type]
        if (pairs := tree.children(node)) is not None:
            return tree.rebuild(node, [(key, move(child)) for key, child in pairs])
        return node.to(device) if hasattr(node, "to") else node

    with tree.explaining_loops(batch, "batch"):
        return move(batch)


def own_dicts(batch: Any) -> Any:
    """`batch.pop("labels")` in a loss must spare the caller's batch, which may be run again."""
    if type(batch) in (list, tuple):
        return type(batch)([p if type(p) is Tensor else _own_dict(p) for p in batch])
    return _own_dict(batch)


def _own_dict(batch: Any) -> Any:
    return copy.copy(batch) if isinstance(batch, _DICTS) else batch


def _join(parts: list[Any], empty: Any, path: str, pad: bool) -> Any:
    """`empty` is the first part with no rows, which shows the dimension that they lie along."""
    first = parts[0]
    if _is_graphs(first):
        return first.from_data_list([graph for part in parts for graph in part.to_data_list()])
    if _is_array(first) and _is_array(empty) and first.shape != empty.shape:
        axis = next(n for n, size in enumerate(first.shape) if size != empty.shape[n])
        return _join_arrays(parts, axis, path, pad)
    if (pairs := tree.children(first)) is None:
        if not pad and len(set(map(tree.fingerprint, parts))) > 1:
            raise UnclearRows(f"{path} holds no rows, and differs between them")
        return first
    if _is_list(first) and not len(empty) and not any(map(_is_graphs, first)):
        return sum(parts[1:], first)
    tables, none = [dict(tree.children(p) or ()) for p in parts], dict(tree.children(empty) or ())
    if any(table.keys() != tables[0].keys() for table in tables):
        raise UnclearRows(f"{path} has other fields in some of them")
    joined = [
        (key, _join([t[key] for t in tables], none.get(key, child), tree.extend(path, key), pad))
        for key, child in pairs
    ]
    return tree.rebuild(first, joined)


def _join_arrays(parts: list[Any], axis: int, path: str, pad: bool) -> Any:
    widths = {(*part.shape[:axis], 0, *part.shape[axis + 1 :]) for part in parts}
    if len(widths) == 1:
        return (torch.cat if isinstance(parts[0], Tensor) else np.concatenate)(parts, axis)
    if not pad:
        shapes = " and ".join(sorted({str(tuple(part.shape)) for part in parts})[:3])
        raise UnclearRows(f"{path} has the shapes {shapes}")
    widest, padded = list(map(max, *widths)), []
    for part in map(torch.as_tensor, parts):
        gaps = [max(most - size, 0) for most, size in zip(widest, part.shape, strict=True)]
        padded.append(F.pad(part, [n for gap in reversed(gaps) for n in (0, gap)]))
    joined = torch.cat(padded, axis)
    return joined if isinstance(parts[0], Tensor) else joined.numpy()


def _are_alike(batch: Any) -> bool:
    """Whether it is a list of arrays of one kind, as the rows of a batch would be."""
    arrays = type(batch) is list and all(_is_array(part) and part.ndim for part in batch)
    return arrays and len({(part.ndim, part.dtype) for part in batch}) == 1


def _is_array(node: Any) -> bool:
    return isinstance(node, Tensor | np.ndarray)


def _is_graphs(node: Any) -> bool:
    return hasattr(node, "from_data_list") and hasattr(node, "num_graphs")


def _is_list(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_fields")


def _agree(parts: list[Any]) -> _Counts:
    known = [counts for counts in map(_counts, parts) if counts is not None]
    return frozenset.intersection(*known) if known else None


def _counts(node: Any) -> _Counts:
    if _is_array(node):
        return frozenset(node.shape[:1]) or None
    if _is_graphs(node):
        return frozenset([node.num_graphs])
    pairs = tree.children(node)
    if pairs is None:
        return None
    if not _is_list(node):
        return _agree([child for _, child in pairs])
    # A list may hold rows (strings, per-image dicts) or fields (two views of each image).
    fields = None if all(isinstance(item, Mapping) for item in node) else _agree(list(node))
    return frozenset([len(node)]) | (fields or frozenset())


def _like_samples(batch: Any) -> bool:
    """Whether a top-level list looks like uncollated samples rather than `[inputs, targets]`."""
    shapes = {tuple(key for key, _ in tree.children(item) or ()) for item in batch}
    return isinstance(batch, list) and len(shapes) == 1 and shapes != {()}


def _count(batch: Any, loaded: int | None) -> int:
    counts = _counts(batch)
    if _is_list(batch) and (fields := _agree(list(batch))) is not None:
        as_rows = _like_samples(batch) or (loaded == len(batch) and isinstance(batch, list))
        counts = fields | {len(batch)} if as_rows else fields
    if counts is None:
        if loaded is not None:
            return loaded
        if all(isinstance(leaf, _WHOLE) or _is_array(leaf) for _, leaf in tree.leaves(batch)):
            return 1
        raise UnclearRows(f"Cannot count the rows of a {type(batch).__name__}. {_HOOK}")
    if loaded is not None and loaded in counts:
        return loaded
    if loaded is None and len(counts) == 1:
        return next(iter(counts))
    given = "" if loaded is None else f"{loaded} rows were loaded, "
    raise UnclearRows(f"Cannot count the rows of the batch: {given}{_sizes(batch)}. {_HOOK}")


def _sizes(batch: Any) -> str:
    found: dict[int, str] = {}

    def visit(node: Any, path: str) -> None:
        if (_is_array(node) and node.ndim) or (_is_list(node) and node is not batch):
            found.setdefault(len(node), path)
        for key, child in tree.children(node) or ():
            visit(child, tree.extend(path, key))

    visit(batch, "batch")
    return ", ".join(f"{path} has {size}" for size, path in itertools.islice(found.items(), 6))


def _cut(
    node: Any, rows: int, part: slice, path: str, example: _Example, collated: bool = False
) -> Any:
    if isinstance(node, _WHOLE) or (_is_array(node) and not node.ndim):
        return node
    if _is_array(node):
        if len(node) != rows:
            raise UnclearRows(f"Cannot cut {rows} rows: {path} has {len(node)}. {_HOOK}")
        return node[part]
    if _is_graphs(node) and part.stop > part.start:
        return node.from_data_list(node.to_data_list()[part])
    pairs = tree.children(node)
    if pairs is None:
        raise UnclearRows(f"Cannot cut {path}, a {type(node).__name__}, into rows. {_HOOK}")
    if _is_list(node):
        top = path == "batch"
        as_fields = rows in (_agree(list(node)) or ())
        if not top and all(isinstance(item, Mapping) for item in node):
            as_fields = False
        may_be_rows = not top or _like_samples(node) or (collated and _are_alike(node))
        if not as_fields:
            if len(node) == rows:
                return node[part]
            if _agree(list(node)) is None:
                raise UnclearRows(f"Cannot cut {rows} rows: {path} has {len(node)}. {_HOOK}")
        elif len(node) == rows and may_be_rows:
            if is_rows := _holds_rows(path, rows, example):
                return node[part]
            if is_rows is None and part.stop > part.start:
                raise _TwoReadings(f"{path} could hold {rows} rows or {rows} fields. {_HOOK}")
    cut = [(key, _cut(child, rows, part, tree.extend(path, key), example)) for key, child in pairs]
    return tree.rebuild(node, cut)


def _holds_rows(path: str, length: int, example: _Example) -> bool | None:
    """Whether the list at `path` holds rows, by a batch of another size. None if unclear."""

    def lengths(node: Any, at: str) -> Iterator[int]:
        if at == path and _is_list(node):
            yield len(node)
        for key, child in tree.children(node) or () if path.startswith(at) else ():
            yield from lengths(child, tree.extend(at, key))

    try:
        batch, rows = example(3 if length == 2 else 2) or (None, length)
    except Exception:  # An error in a row or in a collate_fn is for the step that loads it.
        return None
    found = next(lengths(batch, "batch"), None)
    return found == rows if rows != length and found in (rows, length) else None
