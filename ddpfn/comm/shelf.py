"""A file that takes a run's large tensors one by one, so that a host holds only one copy."""

import contextlib
import os
from typing import IO, Self

import torch
from torch import Tensor

from ddpfn.comm import shared_memory
from ddpfn.comm.group import Group
from ddpfn.util import memory_file, pickling, subclasses, torch_private, tree

#: Below this, a copy for each process costs less than the file descriptor that a mapping keeps.
WORTH_IT = 16 << 20


def room_for(tensor: Tensor) -> int:
    """Its bytes on a shelf, or 0 if it is not kept there."""
    size = tensor.numel() * tensor.itemsize
    dense = tensor.layout == torch.strided and not tensor.is_quantized
    # Of a subclass, a shelf would keep neither the class nor the attributes.
    plain = type(torch_private.shard_of(tensor)) in (Tensor, torch.nn.Parameter)
    fits = size >= pickling.LARGE and dense and plain
    return size + -size % pickling.ALIGN if fits else 0


class Shelf:
    """Every process that has one puts the same tensors on it, and only one of them writes."""

    def __init__(self, file: IO[bytes], writes: bool) -> None:
        self._file, self._writes, self._end = file, writes, 0
        self._memory = pickling.mapping(file.fileno())

    @classmethod
    def in_file(cls, file: IO[bytes], size: int) -> Self:
        file.truncate(size)
        return cls(file, writes=True)

    @classmethod
    def of_host(cls, world: Group, size: int, stack: contextlib.ExitStack) -> Self | None:
        """One for all the ranks of this host, or None where they cannot share it. A collective."""
        file, host = stack.enter_context(memory_file.create()), None
        file.truncate(size)
        with contextlib.suppress(OSError):
            host = shared_memory.host()
        offers = world.gather_objects("placing the result", (host, os.getpid(), file.fileno()))
        _, pid, fd = next(offer for offer in offers if offer[0] == host)
        with contextlib.suppress(OSError):
            if host is not None:
                shared = stack.enter_context(open(f"/proc/{pid}/fd/{fd}", "r+b"))  # noqa: SIM115
                return cls(shared, writes=pid == os.getpid())
        return None

    def put(self, tensor: Tensor) -> Tensor:
        """A tensor on the host, which may be read once the writer has put its own."""
        start, self._end = self._end, self._end + room_for(tensor)
        if start == self._end:
            return subclasses.on_host(tensor)
        strides = torch.empty_like(tensor, device="meta").stride()
        if self._writes:
            order = sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
            self._file.seek(start)
            for piece in tree.on_host_in_pieces(tensor.permute(order)):
                self._file.write(piece.numpy().data)
            self._file.flush()
        flat = torch.frombuffer(self._memory[start : start + tensor.nbytes], dtype=tensor.dtype)
        return flat.as_strided(tensor.shape, strides).detach().requires_grad_(tensor.requires_grad)
