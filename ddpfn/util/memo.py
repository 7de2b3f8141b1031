"""Note what a function has captured, to see later what has changed, and to put that back."""

import argparse
import collections
import contextlib
import functools
import itertools
import operator
import random
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from ddpfn.util import captured, dtensor, frames, torch_private, tree

# Anything larger or deeper is taken for data, which is only read.
_MOST_ITEMS, _MOST_BYTES, _MOST_IN_ALL, _DEEPEST = 10_000, 32 << 20, 64 << 20, 12
_MARKED_LEAVES, _MARKED_VALUES = 64, 4096
_OPENED = (
    nn.Module,
    types.SimpleNamespace,
    argparse.Namespace,
    Dataset,
    Sampler,
    captured.Stateful,
)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
MISSING: Any = object()


class Change(NamedTuple):
    #: As a user would write it, such as `loss.calls`.
    name: str
    #: The dict, list, cell, tensor or generator that has changed, and for a dict, the key.
    holder: Any
    key: Any
    before: Any
    now: Any
    put: Callable[[Any], object]
    #: It is part of some object's `state_dict`.
    is_state: bool = False

    @property
    def place(self) -> tuple[int, Any]:
        return id(self.holder), self.key


class Memo:
    """It opens containers, the user's own objects and those with a `state_dict`, and few others."""

    def __init__(
        self, roots: Iterable[tuple[str, Any]], skip: Container[int] = (), weights: bool = False
    ) -> None:
        """With `weights`, parameters are copied too.

        `skip` has the ids of objects to leave out, and the addresses of tensors' memory.
        """
        self._checks: list[Callable[[], Iterable[Change]]] = []
        self._skip, self._weights, self._room = skip, weights, _MOST_IN_ALL
        #: By id, all that it has come across.
        self.seen: dict[int, Any] = {}
        todo = collections.deque((name, value, 0, False) for name, value in roots)
        while todo:
            name, value, depth, is_state = todo.popleft()
            if id(value) not in self.seen and id(value) not in skip and depth < _DEEPEST:
                self.seen[id(value)] = value
                for at, part, in_state in self._note(name, value, is_state):
                    if type(part) not in tree.FIXED:  # It may be a long log of numbers.
                        todo.append((at, part, depth + 1, in_state))

    def __len__(self) -> int:
        """A measure of what `changes` costs."""
        return len(self._checks)

    def changes(self) -> list[Change]:
        return [change for check in self._checks for change in check()]

    def restore(self) -> None:
        for change in self.changes():
            change.put(change.before)

    def _note(self, name: str, value: Any, is_state: bool) -> list[tuple[str, Any, bool]]:
        """Add a check of `value` itself, and return what it refers to."""
        if isinstance(value, Tensor | np.ndarray):
            self._note_values(name, value, is_state)
            own = vars(value) if type(value) in (Tensor, nn.Parameter) else None
            return (
                []
                if own is None
                else self._note_dict(f"{name}.{{}}", own, False, is_users_attribute)
            )
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            self._checks.append(functools.partial(_drawn, name, value, state_of(value)))
        elif isinstance(value, types.FunctionType):
            return self._note_variables(name, value)
        elif isinstance(value, functools.partial):
            parts = [
                (name, value.func),
                *((name, one) for one in value.args),
                *value.keywords.items(),
            ]
            return [(at, part, False) for at, part in parts]
        elif isinstance(value, types.MethodType):
            return [(name, value.__self__, False), (name, value.__func__, False)]
        elif isinstance(value, dict):
            small = len(value) <= _MOST_ITEMS
            return self._note_dict(_escaped(name) + "[{!r}]", value, is_state) if small else []
        elif isinstance(value, tuple | list | set | collections.deque):
            items = list(value) if len(value) <= _MOST_ITEMS else None
            if items is not None and not isinstance(value, tuple):
                self._checks.append(functools.partial(_refilled, name, value, items, is_state))
            return [(f"{name}[{n}]", item, is_state) for n, item in enumerate(items or ())]
        elif frames.is_users(type(value)) or isinstance(value, _OPENED):
            return self._note_object(name or type(value).__name__, value, is_state)
        return []

    def _note_object(self, name: str, value: Any, is_state: bool) -> list[tuple[str, Any, bool]]:
        if type(own := getattr(value, "__dict__", None)) is not dict or isinstance(value, type):
            return []
        pattern, code = (
            _escaped(name) + ".{}",
            [(name, one, False) for one in captured.methods(value)],
        )
        if not isinstance(value, nn.Module):
            return code + self._note_dict(
                pattern, own, is_state or isinstance(value, captured.Stateful)
            )
        parts = self._note_dict(pattern, own, has_extra_state(value), is_users_attribute)
        for table in (torch_private.parameter_table(value), torch_private.buffer_table(value)):
            parts += self._note_dict(pattern, table, True) if isinstance(table, dict) else []
        return code + parts + [(f"{name}.{key}", one, False) for key, one in value.named_children()]

    def _note_dict(
        self, pattern: str, table: dict[Any, Any], is_state: bool, wanted: Any = None
    ) -> list[tuple[str, Any, bool]]:
        # One call, which another thread that adds a key cannot interrupt.
        before = dict.copy(table)
        self._checks.append(functools.partial(_rebound, pattern, table, before, is_state, wanted))
        parts = (p for p in before.items() if type(p[1]) not in tree.FIXED)
        return [(pattern.format(k), v, is_state) for k, v in parts if not wanted or wanted(k)]

    def _note_variables(self, name: str, fn: types.FunctionType) -> list[tuple[str, Any, bool]]:
        cells = captured.cells(fn)
        if frames.is_installed(fn.__code__.co_filename):  # It may be a wrapper round the user's.
            held = (cell.cell_contents for cell in cells.values())
            return [(getattr(one, "__name__", ""), one, False) for one in held if callable(one)]
        parts = [(name, fn.__defaults__, False)]
        for key, cell in cells.items():
            if id(cell) not in self.seen:
                self.seen[id(cell)] = cell
                self._checks.append(functools.partial(_assigned, key, cell, cell.cell_contents))
            parts.append((key, cell.cell_contents, False))
        for prefix, space, used in captured.namespaces(fn):
            before = {key: space[key] for key in used}
            self._checks.append(functools.partial(_reassigned, prefix, space, before))
            parts += [(prefix + key, held, False) for key, held in before.items()]
        return parts

    def _note_values(self, name: str, value: Any, is_state: bool) -> None:
        if isinstance(value, np.ndarray):
            if value.flags.writeable and not value.dtype.hasobject and self._has_room(value):
                self._checks.append(
                    functools.partial(_overwritten, name, value, value.copy(), is_state)
                )
        elif type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
            if (
                value.is_inference()
                or value.is_meta
                or value.is_nested
                or value.grad_fn is not None
            ):
                return
            if torch_private.memory_of(value) in self._skip:
                return
            data, is_weight = value.data, type(value) is nn.Parameter or value.requires_grad
            copy = torch_private.lazy_copy(data) if self._weights else None
            if copy is None and (self._weights or not is_weight) and self._has_room(value):
                copy = data.clone()
            self._checks.append(functools.partial(_written, name, value, data, copy, is_state))

    def _has_room(self, value: Any) -> bool:
        fits = value.nbytes <= min(_MOST_BYTES, self._room)
        self._room -= value.nbytes * fits
        return fits


@contextlib.contextmanager
def restored(*functions: Any, only_after: Any = None) -> Iterator[Memo]:
    """Afterwards, captured metrics, counters, lists and queues are as they were.

    With `only_after`, that holds only if the block has raised an exception of those types.
    """
    memo, wanted = Memo(("", fn) for fn in functions), only_after is None
    try:
        yield memo
    except BaseException as error:
        wanted = only_after is None or isinstance(error, only_after)
        raise
    finally:
        if wanted:
            memo.restore()


def mark(value: Any) -> Any:
    """Something small that is likely to change when `value` does, whatever that holds."""
    found: list[Any] = []
    with contextlib.suppress(Exception):  # It may be of a kind that cannot be read.
        if isinstance(value, GENERATORS):
            return tree.mark(state_of(value))
        found.append(len(value) if isinstance(value, list | dict) else type(value).__name__)
        for _, leaf in itertools.islice(tree.leaves(value), _MARKED_LEAVES):
            is_opaque = isinstance(leaf, tree.Leaf | nn.Module | nn.Parameter)
            found.append(
                None
                if is_opaque
                else tree.glimpse(
                    dtensor.local(leaf) if isinstance(leaf, Tensor) else leaf, _MARKED_VALUES
                )
            )
    return found


def holders(values: Iterable[Any]) -> set[int]:
    """The ids of what may be the holder of a change that these would see. It copies nothing."""
    seen: dict[int, Any] = {}
    collections.deque(captured.held_by(values, (), seen), maxlen=0)
    functions = [one for one in seen.values() if type(one) is types.FunctionType]
    spaces = (space for fn in functions for _, space, _ in captured.namespaces(fn))
    cells = (cell for fn in functions for cell in captured.cells(fn).values())
    tables = (getattr(one, "__dict__", None) for one in seen.values())
    return {*seen, *map(id, (*spaces, *cells, *tables))}


def has_extra_state(module: nn.Module) -> bool:
    """Whether its `state_dict` has more than its parameters and buffers, as a metric's may."""
    is_overridden = type(module).get_extra_state is not nn.Module.get_extra_state
    return is_overridden or any(dict(vars(module).get("_persistent") or {}).values())


def _escaped(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


def is_users_attribute(key: str) -> bool:
    """Whether an attribute is the user's, and not one that torch keeps for itself."""
    torchs = key in torch_private.MODULE_BOOKKEEPING or key == torch_private.INTERCEPTOR
    return key == "training" or not (torchs or key.startswith(("__", torch_private.COMPILERS_MARK)))


def _differs(before: Any, now: Any) -> bool:
    is_plain = type(before) is type(now) and type(now) in tree.FIXED
    return before is not now and not (is_plain and before == now)


def set_item(table: dict[Any, Any], key: Any, value: Any) -> None:
    if value is MISSING:
        table.pop(key, None)
    else:
        table[key] = value


def _rebound(
    pattern: str, table: dict[Any, Any], before: dict[Any, Any], is_state: bool, wanted: Any
) -> Iterator[Change]:
    now = dict.copy(table)
    if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
        return
    for key in before | now:
        old, new = before.get(key, MISSING), now.get(key, MISSING)
        if is_state and isinstance(old, Tensor) and isinstance(new, Tensor):
            old = _where_it_went(old, new)
        if _differs(old, new) and (not wanted or wanted(key)):
            put = functools.partial(set_item, table, key)
            yield Change(pattern.format(key), table, key, old, new, put, is_state)


def _where_it_went(old: Tensor, new: Tensor) -> Tensor:
    """A module that follows the step to its device gets new tensors. That is no change to undo."""
    if old.device == new.device or old.is_meta or new.is_meta:
        return old
    if isinstance(old, nn.Parameter):
        return new
    return new if tree.same_values(moved := old.to(new.device), new) else moved


def _reassigned(prefix: str, space: dict[str, Any], before: dict[str, Any]) -> Iterator[Change]:
    for key, old in before.items():
        if _differs(old, new := space.get(key, MISSING)):
            yield Change(
                prefix + key, space, key, old, new, functools.partial(set_item, space, key)
            )


def _assigned(name: str, cell: types.CellType, before: Any) -> Iterator[Change]:
    with contextlib.suppress(ValueError):  # The variable has been deleted.
        if _differs(before, now := cell.cell_contents):
            yield Change(
                name, cell, None, before, now, functools.partial(setattr, cell, "cell_contents")
            )


def refill(container: Any, items: list[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def _refilled(name: str, container: Any, before: list[Any], is_state: bool) -> Iterator[Change]:
    now = list(container)
    if len(now) != len(before) or any(map(_differs, before, now)):
        yield Change(
            name, container, None, before, now, functools.partial(refill, container), is_state
        )


def _overwritten(
    name: str, array: np.ndarray, before: np.ndarray, is_state: bool
) -> Iterator[Change]:
    if array.tobytes() != before.tobytes():
        yield Change(
            name, array, None, before, array.copy(), functools.partial(np.copyto, array), is_state
        )


def _written(
    name: str, tensor: Tensor, data: Tensor, copy: Tensor | None, is_state: bool
) -> Iterator[Change]:
    """`data` is the memory that it had, and `copy` the values, unless those are too many."""
    now = tensor.data
    if now.device != data.device:  # It has been moved to the run's device.
        return
    if torch_private.address(now) != torch_private.address(data) or now.shape != data.shape:
        point = functools.partial(setattr, tensor, "data")
        yield Change(name, tensor, "data", data, now, point, is_state)
    unwritten = copy is None or torch_private.memory_of(copy) == torch_private.memory_of(data)
    if copy is not None and not unwritten and not tree.same_bits(data, copy):
        # Through `.data`, so that a graph which has saved the tensor can still run its backward.
        yield Change(name, tensor, None, copy, data.clone(), data.copy_, is_state)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def _drawn(name: str, generator: Any, before: Any) -> Iterator[Change]:
    if tree.mark(now := state_of(generator)) != tree.mark(before):
        yield Change(name, generator, None, before, now, functools.partial(set_state, generator))
