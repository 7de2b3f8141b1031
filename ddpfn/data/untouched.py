"""Read a dataset without leaving a trace in it, so that looking at a few rows changes no run.

A dataset may have a cursor, a cache or a generator of its own, or may change a row in place.
"""

import collections
import contextlib
import copy
import operator
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from ddpfn.util import frames, memo, tree
from ddpfn.util.watching import Watching

_MOST_OPENED, _DEEPEST, _MOST_COPIED_BYTES = 1000, 8, 16 << 20


@contextlib.contextmanager
def restoring(dataset: Any) -> Iterator[None]:
    """Afterwards its attributes, containers, generators and arrays are as they were."""
    with contextlib.ExitStack() as undo:
        seen, todo, room = set(), collections.deque([(dataset, 0)]), _MOST_COPIED_BYTES
        large: list[np.ndarray] = []
        while todo:
            value, depth = todo.popleft()
            if id(value) in seen or depth > _DEEPEST or type(value) in tree.FIXED:
                continue
            seen.add(id(value))
            if not isinstance(value, np.ndarray):
                todo += ((part, depth + 1) for part in _remember(value, undo))
            elif value.flags.writeable and value.nbytes <= room:
                room -= value.nbytes
                undo.callback(_put_back, value, value.copy())
            elif value.flags.writeable:
                large.append(value)
        # A view can be made writeable again only after its base.
        for array in sorted(large, key=lambda array: not isinstance(array.base, np.ndarray)):
            # A row that writes to it then fails, and is left out.
            with contextlib.suppress(ValueError):
                array.setflags(write=True)  # It raises if the flag could not be set again.
                array.setflags(write=False)
                undo.callback(array.setflags, write=True)
        yield


def _put_back(array: np.ndarray, before: np.ndarray) -> None:
    if array.tobytes() != before.tobytes():
        np.copyto(array, before)


def _remember(value: Any, undo: contextlib.ExitStack) -> list[Any]:
    """Add what undoes a change to `value` itself, and return what it refers to."""
    if isinstance(value, memo.GENERATORS) and not isinstance(value, random.SystemRandom):
        undo.callback(memo.set_state, value, memo.state_of(value))
    elif isinstance(value, tuple | list | set | dict | collections.deque):
        items = _items_of(value)
        if not isinstance(value, tuple):
            undo.callback(_refill, value, items)
        return items if len(items) <= _MOST_OPENED else []
    elif isinstance(value, Dataset) or callable(value) or frames.is_users(type(value)):
        own = getattr(value, "__dict__", None)
        return [own] if type(own) is dict and not isinstance(value, Tensor) else []
    return []


def _items_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        # One call, which another thread that adds a key cannot interrupt.
        return [part for pair in dict.items(dict.copy(container)) for part in pair]
    return list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items_of(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    if not isinstance(container, dict):
        return memo.refill(container, items)
    container.clear()
    for key, value in zip(items[::2], items[1::2], strict=True):
        container[key] = value


@contextlib.contextmanager
def undoing_writes() -> Iterator[None]:
    """For one row: a tensor that it changes in place may be a view of the dataset's own."""

    def before_write(argument: Any) -> None:
        for _, target in tree.leaves(argument):
            if isinstance(target, Tensor):
                undo.callback(target.detach().copy_, target.detach().clone())

    with contextlib.ExitStack() as undo, Watching(before_write):
        yield


def copied(rows: list[Any]) -> list[Any]:
    """Rows that can be changed in place. A deep copy of a view would take its whole dataset."""
    return list(map(_copied, rows))


def _copied(node: Any) -> Any:
    if type(node) is list and set(map(type, node)) <= tree.FIXED:
        return node[:]  # A list of tokens is too long to visit.
    if (pairs := tree.children(node)) is not None:
        return tree.rebuild(node, [(key, _copied(child)) for key, child in pairs])
    return node.clone() if isinstance(node, Tensor) else copy.deepcopy(node)
