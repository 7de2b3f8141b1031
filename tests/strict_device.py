"""A second type of device, "strict", for machines that have no accelerator.

Importing this module registers the device for good, and makes it the process's accelerator. Its
tensors lie in host memory and are computed by the CPU's kernels, but torch takes them for another
device's. Like a GPU, it refuses mixed devices and `.numpy()`, and has its own generator and its own
backend for collectives. It counts its live bytes, and the calls in which a host would wait for it.

ddpfn takes its tensors for CUDA's. As there, foreach and fused kernels write straight through a
lazy copy. It has no sparse tensors and no real streams, and each process sees its device under
index 0.
"""

import collections
import contextlib
import functools
import math
import os
import sys
import threading
import traceback
import types
import warnings
import weakref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME, BACKEND = "strict", "strictccl"
aten = torch.ops.aten

#: For each line of code outside torch, how often it has waited for the device.
waits = collections.Counter()
#: The collectives and the waits so far. A test may add marks of its own, to see what came first.
events = []
#: Each thread that has queried an event, and the device that it had selected.
askers = set()
_selected = threading.local()
#: Set it to False to refuse float64, as Apple's GPUs do.
has_float64 = True
#: Set it to True to make events unfinished, as they are behind a collective that waits for a rank.
stalled = False
#: Set it to a number of bytes, to make an allocation fail that would take a process past it.
cap = math.inf
#: By process, since a rank takes over the caller's globals.
_live, _peak = collections.Counter(), collections.Counter()
_generator = torch.Generator()


# What torch expects of a device's module.


def is_available():
    return True


is_initialized = is_available


def _is_in_bad_fork():
    return False


def device_count():
    return 4


def current_device():
    return 0


def set_device(device):
    _selected.index = getattr(device, "index", device)
    if threading.current_thread() is threading.main_thread():
        os.environ["STRICT_DEVICE"] = str(_selected.index)


def claimed():
    """The index that this process has set. A global would be overwritten with the caller's."""
    return int(os.environ["STRICT_DEVICE"])


def manual_seed(seed):
    _generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device=None):
    return _generator.get_state()


def set_rng_state(state, device=None):
    _generator.set_state(state)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def synchronize(device=None):
    _wait()


def memory_allocated():
    return _live[os.getpid()]


def max_memory_allocated():
    return _peak[os.getpid()]


def reset_peak_memory_stats():
    _peak[os.getpid()] = memory_allocated()


class Event:
    def __init__(self, *args, **kwargs):
        pass

    record = wait = __init__

    def synchronize(self):
        _wait()

    def query(self):
        askers.add((threading.current_thread().name, getattr(_selected, "index", None)))
        return not stalled


class Stream(Event, contextlib.nullcontext):
    enter_result = None
    wait_stream = wait_event = Event.record

    def record_event(self):
        return Event()


current_stream = stream = device = Stream

_setup_privateuseone_for_python_backend(NAME, sys.modules[__name__])
DEVICE = torch.device(NAME, 0)


# Memory.


def _wait():
    outside = (
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_stack(None)
        if frame.f_globals.get("__name__", "").split(".")[0] not in ("torch", __name__)
    )
    waits[next(outside, "")] += 1
    events.append("a wait")


class _Block:
    """The host memory behind a storage, and how much of it counts as in use."""

    #: It is either side of a lazy copy.
    shared = False

    def __init__(self, host):
        self.host, self._size = host, [0]
        self.resize(host.nbytes())
        weakref.finalize(self, _count, self._size, 0).atexit = False

    def resize(self, size):
        _count(self._size, size)


def _count(held, size):
    if size > held[0] and memory_allocated() + size - held[0] > cap:
        text = f"{NAME} out of memory. Tried to allocate {size} bytes."
        if torch._C._current_graph_task_id() < 0:
            raise torch.OutOfMemoryError(text)  # In a variable, it would keep its frames alive.
        _Engine.error = torch.OutOfMemoryError(text)
    _live[pid := os.getpid()] += size - held[0]
    _peak[pid] = max(_peak[pid], _live[pid])
    held[0] = size


def _is_here(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def _on_cpu(op, *args, **kwargs):
    """Run a kernel that only rearranges sizes and strides."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def _to_device(host, into=None):
    if not has_float64 and host.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"The {NAME} device has no float64.")
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.block = _Block(memory)
    into = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    place = host.storage_offset(), host.shape, host.stride()
    return _on_cpu(aten.set_.source_Storage_storage_offset, into, storage, *place)


def _to_host(tensor):
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    host = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().block.host, *place)
    return host.conj() if tensor.is_conj() else host


# Kernels.

_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "bincount"}
#: These take integers from the host.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    yield
    _generator.set_state(torch.get_rng_state())
    torch.set_rng_state(hosts)


def _before_write(value):
    for tensor in filter(_is_here, pytree.tree_leaves(value)):
        if (block := tensor.untyped_storage().block).shared:
            block.host, block.shared = block.host.clone(), False


def _lazy_clone(tensor):
    copy = _to_device(_to_host(tensor))
    tensor.untyped_storage().block.shared = copy.untyped_storage().block.shared = True
    return copy


def _compute(op, *args, **kwargs):
    name, lent = op.overloadpacket.__name__, {}
    # See const_data_ptr in torch's ATen/native/cuda/MultiTensorApply.cuh.
    if not name.startswith(("_foreach_", "_fused_")):
        given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
        written = (one for one in op._schema.arguments if one.is_write)
        _before_write([given.get(one.name) for one in written])

    def lend(value):
        if _is_here(value):
            host = _to_host(value)
            lent[id(host)] = value, host, host.data_ptr()
            return host
        is_index = name in _INDEXING and isinstance(value, Tensor) and not value.is_floating_point()
        if isinstance(value, Tensor) and value.ndim and not is_index and op.namespace == "aten":
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {DEVICE} and "
                f"{value.device} in {name}."
            )
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def take_back(value):
        if not isinstance(value, Tensor):
            return value
        return lent[id(value)][0] if id(value) in lent else _to_device(value)

    masks = [i for i in args[1] if i is not None and i.itemsize == 1] if name in _INDEXING else ()
    if name in _READS or masks:
        _wait()
    args, kwargs = pytree.tree_map(lend, (args, kwargs))
    if name.startswith(("bitwise_", "remainder")) and "Tensor" in op.__name__:
        # torch has unwrapped the scalar that it passed as a tensor.
        args = [torch.as_tensor(arg) for arg in args]
    if name == "mse_loss":  # Its CPU kernel uses `out` as scratch space, and would warn of that.
        kwargs["out"].resize_(0)
    draws = torch.Tag.nondeterministic_seeded in op.tags
    with _own_generator() if draws else contextlib.nullcontext():
        result = op(*args, **kwargs)
    for tensor, host, address in lent.values():
        if (host.shape, host.stride(), host.data_ptr()) != (tensor.shape, tensor.stride(), address):
            _to_device(host, into=tensor)  # The kernel has resized its output.
    return pytree.tree_map(take_back, result)


_is_queued = types.SimpleNamespace(on=False)


def _copy(source, target, non_blocking=False):
    source = torch.as_tensor(source)
    # CUDA stages a copy from pageable memory, and first waits for the stream unless it is small.
    is_pageable = not _is_here(source) and not getattr(source, "is_staged", False)
    if (is_pageable and source.nbytes >= 64 << 10) if _is_here(target) else not _is_queued.on:
        _wait()
    _before_write(target)
    ends = (_to_host(one) if _is_here(one) else one for one in (target, source))
    Tensor.copy_(*ends)
    return target


def _empty(size, dtype=None, memory_format=None, **_):
    return _to_device(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return _to_device(torch.empty_strided(size, stride, dtype=dtype))


def _convolution_backward(grad, x, weight, *rest):
    return _compute(aten.convolution_backward.default, grad, x, weight, [grad.shape[1]], *rest)


def _autocast_linear(*tensors):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*(None if one is None else one.to(dtype) for one in tensors))


def _collective(op):
    def run(*args, **kwargs):
        boxed = (one for one in args if isinstance(one, torch.ScriptObject))
        if DEVICE.type not in {d.type for d in dist.ProcessGroup.unbox(next(boxed))._device_types}:
            raise RuntimeError(f"No backend type associated with device type {NAME}")
        events.append(op.overloadpacket.__name__)
        return _compute(op, *args, **kwargs)

    return run


def _operator(name, space=aten):
    packet, _, overload = name.partition(".")
    return getattr(getattr(space, packet), overload or "default")


_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to"
_SETS = "set_.source_Storage_storage_offset set_.source_Storage set_.source_Tensor"
_COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ scatter_ barrier allgather_
    _allgather_base_ allgather_into_tensor_coalesced_ _reduce_scatter_base_
    reduce_scatter_tensor_coalesced_ alltoall_base_"""
#: The optimizers' kernels. torch would turn each into a loop of ordinary operators.
_FOREACH = """_foreach_add_.List _foreach_add_.Scalar _foreach_mul_.Scalar _foreach_lerp_.Scalar
    _foreach_addcmul_.Scalar _foreach_addcdiv_.ScalarList"""
_KERNELS = {
    **{name: functools.partial(_compute, _operator(name)) for name in _FOREACH.split()},
    "_lazy_clone": _lazy_clone,
    "empty.memory_format": _empty,
    "empty_strided": _empty_strided,
    "_copy_from": _copy,
    "convolution_overrideable": lambda *args: _compute(aten.convolution.default, *args),
    "convolution_backward_overrideable": _convolution_backward,
    **{
        name: lambda *args, op=_operator(name), **kwargs: _on_cpu(op, *args, **kwargs)  # noqa: B008
        for name in f"{_VIEWS} {_SETS}".split()
    },
}
_libraries = {space: torch.library.Library(space, "IMPL") for space in ("_", "aten", "c10d")}
with warnings.catch_warnings(action="ignore"):
    _libraries["_"].fallback(_compute, "PrivateUse1")
    _libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _libraries["aten"].impl("linear", _autocast_linear, "AutocastPrivateUse1")
    for _name, _kernel in _KERNELS.items():
        _libraries["aten"].impl(_name, _kernel, "PrivateUse1", allow_override=True)
    for _name in _COLLECTIVES.split():
        _kernel = _collective(_operator(_name, torch.ops.c10d))
        _libraries["c10d"].impl(_name, _kernel, "PrivateUse1", allow_override=True)
dist.Backend.register_backend(BACKEND, dist.ProcessGroupGloo, devices=[NAME])


# What torch does for its own devices in C++, and cannot do for one that is written in Python.


def _patch(owner, name):
    def install(function):
        plain = getattr(owner, name)
        setattr(owner, name, lambda self, *args: function(plain, self, *args))

    return install


@_patch(torch.UntypedStorage, "resize_")
def _resize(plain, storage, size):
    """FSDP frees and refills storages. They keep their memory here, and only the count changes."""
    return storage.block.resize(size) if hasattr(storage, "block") else plain(storage, size)


@_patch(torch.UntypedStorage, "size")
def _size(plain, storage):
    return storage.block._size[0] if hasattr(storage, "block") else plain(storage)


@_patch(torch.UntypedStorage, "resizable")
def _resizable(plain, storage):
    return hasattr(storage, "block") or plain(storage)


@_patch(Tensor, "__deepcopy__")
def _deep_copy(plain, tensor, memo):
    if not _is_here(tensor) or type(tensor) is not Tensor:
        return plain(tensor, memo)
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    return memo.setdefault(id(tensor), copy)


@_patch(Tensor, "record_stream")
def _record_stream(plain, tensor, stream):
    assert isinstance(stream, Stream)


@_patch(Tensor, "pin_memory")
def _pin_memory(plain, tensor):
    (pinned := tensor.clone()).is_staged = True
    return pinned


def _to(tensor, *args, _plain=Tensor.to, **kwargs):
    """torch would want real pinned memory for a copy to the host that does not block."""
    if not (_is_here(tensor) and args == (torch.device("cpu"),) and kwargs.get("non_blocking")):
        return _plain(tensor, *args, **kwargs)
    _is_queued.on = True
    try:
        return _plain(tensor, *args)
    finally:
        _is_queued.on = False


Tensor.to = _to


def _set_data(tensor, new):
    """`param.data = x` may move a parameter between the host and a GPU."""
    if _is_here(tensor) == _is_here(new):
        torch._C.TensorBase.data.__set__(tensor, new)
    else:
        # As in torch, the two do not share a version counter, which `detach` would make them do.
        moved = Tensor._make_subclass(type(tensor), new.data, tensor.requires_grad)
        torch._C._swap_tensor_impl(tensor, moved)


Tensor.data = property(torch._C.TensorBase.data.__get__, _set_data)


class _Engine:
    """On a device written in Python an error inside backward aborts, so it waits for the end."""

    error, plain = None, torch.autograd.Variable._execution_engine

    def __getattr__(self, name):
        return getattr(self.plain, name)

    def run_backward(self, *args, **kwargs):
        result = self.plain.run_backward(*args, **kwargs)
        if _Engine.error is not None:
            try:
                raise _Engine.error
            finally:
                _Engine.error = None
        return result


torch.autograd.Variable._execution_engine = _Engine()


def _is_cuda(tensor):
    """Only to ddpfn, which must take CUDA's path here. torch would call CUDA's own functions."""
    asked_by_ddpfn = sys._getframe(1).f_globals.get("__name__", "").startswith("ddpfn.")
    return torch._C.TensorBase.is_cuda.__get__(tensor) or (asked_by_ddpfn and _is_here(tensor))


Tensor.is_cuda = property(_is_cuda)
