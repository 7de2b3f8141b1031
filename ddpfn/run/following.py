"""Bring the modules that a step has captured, such as a teacher or a metric, to its device."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.core.collectives import uncompiled
from ddpfn.run.code import Code
from ddpfn.util import tree


@contextlib.contextmanager
def following(code: Code, device: torch.device) -> Iterator[None]:
    """Afterwards they are where they were, since under a launcher they are the user's own."""
    with contextlib.ExitStack() as stack:
        for _, module in code.holds(nn.Module) if device.type != "cpu" else ():
            if home := _device_of(module):
                stack.callback(module.to, home)
            # torchmetrics has other ways in than a call, and TorchScript takes no hooks.
            kinds: list[Any] = [m for m in module.modules() if hasattr(m, "metric_state")]
            if kinds or isinstance(module, torch.jit.ScriptModule):
                stack.callback(module.to, kinds[0].device if kinds else home)
                module.to(device)
            elif home and home != device:
                stack.callback(_Follower(module, device).stop)
        yield


def _device_of(module: nn.Module) -> torch.device | None:
    """None for a module that has no tensors, or that the user has spread over devices."""
    homes = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    return homes.pop() if len(homes) == 1 and torch.device("meta") not in homes else None


class _Follower:
    """Moves a module when a part of it is first called with a tensor that is on the device.

    So one that the step only reads, or runs on the host on purpose, takes no room there.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._module, self._device = module, device
        hook = functools.partial(uncompiled(_Follower._on_call), self)
        parts = (m for m in module.modules() if not isinstance(m, torch.jit.ScriptModule))
        self._hooks = [part.register_forward_pre_hook(hook, with_kwargs=True) for part in parts]

    def _on_call(self, _: nn.Module, *inputs: Any) -> None:
        tensors = (leaf for _, leaf in tree.leaves(inputs) if isinstance(leaf, Tensor))
        if any(tensor.device == self._device for tensor in tensors):
            self.stop()
            with torch.inference_mode(False):
                self._module.to(self._device)

    def stop(self) -> None:
        for hook in self._hooks:
            hook.remove()
