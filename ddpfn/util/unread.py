"""Tensors whose values are fetched or made only when they are wanted, and are not kept.

One is a meta tensor that knows how to get its values. So its shape, dtype and strides can be
checked like any other's, while a model too large for memory is handled one tensor at a time.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import safetensors
import torch
from torch import Tensor

from ddpfn.util import subclasses

_READ = "ddpfn_read"


def tensor(like: Tensor, read: Callable[[], Tensor], dtype: torch.dtype | None = None) -> Tensor:
    new = subclasses.on_meta(like, dtype)
    vars(new)[_READ] = read
    return new


def is_unread(value: Any) -> bool:
    return isinstance(value, Tensor) and _READ in vars(value)


def reader(unread: Tensor) -> Callable[[], Tensor]:
    return vars(unread)[_READ]


def read(value: Tensor) -> Tensor:
    """The values of an unread tensor, in new memory on the host. Any other is returned as it is."""
    if not is_unread(value):
        return value
    found = reader(value)()
    if (found.dtype, found.stride()) != (value.dtype, value.stride()):
        found = torch.empty_like(value, device="cpu").copy_(found)
    return found.requires_grad_(value.requires_grad)


def copy(value: Tensor, device: torch.device | None) -> Tensor:
    """A tensor with the same values in memory of its own. With no device, it stays where it is."""
    if type(value) is Tensor and device is None and not (value.is_meta or value.requires_grad):
        return value.clone()
    return subclasses.copy(read(value), device).requires_grad_(value.requires_grad)


def open_file(path: str | os.PathLike[str]) -> Any:
    """A safetensors file. A mapping of it would keep each page that was read in this process."""
    return safetensors.safe_open(path, "pt", backend="pread")


def in_file(file: Any, key: str) -> Tensor:
    """A tensor of an open file, which stays open for as long as the tensor lives."""
    part = file.get_slice(key)
    if (dtype := FLOATS.get(part.get_dtype())) is None:
        return file.get_tensor(key)
    like = torch.empty(part.get_shape(), dtype=dtype, device="meta")
    return tensor(like, functools.partial(file.get_tensor, key))


FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
