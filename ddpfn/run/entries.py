"""Read and load the state of any object that has a `state_dict`, entry by entry."""

import contextlib
import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.util import memo, subclasses, torch_private, tree, unread

#: A larger tensor is known by this many of its values, and in a module by its count of writes.
COMPARED = 1 << 16
_MOST_LEAVES = 10_000


def read(one: Any) -> dict[Any, Any]:
    """A module's own `state_dict` leaves out some buffers, and may run hooks of the user's."""
    if not isinstance(one, nn.Module):
        return _state_of(one)
    found = {**dict(one.named_parameters()), **dict(one.named_buffers())}
    if any(map(memo.has_extra_state, one.modules())):
        both = one.named_parameters, one.named_buffers
        tied = {name for named in both for name, _ in named(remove_duplicate=False)}
        found |= {key: value for key, value in _state_of(one).items() if key not in tied}
    return found


def _state_of(one: Any) -> dict[Any, Any]:
    with contextlib.suppress(Exception):  # It may have none until its first use.
        return dict(state) if isinstance(state := one.state_dict(), Mapping) else {"": state}
    return {}


def load(one: Any, entries: dict[Any, Any]) -> None:
    if not isinstance(one, nn.Module):
        one.load_state_dict(entries[""] if "" in entries else _state_of(one) | entries)
        return
    live, extra = {**dict(one.named_parameters()), **dict(one.named_buffers())}, {}
    for key, value in entries.items():
        owner, _, name = key.rpartition(".")
        if key in live:
            _fill(live[key], value)
        elif name in (table := torch_private.buffer_table(one.get_submodule(owner))):
            table[name] = value.clone()  # It was None at first.
        else:
            extra[key] = value
    if extra:
        one.load_state_dict(extra, strict=False)


def _fill(tensor: Tensor, value: Tensor) -> None:
    """In place where that can be, since the user may hold a view of it."""
    is_alike = (tensor.shape, tensor.dtype, tensor.layout) == (
        value.shape,
        value.dtype,
        torch.strided,
    )
    if is_alike and not (tensor.is_meta or torch_private.is_composite(tensor)):
        tensor.data.copy_(value)
    else:
        subclasses.point(tensor, unread.copy(value, tensor.device).detach())


def _leaves(value: Any) -> list[Any]:
    """A long list of numbers counts as one."""
    if type(value) in (list, tuple) and value and type(value[0]) in tree.FIXED:
        return [value]
    pairs = tree.children(value)
    return [value] if pairs is None else [leaf for _, one in pairs for leaf in _leaves(one)]


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def memory(value: Any) -> set[int]:
    dense = (t for t in tensors(value) if t.layout == torch.strided and not t.is_meta)
    return {torch_private.memory_of(torch_private.shard_of(t)) for t in dense} - {0}


def marks(entries: dict[Any, Any], only_tensors: bool = False) -> dict[Any, list[int | None]]:
    def mark(leaf: Any) -> int | None:
        return tree.mark(leaf) if type(leaf) in (list, tuple) else tree.glimpse(leaf, COMPARED)

    parts = tensors if only_tensors else _leaves
    return {key: list(map(mark, parts(value))) for key, value in entries.items()}


def size(entries: dict[Any, Any]) -> int:
    """In bytes, where a Python object counts for the time that it takes to copy."""
    leaves = itertools.islice(_leaves(entries), _MOST_LEAVES)
    return sum(
        leaf.numel() * leaf.itemsize
        if isinstance(leaf, Tensor)
        else getattr(leaf, "nbytes", 1000 * (len(leaf) if type(leaf) in (list, tuple) else 1))
        for leaf in leaves
    )


def copied(entries: dict[Any, Any], to_host: bool) -> dict[Any, Any]:
    def one(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf if callable(leaf) else copy.deepcopy(leaf)
        lazy = torch_private.lazy_copy(leaf.detach()) if to_host else None
        return (
            subclasses.copy(leaf, torch.device("cpu") if to_host else None)
            if lazy is None
            else lazy
        )

    return tree.map_leaves(one, entries)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


def outline(entries: dict[Any, Any]) -> list[Any]:
    """What shows a change without a wait for the device, other than one through `.data`."""
    return [version(x) if isinstance(x, Tensor) else memo.mark(x) for x in _leaves(entries)]
