"""Hold torch's random draws still, so that a row gets the same numbers in a batch of any size."""

from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.util import torch_private
from ddpfn.util.watching import Watching

_NORMAL = 0.3
_RATES = "dropout_p", "dropout"


def overlaps(param: Tensor) -> bool:
    """Whether its rows are overlapping views, as in the audit's stand-in for a sharded weight."""
    return set(param.stride()) == {1} and param.numel() > sum(param.shape)


class Still(Watching):
    """Each draw gives a constant: dropout keeps everything, and a uniform number is `level`."""

    def __init__(self, level: float = 0.03, alone: bool = False) -> None:
        super().__init__(alone=alone)
        self._level = level
        #: Whether anything was drawn, and whether `level` decided a draw.
        self.drew = self.levelled = False
        self.dtypes: set[torch.dtype] = set()
        #: The bytes of the largest tensor that a forward has made.
        self.largest = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._before(func, args, kwargs or {})
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            return self._held(func, torch_private.named_arguments(func, args, kwargs or {}))
        if "backward" in func.__name__:
            # A fused kernel's backward is told the rate again, and few of those are tagged.
            args = torch_private.with_zeros(func, args, _RATES)
        is_cast = func is torch_private.CAST and isinstance(args[0], nn.Parameter)
        if is_cast and overlaps(param := args[0]):
            # Autocast keeps its casts, which at full size would add up to the unsharded model.
            line = param.as_strided([sum(param.shape) - param.ndim + 1], [1])
            out = func(line, **kwargs).as_strided(param.shape, param.stride())
        else:
            out = self._call(func, args, kwargs or {})
        if isinstance(out, Tensor) and out.ndim:
            self.dtypes.add(out.dtype)
            if torch.is_grad_enabled() and not getattr(func, "is_view", False):
                self.largest = max(self.largest, out.numel() * out.itemsize)
        return out

    def _held(self, func: Any, given: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_like")
        # Fused kernels of attention, recurrent layers and dropout take their rate as an argument.
        rate = "p" if "dropout" in name else "dropout_p" if "dropout_p" in given else "dropout"
        if given.get(rate, 0) == 0 and (rate in given or "attention" in name):
            return torch_private.call_by_name(func, given)
        self.drew = True
        for key, still in {rate: 0.0, "training": False, "generator": None}.items():
            given |= {key: still} if key in given else {}
        out = torch_private.call_by_name(func, given)
        if rate not in given and (value := self._value(name, given, out)) is not None:
            out.copy_(value) if isinstance(value, Tensor) else out.fill_(value)
        return out

    def _value(self, name: str, given: dict[str, Any], out: Any) -> Any:
        """None for a kind of draw that is left random."""
        if name in ("bernoulli_", "exponential_"):
            return 1
        if name in ("randn", "normal", "normal_"):
            return given.get("mean", 0) + _NORMAL * given.get("std", 1)
        if name == "randperm":
            return torch.arange(len(out))
        if name == "multinomial":
            best = given["self"].argsort(descending=True, stable=True)
            return best[..., torch.arange(out.shape[-1]) % best.shape[-1]]
        if name not in ("bernoulli", "rand", "uniform_", "randint", "random_"):
            return None
        self.levelled = True
        if name == "bernoulli":
            return given.get("p", given["self"]) > self._level
        low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to", 1))
        value = low + self._level * ((1 if high is None else high) - low)
        return value if name in ("rand", "uniform_") else value // 1
