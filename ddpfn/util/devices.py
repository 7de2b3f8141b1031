"""Devices of any type, through the module that torch has for each, such as `torch.xpu`."""

import time
from typing import Any

import torch
from torch import Tensor

from ddpfn.util import tree

CPU = torch.device("cpu")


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


def fetched(tensors: list[Tensor]) -> list[Tensor]:
    """Copies on the host of dense tensors of one device, after a single wait for it."""
    parts = torch.cat(list(map(tree.raw_bytes, tensors))).cpu().split([t.nbytes for t in tensors])
    return [p.clone().view(t.dtype).view(t.shape) for p, t in zip(parts, tensors, strict=True)]


def becomes_idle(device: torch.device, seconds: float) -> bool:
    """Whether it ends its queued work in time. A collective that another rank missed never ends."""
    if device.type == "cpu":
        return True
    (event := torch.get_device_module(device.type).Event()).record()
    deadline = time.monotonic() + seconds
    while not event.query() and time.monotonic() < deadline:
        time.sleep(0.01)
    return event.query()
