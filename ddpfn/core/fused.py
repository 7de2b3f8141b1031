"""Call torch's fused Adam kernel directly.

That gives the bits of `optimizer.step()`, whose bookkeeping takes longer than a small update.
"""

import ctypes
import functools
import operator
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.core import optim
from ddpfn.util import torch_private

MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


def is_fused(saved: optim.OptState) -> bool:
    return all(group["fused"] and type(group["lr"]) in (int, float) for group in saved["groups"])


def first_slots(param: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those that the optimizer would begin with. The moments take no memory, and are read-only."""
    keys = MOMENTS if group["amsgrad"] else MOMENTS[:2]
    zero = functools.partial(torch.zeros, (), device=param.device)
    moments = {key: zero(dtype=param.dtype).expand(param.shape) for key in keys}
    return {"step": zero(dtype=torch.float32), **moments}


@attrs.frozen
class FusedAdam:
    #: By the number of a group, the kernel's six lists.
    tensors: dict[int, list[list[Tensor]]]
    #: It holds the gradients themselves, and no copy in another layout, so it may be made again.
    lasting: bool
    #: The step counters are float32 and on the CPU.
    _counts_on_host: bool

    @classmethod
    def of(
        cls,
        saved: optim.OptState,
        groups: list[list[str]],
        params: Mapping[str, Tensor],
        grads: Mapping[str, Tensor],
    ) -> "FusedAdam | None":
        """None if the optimizer has something to set up or to refuse."""
        slots = saved["slots"]
        kinds = {(one.dtype, one.device) for n, g in grads.items() for one in (g, params[n])}
        ready = is_fused(saved) and len(kinds) == 1 and slots.keys() >= grads.keys()
        if not ready or any(grad.is_sparse for grad in grads.values()):
            return None
        laid_out = {name: optim.laid_out_like(params[name], grad) for name, grad in grads.items()}
        tensors = {}
        for number, (members, group) in enumerate(zip(groups, saved["groups"], strict=True)):
            if names := [name for name in members if name in grads]:
                mine = [slots[name] for name in names]
                tensors[number] = [
                    [params[name] for name in names],
                    [laid_out[name] for name in names],
                    [one["exp_avg"] for one in mine],
                    [one["exp_avg_sq"] for one in mine],
                    [one["max_exp_avg_sq"] for one in mine] if group["amsgrad"] else [],
                    [one["step"] for one in mine],
                ]
        steps = (slots[name]["step"] for name in grads)
        on_host = all(step.is_cpu and step.dtype is torch.float32 for step in steps)
        return cls(tensors, all(map(operator.is_, grads.values(), laid_out.values())), on_host)

    def step(self, groups: list[dict[str, Any]]) -> None:
        for number, tensors in self.tensors.items():
            if self._counts_on_host:
                # An operator for each would take as long as a small model's whole update.
                for step in tensors[-1]:
                    ctypes.c_float.from_address(step.data_ptr()).value += 1
            else:
                torch_private.add_(tensors[-1], 1)
            torch_private.fused_adam_(tensors, groups[number])
