"""Walk and rebuild nested containers: mappings, lists, tuples, dataclasses and attrs classes."""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import types
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from ddpfn.util import torch_private

#: Values of these types hold nothing, and cannot change.
FIXED = {int, float, bool, str, type(None)}

#: It is odd, so that a change of every sign does not cancel.
_COLUMNS = 4093


class Leaf:
    """Base of ddpfn's own values, which a walk does not open."""

    __slots__ = ()


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """The `(key, child)` pairs of a container, or None for a leaf."""
    if isinstance(node, Tensor | Leaf | type | torch.nn.Module | torch.Size):
        return None
    if isinstance(node, list | tuple):
        return list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if isinstance(node, Mapping):
        return list(node.items())
    if dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    if attrs.has(type(node)):
        return [(field.name, getattr(node, field.name)) for field in attrs.fields(type(node))]
    return None


def rebuild(node: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """A container like `node` with these children."""
    if isinstance(node, list | tuple):
        values = [value for _, value in pairs]
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if type(node) is dict:
        return dict(pairs)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        kind: Any = type(node)
        return kind(dict(pairs))
    new = copy.copy(node)
    for key, value in pairs:
        if isinstance(new, MutableMapping):
            new[key] = value
        else:
            object.__setattr__(new, key, value)
    return new


def extend(path: str, key: Any) -> str:
    return f"{path}[{key!r}]"


def leaves(node: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, such as `state['w'][0]`."""
    pairs = children(node)
    if pairs is None:
        yield path, node
    else:
        for key, child in pairs:
            yield from leaves(child, extend(path, key))


def loop_in(node: Any, path: str, outer: tuple[int, ...] = ()) -> str | None:
    """The path at which a container holds itself, so that a walk over it would never end."""
    if id(node) in outer:
        return path
    pairs = children(node) or ()
    found = (loop_in(child, extend(path, key), (*outer, id(node))) for key, child in pairs)
    return next(filter(None, found), None)


@contextlib.contextmanager
def explaining_loops(node: Any, path: str) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        if (found := loop_in(node, path)) is None:
            raise
        raise ValueError(
            f"{found} refers back to a container that holds it, so it has no end. Remove that "
            "reference."
        ) from None


def map_leaves(fn: Callable[[Any], Any], node: Any) -> Any:
    pairs = children(node)
    if pairs is None:
        return fn(node)
    return rebuild(node, [(key, map_leaves(fn, child)) for key, child in pairs])


def map_by_path(fn: Callable[[str, Any], Any], node: Any, path: str = "") -> Any:
    """Map each `(path, leaf)`, in the order of the paths.

    Ranks may have built their dicts in different orders, so a collective needs this one.
    """
    found = list(leaves(node, path))
    mapped = {n: fn(*found[n]) for n in sorted(range(len(found)), key=lambda n: found[n][0])}
    results = (mapped[n] for n in range(len(found)))
    return map_leaves(lambda _: next(results), node)


def map_tensors(fn: Callable[[Tensor], Any], node: Any) -> Any:
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, node)


def raw_bytes(tensor: Tensor) -> Tensor:
    """A dense tensor's values as a flat uint8 tensor, without a copy where that is possible."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def on_host_in_pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Its `raw_bytes`. Small pieces reuse one block of memory, and new pages are slow to get."""
    raw = raw_bytes(tensor)
    return iter([raw]) if raw.is_cpu else (piece.cpu() for piece in raw.split(8 << 20))


def from_bytes(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def same_bits(a: Tensor, b: Tensor) -> bool:
    """For dense tensors of one shape, dtype and device."""
    if torch_private.is_composite(a):
        return same_values(a, b)
    return torch.equal(raw_bytes(a), raw_bytes(b))


def same_values(a: Tensor, b: Tensor) -> bool:
    """As `torch.equal`, for sparse and composite tensors too."""
    if torch_private.is_composite(a):
        return checksum(a) == checksum(b)
    if a.is_sparse:
        return torch.equal(a.coalesce().values(), b.coalesce().values())
    return torch.equal(a, b)


def checksum(leaf: Any) -> int | None:
    """A checksum of a tensor, array or plain value. None for any other object."""
    if isinstance(leaf, Tensor):
        if leaf.is_meta:
            return checksum(repr(leaf.shape))
        if torch_private.is_composite(leaf):
            parts = (part for _, part in sorted(leaves(attributes(leaf)), key=lambda pair: pair[0]))
            return checksum(repr([checksum(part) for part in parts if isinstance(part, Tensor)]))
        if leaf.is_nested or leaf.layout != torch.strided:
            return checksum(repr(list(map(checksum, _dense_parts(leaf.detach())))))
        # Handing a tensor to NumPy counts as a write, and marks its memory as shared for good.
        found = 0
        for piece in on_host_in_pieces(leaf):
            raw = (ctypes.c_char * len(piece)).from_address(torch_private.address(piece))
            found = zlib.crc32(raw, found)
        return found
    if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
        return zlib.crc32(leaf.tobytes())
    if isinstance(leaf, int | float | str | bytes | None):
        return zlib.crc32(ascii(leaf).encode())
    return None


def quick_checksum(leaf: Any) -> int | None:
    """As `fingerprint`, but a large tensor is read where it lies, at the speed of its memory.

    Its words are laid out as a table, whose rows and columns are summed. A change must cancel in
    both to be missed. The number is for comparing, and is not stored.
    """
    is_plain = type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
    if not is_plain or leaf.is_meta or leaf.is_nested or leaf.is_quantized or leaf.nbytes < 1 << 18:
        return fingerprint(leaf)
    raw = raw_bytes(leaf)
    raw = raw.clone() if raw.storage_offset() % 4 else raw
    end = len(raw) - len(raw) % (4 * _COLUMNS)
    table = raw[:end].view(torch.int32).view(-1, _COLUMNS)
    sums = [raw_bytes(table.sum(dim, dtype=torch.int32)) for dim in (0, 1)]
    return checksum(torch.cat([*sums, raw[end:]]))


def _dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """Those that hold its values. A large graph's adjacency matrix would not fit in dense form."""
    if tensor.is_nested:
        return tensor.unbind()
    if tensor.is_mkldnn:
        return (tensor.to_dense(),)
    sparse = tensor.to_sparse().coalesce()
    return sparse.indices(), sparse.values()


def fingerprint(leaf: Any, depth: int = 6) -> int | None:
    """As `checksum`, but it also looks inside any other object that is not code."""
    if (known := checksum(leaf)) is not None or callable(leaf) or not depth:
        return known
    if isinstance(leaf, set | frozenset | collections.deque | np.ndarray):
        parts = np.ravel(leaf).tolist() if isinstance(leaf, np.ndarray) else list(leaf)
    elif not isinstance(leaf, types.ModuleType) and (held := attributes(leaf)):
        parts = [held[name] for name in sorted(held)]
    else:
        return None
    marks = [repr(fingerprint(part, depth - 1)) for _, part in leaves(parts)]
    return checksum(repr(sorted(marks) if isinstance(leaf, set | frozenset) else marks))


def glimpse(leaf: Any, most: int) -> int | None:
    """As `fingerprint`, but of no more than about `most` values of a large tensor."""
    is_dense = type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout == torch.strided
    if is_dense and not leaf.is_meta and leaf.numel() > most and leaf.is_contiguous():
        leaf = leaf.detach().view(-1)[:: leaf.numel() // most | 1]
    elif isinstance(leaf, np.ndarray) and leaf.size > most:
        leaf = leaf.flat[:: leaf.size // most | 1]
    return fingerprint(leaf, depth=3)


def mark(value: Any) -> int | None:
    """As `fingerprint`, for a container too. A long list of numbers is not visited one by one."""
    if type(value) in (list, tuple) and set(map(type, value)) <= FIXED:
        return checksum(repr(value))
    return checksum(repr([(path, fingerprint(leaf)) for path, leaf in leaves(value)]))


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its `__slots__`."""
    held: Any = object.__getstate__(value)
    parts = held if isinstance(held, tuple) else (held,)
    return {name: item for part in parts if part for name, item in part.items()}


def digest(tensor: Tensor) -> int:
    """As `checksum`, but it also covers the dtype and the shape."""
    kind = zlib.crc32(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    return kind << 32 | (checksum(tensor) or 0)
