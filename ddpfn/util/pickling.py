"""Pickle for other processes: closures by value, and large tensors without extra copies."""

import functools
import importlib
import io
import marshal
import mmap
import os
import pickle
import struct
import sys
import types
import weakref
from collections.abc import Iterator
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from ddpfn.util import tree

_ALIGN = 64
_LARGE = 1 << 16
_complete: weakref.WeakSet[type] = weakref.WeakSet()
#: What `read` has mapped, by address.
_mapped: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
#: The id that each unpickled parameter had in the process that sent it.
_sent_as = WeakIdKeyDictionary()


def sent_as(param: Tensor) -> int | None:
    return _sent_as.get(param)


def _parameter(identity: int, rebuild: Any, args: tuple[Any, ...]) -> Tensor:
    _sent_as[param := rebuild(*args)] = identity
    return param


def _tensor(data: Any, dtype: torch.dtype, view: tuple[Any, ...], device: str, grad: bool) -> Any:
    storage = torch.from_numpy(data).untyped_storage()
    tensor = torch.empty(0, dtype=dtype).set_(storage, *view)
    return tensor.to(device).requires_grad_(grad)


def _fill_class(kind: type, state: tuple[Any, Any, str]) -> None:
    """When a class comes back, cloudpickle would replace its methods with copies of them."""
    if kind not in _complete:
        state[0](kind, state[1])
        kind.__qualname__ = state[2]  # cloudpickle loses it, and registries use it as a key.
        _complete.add(kind)
        if kind.__module__ == "__main__" and kind.__name__.isidentifier():
            # Loader workers send batches by plain pickle, which looks classes up by name.
            vars(sys.modules["__main__"]).setdefault(kind.__qualname__, kind)


class _Pickler(cloudpickle.Pickler):
    """With `whole`, views stay views of one storage and tensors keep their kind of device."""

    def __init__(self, file: IO[bytes], whole: bool, buffer_callback: Any = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self._whole = whole
        self.met: list[Any] = []
        self._storages: dict[tuple[int, int], tuple[Any, Any]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Tensor and obj.layout == torch.strided and not vars(obj):
            if obj.numel() and not (obj.is_quantized or obj.is_meta or obj.is_nested):
                return self._reduce_tensor(obj)
        elif type(obj) is torch.nn.Parameter:
            return _parameter, (id(obj), *obj.__reduce_ex__(5))
        elif isinstance(obj, type | types.FunctionType):
            self.met.append(obj)
        elif isinstance(obj, types.CodeType):
            # cloudpickle drops the file's name, which tracebacks and debuggers need.
            return marshal.loads, (marshal.dumps(obj),)
        elif isinstance(obj, types.ModuleType):
            self.met.append(obj)
            # torch.backends.cudnn and its like are module subclasses, which cloudpickle rejects.
            if type(obj) is not types.ModuleType and sys.modules.get(obj.__name__) is obj:
                return importlib.import_module, (obj.__name__,)
        elif type(obj) is np.memmap and isinstance(obj.base, mmap.mmap) and obj.mode == "r":
            order = "C" if obj.flags.c_contiguous else "F"
            return np.memmap, (obj.filename, obj.dtype, "r", obj.offset, obj.shape, order)
        elif isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):
            # torch refuses these because their classes are made at run time; we send the class.
            return object.__new__, (type(obj),), vars(obj)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            _complete.add(obj)
            return *reduced[:2], (reduced[5], reduced[2], obj.__qualname__), None, None, _fill_class
        return reduced

    def _reduce_tensor(self, obj: Tensor) -> Any:
        plain = obj.detach().resolve_conj().resolve_neg()
        if not self._whole and plain.untyped_storage().nbytes() > plain.nbytes:
            plain = plain.clone()
        storage = plain.untyped_storage()
        key = (storage.data_ptr(), storage.nbytes())
        if key not in self._storages:
            data = torch.empty(0, dtype=torch.uint8, device=plain.device).set_(storage)
            self._storages[key] = (storage, data.cpu().numpy())
        view = (plain.storage_offset(), tuple(plain.shape), plain.stride())
        device = obj.device.type if self._whole else "cpu"
        return _tensor, (self._storages[key][1], obj.dtype, view, device, obj.requires_grad)


def dumps(obj: Any) -> bytes:
    """Pickle a message. Its tensors arrive on the CPU."""
    file = io.BytesIO()
    _Pickler(file, whole=False).dump(obj)
    return file.getvalue()


def write(obj: Any, file: IO[bytes], met: list[Any] | None = None) -> None:
    """Write `obj` so that `read` can use its large buffers where they lie.

    Its functions, classes and modules are added to `met` as they are written.
    """
    spans: list[tuple[int, int]] = []

    def place(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _LARGE:
            return True
        file.write(bytes(-file.tell() % _ALIGN))
        spans.append((file.tell(), raw.nbytes))
        file.write(raw)
        return False

    body = io.BytesIO()
    pickler = _Pickler(body, whole=True, buffer_callback=place)
    pickler.met = [] if met is None else met
    pickler.dump(obj)
    start = file.tell()
    pickle.dump(spans, file)
    file.write(body.getbuffer())
    file.write(struct.pack("q", start))
    file.flush()


def read(fd: int, *, mapped: bool) -> Any:
    """Load what `write` wrote. With `mapped`, readers share its pages until they write to them."""
    with open(f"/proc/self/fd/{fd}", "rb") as file:  # An offset of our own.
        file.seek(-8, os.SEEK_END)
        file.seek(struct.unpack("q", file.read(8))[0])
        spans = pickle.load(file)
        buffers: list[Any] = []
        if mapped and spans:
            view = memoryview(memory := mmap.mmap(fd, 0, access=mmap.ACCESS_COPY))
            _mapped[np.frombuffer(memory, np.uint8).ctypes.data] = memory
            buffers = [view[start : start + size] for start, size in spans]
        else:
            body = file.tell()
            for start, size in spans:
                buffers.append(torch.empty(size, dtype=torch.uint8).numpy())
                file.seek(start)
                file.readinto(buffers[-1])
            file.seek(body)
        return pickle.load(file, buffers=buffers)


def let_go(tensor: Tensor) -> None:
    """Stop holding the pages of an unchanged tensor that `read` mapped. It stays readable."""
    if type(tensor) is Tensor and tensor.layout == torch.strided:
        storage = tensor.untyped_storage()
        for address, memory in _mapped.items():
            if 0 <= (start := storage.data_ptr() - address) < len(memory):
                skip = -start % mmap.PAGESIZE
                size = (storage.nbytes() - skip) // mmap.PAGESIZE * mmap.PAGESIZE
                memory.madvise(mmap.MADV_DONTNEED, start + skip, size)


def is_empty(cell: types.CellType) -> bool:
    return cell == types.CellType()


def parts(obj: Any) -> Iterator[tuple[str, Any]]:
    """What `obj` refers to, each with words for it where a user would know it by name."""
    if isinstance(obj, types.FunctionType):
        named = {n: obj.__globals__[n] for n in obj.__code__.co_names if n in obj.__globals__}
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        named |= {name: cell.cell_contents for name, cell in cells if not is_empty(cell)}
        for name, value in named.items():
            yield f"variable {name!r} of {obj.__name__}", value
        yield f"a default argument of {obj.__name__}", (obj.__defaults__, obj.__kwdefaults__)
    elif isinstance(obj, functools.partial):
        yield "", (obj.func, obj.args, obj.keywords)
    elif isinstance(obj, types.MethodType):
        yield "", obj.__self__
    elif isinstance(obj, dict | list | tuple):
        yield from (("", child) for _, child in tree.children(obj) or ())
    else:
        own = type(obj).__module__.startswith("ddpfn.")
        owner = obj.__name__ if isinstance(obj, type) else type(obj).__name__
        for name, value in tree.children(obj) or getattr(obj, "__dict__", {}).items():
            yield "" if own else f"attribute {name!r} of {owner}", value
        yield "", type(obj)


def culprit(obj: Any) -> str:
    """Say which variable or attribute keeps `obj` from being pickled."""
    trail: list[str] = []
    seen = {id(obj): obj}
    while True:
        for name, part in parts(obj):
            if id(part) not in seen and not pickles(part):
                seen[id(part)] = obj = part
                trail += [name] if name else []
                break
        else:
            return f"{', in '.join(reversed(trail)) or 'it'} holds a {type(obj).__name__}"


def pickles(obj: Any) -> bool:
    try:
        _Pickler(io.BytesIO(), whole=True, buffer_callback=lambda _: False).dump(obj)
    except Exception:
        return False
    return True
