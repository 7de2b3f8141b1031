"""Undo what a trial forward writes to its weights through `.data`, which autograd never sees.

A clamp or a pruning mask gives the same weights however often it is applied. A momentum teacher
does not, so it depends on how often a step calls the loss.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.util import torch_private, tree


class Writes:
    def __init__(self) -> None:
        #: The name of a weight that a second call has changed again.
        self.repeated: str | None = None
        #: The names of all that have been written to.
        self.written: set[str] = set()
        self._names: dict[int, str] = {}
        #: For each call of the loss, the tensors that it wrote to and their values before.
        self._calls: list[list[tuple[Tensor, Tensor]]] = []

    def watch(self, params: Mapping[str, Tensor]) -> None:
        self._names = {_memory(param): name for name, param in params.items() if _memory(param)}

    def before_call(self) -> None:
        self._calls.append([])

    def before_write(self, argument: Any) -> None:
        for _, target in tree.leaves(argument):
            if self._calls and _memory(target) in self._names:
                self.written.add(self._names[_memory(target)])
                self._calls[-1].append((target.data, target.data.clone()))

    def undo(self) -> None:
        while self._calls:
            writes = self._calls.pop()
            after = [target.clone() for target, _ in writes] if self._calls else []
            for target, before in reversed(writes):
                target.copy_(before)
            for (target, _), value in zip(writes, after, strict=False):
                eps = torch.finfo(target.dtype).eps if target.is_floating_point() else 0
                if not torch.allclose(target, value, rtol=8 * eps, atol=0, equal_nan=True):
                    self.repeated = self._names[_memory(target)]


def _memory(value: Any) -> int:
    plain = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return torch_private.memory_of(value) if plain else 0
