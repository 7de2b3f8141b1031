"""Layers and buffers that look across rows: synchronise them, or reconcile them and warn."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ddpfn import _private, collectives, scope
from ddpfn.replica import Replica


def _global_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    x = input.float() if input.itemsize < 4 else input
    shape = (1, -1) + (1,) * (x.ndim - 2)
    var, mean = torch.var_mean(x, dim=[0, *range(2, x.ndim)], correction=0)
    mine = torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, var])
    counts, means, variances = collectives.gather(mine[None], "with_sync_batchnorm").unbind(1)
    count = counts.sum(0)
    if len(counts) == 1 and x.numel() == x.shape[1]:
        raise ValueError(
            "with_sync_batchnorm: the global batch has one value per channel, so it has no "
            "variance. Drop the last batch, with drop_last=True."
        )
    mean = (counts * means).sum(0) / count
    var = (counts * (variances + (means - mean) ** 2)).sum(0) / count
    with torch.no_grad():
        for running, now in ((running_mean, mean), (running_var, var * count / (count - 1))):
            if running is not None:
                running.lerp_(now.to(running.dtype), momentum)
    scale = torch.rsqrt(var + eps) * (1 if weight is None else weight)
    out = (x - mean.view(shape)) * scale.view(shape)
    return (out if bias is None else out + bias.view(shape)).to(input.dtype)


class _GlobalStatistics(TorchFunctionMode):
    """Replaces only the functional call, so subclasses keep the rest of their `forward`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs.get("training"):
            here = scope.current()
            if here.run.group.size > 1 or here.get("with_no_sync", 1) > 1:
                return _global_batch_norm(*args, **kwargs)
        return func(*args, **kwargs)


@collectives.uncompiled
def _synced_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    # torch's SyncBatchNorm refuses CPU tensors, and knows nothing of ranks without rows.
    kind = _private.BatchNorm if isinstance(layer, nn.SyncBatchNorm) else type(layer)
    with _GlobalStatistics():
        return kind.forward(layer, *args, **kwargs)


class Statistics:
    """The BatchNorm layers and the buffers of one replica."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        modules = replica.model.named_modules()
        self._layers = {name: m for name, m in modules if isinstance(m, _private.BatchNorm)}
        self._synced: bool | None = None

    def synchronise(self, wanted: bool) -> None:
        if wanted != self._synced:
            for layer in self._layers.values():
                vars(layer).pop("forward", None)
                if wanted or isinstance(layer, nn.SyncBatchNorm):
                    vars(layer)["forward"] = functools.partial(_synced_forward, layer)
            self._synced = wanted

    def local_layer(self) -> str | None:
        """A layer that normalises by the statistics of its own slice of the batch."""
        for name, layer in self._layers.items():
            if "forward" not in vars(layer) and (layer.training or layer.running_mean is None):
                return name
        return None

    def _tracks(self, name: str) -> bool:
        owner, _ = self._replica.buffer_owners[name]
        return isinstance(owner, _private.BatchNorm) and owner.training

    def changed(self, before: Mapping[str, Tensor]) -> int:
        """A bit for each buffer that the forward has written to."""
        bits = 0
        for index, (name, now) in enumerate(self._replica.live_buffers().items()):
            # Comparing waits for the device, so it is kept for buffers that may be constant.
            if self._tracks(name) or not _equal(now, before[name]):
                bits |= 1 << index
        return bits

    def reconciled(
        self, before: dict[str, Tensor], bits: int, rows: int, here: scope.Scope
    ) -> dict[str, Tensor]:
        """The new buffers, equal on all ranks: the mean by rows wherever ranks differ."""
        live, group = self._replica.live_buffers(), here.run.group
        names = [name for index, name in enumerate(live) if bits >> index & 1]
        self._replica.keep_buffers({n: t for n, t in before.items() if n not in names})
        if not names:
            return before
        new = {name: live[name] for name in names}
        suspects = [name for name in names if not self._tracks(name)]
        if group.size > 1:
            parts = [tensor.reshape(-1).double() for tensor in new.values()]
            mine = torch.cat([parts[0].new_full((1,), rows), *parts])[None][:rows]
            group.record("buffers", mine.nbytes)
            table, _ = group.gather_rows("the buffers", mine)
            weights, table = table[:, :1], table[:, 1:]
            agreed = (table == table[:1]).all(0) | table[0].isnan()
            merged = torch.where(agreed, table[0], (weights * table).sum(0) / weights.sum())
            sizes = [len(part) for part in parts]
            for name, values, same in zip(
                names, merged.split(sizes), agreed.split(sizes), strict=True
            ):
                values = values if new[name].is_floating_point() else values.ceil()
                new[name] = values.view(new[name].shape).to(new[name].dtype, copy=True)
                if name in suspects and not same.all():
                    _warn_buffer(here, name)
        if suspects and here.get("with_no_sync", 1) > 1:
            _warn_buffer(here, suspects[0])
        return before | new


def _equal(a: Tensor, b: Tensor) -> bool:
    if a.is_sparse:
        return _equal(a.coalesce().values(), b.coalesce().values())
    return torch.equal(a, b)


def _warn_buffer(here: scope.Scope, name: str) -> None:
    if not here.get("with_virtual_ranks"):
        here.run.warn_once(
            f"The model writes to its buffer {name!r} in each forward, so the result depends on "
            "how the batch is split; ranks take the mean of their values. Update it from "
            "ddpfn.all_sum(...) and without with_no_sync, or fix the split: with_virtual_ranks(n).",
            topic="buffers",
        )


def warn_local(here: scope.Scope, layer: str) -> None:
    if not here.get("with_virtual_ranks"):
        here.run.warn_once(
            f"BatchNorm layer {layer!r} sees only a slice of each batch, so the result depends on "
            "the world size and the micro-batches. Add with_sync_batchnorm() (without "
            "with_no_sync), or fix the split with with_virtual_ranks(n).",
            topic="BatchNorm",
        )
