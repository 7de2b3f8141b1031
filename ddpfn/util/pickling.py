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

from ddpfn.util import closures, devices, tree

#: A buffer of at least `LARGE` bytes lies in a file by itself, at a multiple of `ALIGN`.
ALIGN, LARGE = 64, 1 << 16
_complete: weakref.WeakSet[type] = weakref.WeakSet()
#: Each `mapping`, by address.
_mapped: weakref.WeakValueDictionary[int, "_Mapping"] = weakref.WeakValueDictionary()
#: The id that each unpickled parameter had in the process that sent it.
_sent_as = WeakIdKeyDictionary()


def sent_as(param: Tensor) -> int | None:
    return _sent_as.get(param)


def _reduce_parameter(param: Any) -> tuple[Any, ...]:
    """Attributes are set afterwards. As torch's last argument, a cycle would lose them all."""
    rebuild, args = param.__reduce_ex__(5)
    if type(attributes := args[-1]) is not dict:
        return _parameter, (id(param), type(param), rebuild, args)
    bare: tuple[Any, ...] = id(param), type(param), rebuild, (*args[:-1], {})
    return _parameter, bare, attributes, None, None, _set_attributes


def _set_attributes(param: Tensor, attributes: dict[str, Any]) -> None:
    vars(param).update(attributes)


def _parameter(identity: int, kind: type, rebuild: Any, args: tuple[Any, ...]) -> Tensor:
    _sent_as[param := rebuild(*args)] = identity
    param.__class__ = kind  # torch rebuilds a subclass as a plain Parameter.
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
        self.met: dict[int, Any] = {}
        self._cells: closures.Cells = {}
        #: By id, copies on the host of tensors that are on a device.
        self.fetched: dict[int, Tensor] = {}
        self._storages: dict[tuple[int, int], tuple[Any, Any]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, tree.Leaf):  # A message may hold hundreds of metrics.
            return NotImplemented
        self.met[id(obj)] = obj
        if type(obj) is Tensor and obj.layout == torch.strided and not vars(obj):
            if obj.numel() and not (obj.is_quantized or obj.is_meta or obj.is_nested):
                return self._reduce_tensor(obj)
        elif type(obj).__reduce_ex__ is torch.nn.Parameter.__reduce_ex__:
            return _reduce_parameter(obj)
        elif isinstance(obj, type | types.FunctionType):
            return self._reduce_code(obj)
        elif isinstance(obj, types.CodeType):
            # cloudpickle drops the file's name, which tracebacks and debuggers need.
            return marshal.loads, (marshal.dumps(obj),)
        elif isinstance(obj, types.ModuleType):
            # torch.backends.cudnn and its like are module subclasses, which cloudpickle rejects.
            if type(obj) is not types.ModuleType and sys.modules.get(obj.__name__) is obj:
                return importlib.import_module, (obj.__name__,)
        elif type(obj) is np.memmap and isinstance(obj.base, mmap.mmap) and obj.mode == "r":
            order = "C" if obj.flags.c_contiguous else "F"
            return np.memmap, (obj.filename, obj.dtype, "r", obj.offset, obj.shape, order)
        elif isinstance(obj, torch.nn.Module) and parametrize.is_parametrized(obj):
            # torch refuses these because their classes are made at run time; we send the class.
            return object.__new__, (type(obj),), vars(obj)
        return super().reducer_override(obj)

    def _reduce_code(self, obj: type | types.FunctionType) -> Any:
        reduced = super().reducer_override(obj)
        if not isinstance(reduced, tuple) or len(reduced) < 6:  # It goes by name.
            return reduced
        if isinstance(obj, type):
            _complete.add(obj)
            return *reduced[:2], (reduced[5], reduced[2], obj.__qualname__), None, None, _fill_class
        return closures.sharing_cells(obj, reduced, self._cells)

    def _reduce_tensor(self, obj: Tensor) -> Any:
        plain = self.fetched.get(id(obj), obj).detach().resolve_conj().resolve_neg()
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


class _Survey(_Pickler):
    """Notes the small tensors that are on a device, and leaves them out."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, whole=False)
        self.found: dict[torch.device, list[Tensor]] = {}

    def _reduce_tensor(self, obj: Tensor) -> Any:
        if obj.is_cpu or obj.nbytes >= LARGE:
            return super()._reduce_tensor(obj)
        self.found.setdefault(obj.device, []).append(obj)
        return int, ()


def dumps(obj: Any) -> bytes:
    """Pickle a message. Its tensors arrive on the CPU, and the small ones cost one wait in all."""
    survey = _Survey(file := io.BytesIO())
    survey.dump(obj)
    if survey.found:
        pickler = _Pickler(file := io.BytesIO(), whole=False)
        for tensors in survey.found.values():
            pickler.fetched.update(zip(map(id, tensors), devices.fetched(tensors), strict=True))
        pickler.dump(obj)
    return file.getvalue()


def write(obj: Any, file: IO[bytes], met: dict[int, Any] | None = None) -> None:
    """Append `obj` so that `read` can use its large buffers where they lie.

    A buffer that lies in a `mapping` of this file is not written again. The parts of `obj`, other
    than built-in values and containers, are added to `met` by id as they are written.
    """
    spans: list[tuple[int, int]] = []
    file.seek(0, os.SEEK_END)

    def place(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < LARGE:
            return True
        found = _find(np.frombuffer(raw, np.uint8).ctypes.data)
        if found and os.path.samestat(found[0].file, os.fstat(file.fileno())):
            spans.append((found[1], raw.nbytes))
            return False
        file.write(bytes(-file.tell() % ALIGN))
        spans.append((file.tell(), raw.nbytes))
        file.write(raw)
        return False

    body = io.BytesIO()
    pickler = _Pickler(body, whole=True, buffer_callback=place)
    pickler.met = {} if met is None else met
    pickler.dump(obj)
    start = file.tell()
    pickle.dump(spans, file)
    file.write(body.getbuffer())
    file.write(struct.pack("q", start))
    file.flush()


class _Mapping(mmap.mmap):
    file: os.stat_result


def mapping(fd: int) -> memoryview:
    """A file's bytes. Processes share its pages until they write to them."""
    memory = _Mapping(fd, 0, access=mmap.ACCESS_COPY)
    memory.file = os.fstat(fd)
    _mapped[np.frombuffer(memory, np.uint8).ctypes.data] = memory
    return memoryview(memory)


def _find(address: int) -> tuple[_Mapping, int] | None:
    """The mapping that holds an address, and the offset in it."""
    places = ((memory, address - first) for first, memory in _mapped.items())
    return next(((memory, start) for memory, start in places if 0 <= start < len(memory)), None)


def read(fd: int, *, mapped: bool) -> Any:
    """Load what `write` wrote. With `mapped`, its large buffers stay in a `mapping` of the file."""
    return read_from(mapping(fd), mapped=mapped)


def read_from(view: memoryview, *, mapped: bool) -> Any:
    """As `read`, from the bytes of the file."""
    body = io.BytesIO(view[struct.unpack("q", view[-8:])[0] :])
    buffers: list[Any] = [view[start : start + size] for start, size in pickle.load(body)]
    if not mapped:
        buffers = [torch.frombuffer(one, dtype=torch.uint8).clone().numpy() for one in buffers]
    return pickle.load(body, buffers=buffers)


def let_go(tensor: Tensor) -> None:
    """Stop holding the pages of a tensor that lies in a mapping. Any writes to it are lost."""
    if type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided:
        storage = tensor.untyped_storage()
        if found := _find(storage.data_ptr()):
            skip = -found[1] % mmap.PAGESIZE
            size = (storage.nbytes() - skip) // mmap.PAGESIZE * mmap.PAGESIZE
            found[0].madvise(mmap.MADV_DONTNEED, found[1] + skip, size)


def parts(obj: Any) -> Iterator[tuple[str, Any]]:
    """What `obj` refers to, each with words for it where a user would know it by name."""
    if isinstance(obj, types.FunctionType):
        named = {n: obj.__globals__[n] for n in obj.__code__.co_names if n in obj.__globals__}
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        named |= {name: cell.cell_contents for name, cell in cells if not closures.is_empty(cell)}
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
    seen = {id(obj): obj}

    def ends(obj: Any, trail: tuple[str, ...]) -> Iterator[tuple[bool, str]]:
        """Each with whether it may have failed only by leading back to an earlier part."""
        leads_back, is_end = False, True
        for name, part in parts(obj):
            leads_back |= id(part) in seen
            if id(part) not in seen and not pickles(part):
                seen[id(part)], is_end = part, False
                yield from ends(part, (name, *trail) if name else trail)
        if is_end:
            yield leads_back, f"{', in '.join(trail) or 'it'} holds a {type(obj).__name__}"

    doubtful = []
    for leads_back, text in ends(obj, ()):
        if not leads_back:
            return text
        doubtful.append(text)
    return doubtful[0]


def pickles(obj: Any) -> bool:
    try:
        _Pickler(io.BytesIO(), whole=True, buffer_callback=lambda _: False).dump(obj)
    except Exception:
        return False
    return True
