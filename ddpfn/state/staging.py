"""Put each parameter on its device only when a wrapper first uses it.

Nothing shows beforehand whether a wrapper will shard the model. One that does so block by block
uses a block's parameters, replaces them with shards, and goes on to the next. So the device holds
one whole block at a time, and the model may be larger than the device.
"""

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ddpfn.util import allocator, subclasses, tree, unread

#: What a placeholder answers as its parameter would.
_FACTS = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "dtype", "element_size", "itemsize"),
    *("is_floating_point", "device", "is_meta", "is_cpu", "is_cuda", "requires_grad", "is_leaf"),
}


class Staging(TorchFunctionMode):
    def __init__(
        self,
        params: Mapping[str, nn.Parameter],
        values: Mapping[str, Tensor],
        device: torch.device,
        current: Callable[[str], Any],
        composite: Container[str],
    ) -> None:
        """`current` gives what the model holds under a name right now."""
        super().__init__()
        self._params, self._values, self._device, self._current = params, values, device, current
        self._waiting = {id(param): name for name, param in params.items()}
        self._is_large = sum(t.numel() * t.itemsize for t in values.values()) > allocator.KEPT
        #: Where each parameter was put that the model still holds.
        self.addresses: dict[str, set[int]] = {}
        for name, param in params.items():
            if name in composite:  # A placeholder cannot stand for its class.
                self._place(self._waiting.pop(id(param)))
            else:
                self._empty(name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A property arrives as the `__get__` of its descriptor.
        if self._waiting and getattr(_descriptor(func), "__name__", "") not in _FACTS:
            for part in (*args, *(kwargs or {}).values()):
                for _, leaf in tree.leaves(part) if type(part) in (list, tuple) else [("", part)]:
                    if id(leaf) in self._waiting:
                        self._place(self._waiting.pop(id(leaf)))
        return func(*args, **(kwargs or {}))

    def finish(self) -> None:
        """Place the parameters that the wrapper has not used."""
        while self._waiting:
            self._place(self._waiting.popitem()[1])
        self._free_the_replaced()

    def _empty(self, name: str) -> None:
        value = self._values[name]
        one = torch.zeros((), dtype=value.dtype, device=self._device)
        subclasses.point(self._params[name], one.expand(value.shape))

    def _place(self, name: str) -> None:
        self._free_the_replaced()
        subclasses.point(self._params[name], unread.copy(self._values[name], self._device))
        self.addresses[name] = subclasses.addresses(self._params[name])

    def _free_the_replaced(self) -> None:
        for name in [n for n in self.addresses if self._current(n) is not self._params[n]]:
            if self._is_large:
                allocator.return_freed_memory()
            del self.addresses[name]
            self._empty(name)


def _descriptor(func: Any) -> Any:
    return func.__self__ if getattr(func, "__name__", "") == "__get__" else func
