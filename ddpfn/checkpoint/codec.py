"""Values as JSON, with their tensors set aside. Decoding imports nothing that a file names."""

import base64
import collections
import copy
import enum
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from ddpfn import metrics
from ddpfn.metrics.values import BY_STEP
from ddpfn.state import state, walks
from ddpfn.state.state import TrainState
from ddpfn.util import devices, subclasses, torch_private, tree, unread

_SEQUENCES: dict[str, Any] = {k.__name__: k for k in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_OF_TENSORS = ("deque", "sparse", "complex_tensor", "numpy", "metric")
_COMPOSITE_CLASS = "ddpfn_composite_class"
_METRICS: dict[str, Any] = {kind.__name__: kind for kind in BY_STEP}


class Unsavable(TypeError):
    pass


@attrs.frozen
class Stored(tree.Leaf):
    """A tensor that already has its place in a file."""

    file: str
    key: str
    #: The file holds it as pairs of reals.
    is_complex: bool = False


@attrs.frozen
class StoredSubclass(tree.Leaf):
    """A tensor of another class than torch's own, whose parts have their places in a file."""

    kind: str
    #: Its shape, strides and dtype.
    form: tuple[Any, ...]
    #: None for a composite tensor.
    values: Stored | None
    attributes: dict[str, Any]


Place = Stored | StoredSubclass


def in_parts(tensor: Tensor, put: Callable[[Tensor], Stored]) -> Place:
    """Give `put` the plain tensors that make up a whole one."""
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return put(tensor)
    values = None if torch_private.is_composite(tensor) else put(tensor.as_subclass(Tensor))
    held = tree.map_tensors(lambda part: in_parts(part, put), subclasses.attributes(tensor))
    form = tuple(tensor.shape), tensor.stride(), tensor.dtype
    return StoredSubclass(subclasses.name_of(type(tensor)), form, values, held)


def _nowhere(tensor: Tensor) -> Place:
    return in_parts(torch_private.shard_of(tensor), lambda _: Stored("", ""))


class Codec:
    """Takes every class that it may need to build from the state that the run starts from."""

    def __init__(self, start: Any) -> None:
        self._models = list({walks.template_of(s): s for s in walks.states_in(start)}.values())
        self._models = [walks.evolved(s, **dict.fromkeys(state.FIELDS)) for s in self._models]
        self._shapes: dict[str, Any] = {}
        self._enums: dict[str, Any] = {}
        self._learn(walks.opened(start))

    @staticmethod
    def order_of_models(data: Any) -> list[str]:
        """The paths of the states in an encoded value, in the order of their models' numbers."""

        def numbered(node: Any) -> Any:
            if isinstance(node, list):
                return list(map(numbered, node))
            if not isinstance(node, dict):
                return node
            ((tag, body),) = node.items()
            if tag == "TrainState":
                return Stored("", f"{body[0]:08}")
            if tag in (*_MAPPINGS, "object"):
                pairs = body[1] if tag == "object" else body
                return {k: numbered(child) for k, child in pairs if isinstance(k, str | int)}
            return numbered(body) if tag == "tuple" else None

        found = [pair for pair in tree.leaves(numbered(data), "state") if type(pair[1]) is Stored]
        return [path for path, _ in sorted(found, key=lambda pair: pair[1].key)]

    def _learn(self, node: Any) -> None:
        if isinstance(node, enum.Enum):
            self._enums[type(node).__name__] = type(node)
        elif isinstance(node, Tensor) and type(node) is not Tensor:
            self._learn(subclasses.attributes(node))
        elif (pairs := tree.children(node)) is not None:
            if type(node) not in (dict, list, tuple):
                self._shapes[type(node).__name__] = tree.map_tensors(lambda _: None, node)
            for _, child in pairs:
                self._learn(child)

    def check(self, value: Any, path: str) -> None:
        """Raise what `encode` would."""
        self.encode(value, _nowhere, path)

    def encode(self, value: Any, put: Callable[[Tensor], Place], path: str) -> Any:
        def inner(child: Any, key: Any = "") -> Any:
            return self.encode(child, put, path if key == "" else tree.extend(path, key))

        def pairs(items: Any) -> list[Any]:
            return [[inner(key), inner(child, key)] for key, child in items]

        kind, name = type(value), type(value).__name__
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            if _is_plain(value):
                return value
            return [inner(child, index) for index, child in enumerate(value)]
        if kind is Stored:
            stored = {"tensor": [value.file, value.key]}
            return {"complex_tensor": stored} if value.is_complex else stored
        if kind is StoredSubclass:
            return {"subclass": list(map(inner, attrs.astuple(value, recurse=False)))}
        if isinstance(value, Tensor):
            if value.is_sparse:
                sparse = value.coalesce()
                return {"sparse": inner([sparse.indices(), sparse.values(), list(sparse.shape)])}
            return inner(put(value))
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            data = tree.from_bytes(value.tobytes())
            shape = list(value.shape) if isinstance(value, np.ndarray) else None
            return {"numpy": [value.dtype.str, shape, inner(data)]}
        if kind in (float, complex):
            return {name: repr(value)}
        if kind is bytes:
            return {name: base64.b64encode(value).decode()}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        if kind is torch.device or isinstance(value, Path):
            return {"device" if kind is torch.device else "Path": str(value)}
        if self._enums.get(name) is kind:
            return {"enum": [name, value.name]}
        if kind in _SEQUENCES.values():
            return {name: inner(list(value))}
        if kind is collections.deque:
            return {name: inner([list(value), value.maxlen])}
        if kind in _MAPPINGS.values():
            return {name: pairs(value.items())}
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return {name: [value.default_factory.__name__, pairs(value.items())]}
        if kind in _METRICS.values():
            return {name: inner(list(attrs.astuple(value, recurse=False)))}
        if kind is metrics.Dormant:
            return {"metric": [value.kind, inner(value.fields)]}
        if kind is TrainState:
            for number, known in enumerate(self._models):
                if walks.template_of(known) is walks.template_of(value):
                    return {"TrainState": [number, inner(walks.fields_of(value))]}
            raise Unsavable(
                f"with_checkpoints: cannot save {path}, which TrainState.create made during the "
                "run, so a resume could not build it. End the run there, and resume from the same "
                "folder with the new state in with_state."
            )
        if type(self._shapes.get(name)) is kind:
            return {"object": [name, pairs(tree.children(value))]}
        raise Unsavable(
            f"with_checkpoints: cannot save {path}, a {name}. A checkpoint holds no pickles: only "
            "tensors, arrays, numbers, text and containers of them, and those models and "
            "dataclasses that the starting state has too."
        )

    def decode(self, data: Any, get: Callable[[str, str], Tensor]) -> Any:
        def inner(child: Any) -> Any:
            return self.decode(child, get)

        if isinstance(data, list):
            return [inner(child) for child in data]
        if not isinstance(data, dict):
            return data
        ((tag, body),) = data.items()
        if tag == "tensor":
            return get(*body)
        body = inner(body)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](body if tag == "tuple" else tree.map_tensors(unread.read, body))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(body))
        if tag in _METRICS:
            return _METRICS[tag](*tree.map_tensors(unread.read, body))
        if tag == "TrainState":
            if body[0] >= len(self._models):  # Only its fields are wanted, or it will be refused.
                return body[1]
            return walks.evolved(self._models[body[0]], **body[1])
        if tag == "enum":
            return self._enums[body[0]][body[1]] if body[0] in self._enums else body[1]
        if tag == "object":
            shape = self._shapes.get(body[0])
            return dict(body[1]) if shape is None else tree.rebuild(copy.copy(shape), body[1])
        return _SIMPLE[tag](tree.map_tensors(unread.read, body) if tag in _OF_TENSORS else body)


def _is_plain(items: list[Any]) -> bool:
    """Whether JSON takes this list as it is. A long one is too slow to visit item by item."""
    kinds = set(map(type, items))
    if kinds == {list}:
        return _is_plain(list(itertools.chain.from_iterable(items)))
    return kinds <= {bool, int, str} or (kinds == {float} and all(map(math.isfinite, items)))


def _numpy(body: list[Any]) -> Any:
    dtype, shape, data = body
    array = data.numpy().copy().view(dtype)
    return array[0] if shape is None else array.reshape(shape)


def _subclass(body: list[Any]) -> Tensor:
    """Unread, so that its class is needed only if it is."""
    name, (shape, strides, dtype), values, held = body
    like = torch.empty_strided(shape, strides, dtype=dtype, device="meta")

    def read() -> Tensor:
        # Values alone are of use in a plain tensor too, as to `load_weights`.
        if (kind := subclasses.find(name) or (None if values is None or held else Tensor)) is None:
            raise ValueError(
                f"The checkpoint has a tensor of the class {name}, which this process has not "
                "loaded. Import its module first."
            )
        if values is None:
            new = torch_private.composite(kind, like, devices.CPU)
        else:
            new = torch.empty_like(like, device="cpu").copy_(unread.read(values)).as_subclass(kind)
        return subclasses.with_attributes(new, tree.map_tensors(unread.read, held))

    vars(waiting := unread.tensor(like, read))[_COMPOSITE_CLASS] = name if values is None else None
    return waiting


def composite_class(tensor: Tensor) -> str | None:
    """The name of its class if it is composite, or will be once it is read."""
    if torch_private.is_composite(tensor):
        return subclasses.name_of(type(tensor))
    return vars(tensor).get(_COMPOSITE_CLASS)


_SIMPLE: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": complex,
    "device": torch.device,
    "Path": Path,
    "bytes": base64.b64decode,
    "dtype": lambda name: {str(v): v for v in vars(torch).values() if type(v) is torch.dtype}[
        f"torch.{name}"
    ],
    "deque": lambda body: collections.deque(*body),
    "defaultdict": lambda body: collections.defaultdict(_FACTORIES[body[0]], body[1]),
    "sparse": lambda body: torch.sparse_coo_tensor(*body, check_invariants=True),
    # A file aligns its tensors for their own dtype, and complex128 needs twice that of float64.
    "complex_tensor": lambda pairs: torch.view_as_complex(pairs.clone()),
    "numpy": _numpy,
    "subclass": _subclass,
    "metric": lambda body: metrics.Dormant(*body),
}
