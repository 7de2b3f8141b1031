"""Devices of any type, through the module that torch has for each, such as `torch.xpu`."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ddpfn.util import tree

CPU = torch.device("cpu")
_SMALL_COPY = 64 << 10


def accelerator_in_use() -> Any:
    """The module of this machine's accelerator, or None while the process has not touched it."""
    if (device := torch.accelerator.current_accelerator()) is None:
        return None
    module = torch.get_device_module(device.type)
    return module if getattr(module, "is_initialized", module.is_available)() else None


def current_index(module: Any) -> int:
    return module.current_device() if hasattr(module, "set_device") else 0


def select(module: Any, index: int) -> None:
    """Make a device this thread's default. Apple's module has one device, and no such call."""
    if hasattr(module, "set_device"):
        module.set_device(index)


def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs and some of Intel's have no float64."""
    if device.type not in _widest:
        try:
            torch.ones(1, dtype=torch.float64, device=device).add(1)
            _widest[device.type] = torch.float64
        except (TypeError, RuntimeError):
            _widest[device.type] = torch.float32
    return _widest[device.type]


_widest = {"cpu": torch.float64, "cuda": torch.float64}


def event_after_queued_work(device: torch.device) -> Any:
    (event := torch.get_device_module(device.type).Event()).record()
    return event


def fetched(tensors: list[Tensor]) -> list[Tensor]:
    """Copies on the host of dense tensors of one device, after a single wait for it."""
    parts = torch.cat(list(map(tree.raw_bytes, tensors))).cpu().split([t.nbytes for t in tensors])
    return [p.clone().view(t.dtype).view(t.shape) for p, t in zip(parts, tensors, strict=True)]


def start_fetching(tensor: Tensor) -> Callable[[], Tensor]:
    """A function that gives a copy on the host, and does not wait for what is queued later."""
    if tensor.is_cpu:
        return lambda: tensor
    copy = tensor.to(CPU, non_blocking=True)
    event = event_after_queued_work(tensor.device)

    def arrived() -> Tensor:
        event.synchronize()
        return copy

    return arrived


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. Its copy runs beside what is queued there, and the host does not wait.

    A copy from memory that is not pinned would first wait for all that work, unless it is small.
    """
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    is_large = is_dense and tensor.is_cpu and tensor.nbytes >= _SMALL_COPY
    if not is_large or tensor.requires_grad or device.type == "cpu":
        return tensor.to(device, non_blocking=True)
    if not hasattr(module := torch.get_device_module(device.type), "Stream"):
        return tensor.to(device, non_blocking=True)
    # Pinning refuses elements that overlap, as after `expand` or `unfold`. A clone has none.
    pinned = (tensor if tensor.is_contiguous() else tensor.clone()).pin_memory()
    computing, copying = module.current_stream(), _stream_for_copies(device)
    with module.stream(copying):
        copy = pinned.to(device, non_blocking=True)
    computing.wait_stream(copying)
    copy.record_stream(computing)  # Or its memory could be given to the next copy too early.
    return copy


@functools.cache
def _stream_for_copies(device: torch.device) -> Any:
    return torch.get_device_module(device.type).Stream()


class _ForManyShapes:
    """Ranks that are threads may leave it in any order, so only the last puts the flags back."""

    def __init__(self) -> None:
        self._entered, self._before = 0, (False, False)

    def __enter__(self) -> None:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        if not self._entered:
            self._before = cuda.cudnn_sdp_enabled(), cudnn.benchmark
            cuda.enable_cudnn_sdp(self._before[0] and not cuda.mem_efficient_sdp_enabled())
            cudnn.benchmark = False
        self._entered += 1

    def __exit__(self, *_: object) -> None:
        self._entered -= 1
        if not self._entered:
            torch.backends.cuda.enable_cudnn_sdp(self._before[0])
            torch.backends.cudnn.benchmark = self._before[1]


_FOR_MANY_SHAPES, _AS_THEY_ARE = _ForManyShapes(), contextlib.nullcontext()


def for_many_shapes(device: torch.device, wanted: bool) -> contextlib.AbstractContextManager[Any]:
    """Avoid the kernels that cuDNN builds or tunes for each new shape, in up to seconds each."""
    return _FOR_MANY_SHAPES if wanted and device.type != "cpu" else _AS_THEY_ARE


def becomes_idle(device: torch.device, seconds: float) -> bool:
    """Whether it ends its queued work in time. A collective that another rank missed never ends."""
    if device.type == "cpu":
        return True
    event, deadline = event_after_queued_work(device), time.monotonic() + seconds
    while not event.query() and time.monotonic() < deadline:
        time.sleep(0.01)
    return event.query()
