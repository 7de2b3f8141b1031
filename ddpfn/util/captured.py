"""Find the objects that a user's function has captured, and undo what extra calls do to them."""

import collections
import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ddpfn.util import closures, frames, pickling, torch_private, tree

# Anything larger or deeper is taken for data, which a loss only reads.
_MOST_ITEMS, _MOST_BYTES, _DEEPEST = 10_000, 32 << 20, 12
_Undo = Callable[[], object]
_CODE = (types.FunctionType, types.MethodType, functools.partial)


def held_by(
    values: Iterable[Any], kinds: tuple[type, ...], seen: dict[int, Any], depth: int = 4
) -> Iterator[Any]:
    """The objects of these `kinds` among `values` and what they refer to, if not yet `seen`."""
    for value in values:
        if id(value) in seen or not depth or isinstance(value, type | types.ModuleType | tree.Leaf):
            continue
        seen[id(value)] = value
        if isinstance(value, kinds):
            yield value
        elif not isinstance(value, list | tuple | dict) or len(value) < 1000:  # Not a dataset.
            for _, part in pickling.parts(value):
                yield from held_by([part], kinds, seen, depth - (not isinstance(part, _CODE)))


def reach(fn: Any) -> dict[int, Any]:
    """`fn` and the functions and other callables that it has captured, by id."""
    seen: dict[int, Any] = {}
    collections.deque(held_by([fn], (), seen), maxlen=0)
    return {
        key: value for key, value in seen.items() if callable(value) or frames.is_users(type(value))
    }


@contextlib.contextmanager
def restored(*functions: Any, only_after: type[BaseException] | None = None) -> Iterator[None]:
    """Afterwards, captured metrics, counters, lists and queues are as they were.

    With `only_after`, that holds only if the block has raised such an exception.
    """
    undos: list[_Undo] = []
    seen: dict[int, Any] = {}
    todo = collections.deque((fn, 0) for fn in functions)
    while todo:
        value, depth = todo.popleft()
        if id(value) not in seen and depth < _DEEPEST:
            seen[id(value)] = value
            parts = _remember(value, undos)  # It may be a long log of numbers.
            todo += ((part, depth + 1) for part in parts if type(part) not in tree.FIXED)
    wanted = only_after is None
    try:
        yield
    except BaseException as error:
        wanted = only_after is None or isinstance(error, only_after)
        raise
    finally:
        for undo in undos if wanted else ():
            undo()


def _remember(value: Any, undos: list[_Undo]) -> list[Any]:
    """Add what undoes a change to `value` itself, and return what it refers to."""
    if isinstance(value, Tensor):
        if type(value) is Tensor and not value.requires_grad and _is_small(value):
            version, copy = torch_private.version(value), value.clone()
            undos.append(lambda: torch_private.version(value) == version or value.copy_(copy))
        return []
    if isinstance(value, types.FunctionType):
        return _remember_variables(value, undos)
    if isinstance(value, functools.partial | types.MethodType):
        return [*(part for _, part in pickling.parts(value)), getattr(value, "__func__", None)]
    if isinstance(value, tuple | list | set | dict | collections.deque):
        if len(value) > _MOST_ITEMS:
            return []
        items = items_of(value)
        if not isinstance(value, tuple):
            undos.append(functools.partial(refill, value, items))
        return items
    opened = frames.is_users(type(value)) or isinstance(
        value, torch.nn.Module | types.SimpleNamespace
    )
    return [vars(value)] if opened and type(getattr(value, "__dict__", None)) is dict else []


def _is_small(tensor: Tensor) -> bool:
    plain = tensor.layout == torch.strided and not tensor.is_inference()
    return plain and tensor.nbytes <= _MOST_BYTES


def _remember_variables(fn: types.FunctionType, undos: list[_Undo]) -> list[Any]:
    cells = [(c, c.cell_contents) for c in fn.__closure__ or () if not closures.is_empty(c)]
    if frames.is_installed(fn.__code__.co_filename):  # It may be a wrapper round the user's.
        return [held for _, held in cells if callable(held)]
    space = fn.__globals__
    named = {name: space[name] for name in fn.__code__.co_names if name in space}
    undos.append(functools.partial(space.update, named))
    undos += [functools.partial(setattr, cell, "cell_contents", held) for cell, held in cells]
    return [*named.values(), *(held for _, held in cells), fn.__defaults__]


def items_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        # One call, which another thread that adds a key cannot interrupt.
        return [part for pair in dict.items(dict.copy(container)) for part in pair]
    return list(container)


def refill(container: Any, items: list[Any]) -> None:
    now = items_of(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
