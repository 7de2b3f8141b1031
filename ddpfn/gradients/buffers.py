"""Give BatchNorm the global batch's statistics, and make one value of each written buffer."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ddpfn.comm.group import Group
from ddpfn.core import collectives, context
from ddpfn.state.replica import Replica
from ddpfn.util import devices, torch_private, tree
from ddpfn.util.exceptions import SplitError
from ddpfn.util.schedule import is_due

#: The name of a BatchNorm layer's collective.
BATCHNORM = "BatchNorm"


def in_slices_error() -> SplitError:
    return SplitError(
        "A BatchNorm layer in training mode needs all rows of the batch at once, but with_no_sync "
        "runs them in slices. For an exact result, remove with_no_sync, or freeze the layer with "
        "eval(). To normalise each slice by itself, as DDP does, add ddpfn.with_local_statistics()."
    )


def _global_batch_norm(
    layer: str,
    /,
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
    dims = [0, *range(2, x.ndim)]
    # A selection may leave a rank no rows. Their sum is zero, where their mean would be NaN.
    var, mean = torch.var_mean(x, dim=dims, correction=0) if x.numel() else [x.sum(dims)] * 2
    mine = torch.stack([torch.full_like(mean, x.numel() // x.shape[1]), mean, var])
    counts, means, variances = collectives.gather(mine[None], BATCHNORM, f" {layer!r}").unbind(1)
    count = counts.sum(0)
    if len(counts) == 1 and x.numel() == x.shape[1]:
        raise ValueError(
            "BatchNorm: the global batch has one value per channel, so it has no "
            "variance. Drop the last batch, with drop_last=True."
        )
    mean = (counts * means).sum(0) / count.clamp(min=1)
    var = (counts * (variances + (means - mean) ** 2)).sum(0) / count.clamp(min=1)
    with torch.no_grad():
        for running, now in ((running_mean, mean), (running_var, var * count / (count - 1))):
            if running is not None:
                running.lerp_(torch.where(count > 0, now.to(running.dtype), running), momentum)
    scale = torch.rsqrt(var + eps) * (1 if weight is None else weight)
    out = (x - mean.view(shape)) * scale.view(shape)
    return (out if bias is None else out + bias.view(shape)).to(input.dtype)


class _GlobalStatistics(TorchFunctionMode):
    """Replaces only the functional call, so subclasses keep the rest of their `forward`."""

    def __init__(self, layer: str) -> None:
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs.get("training"):
            here = context.current()
            if here.run.group.size > 1 or here.settings.slicing.cuts:
                return _global_batch_norm(self._layer, *args, **kwargs)
        return func(*args, **kwargs)


def _synced_forward(name: str, layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if layer.training or layer.running_mean is None:
        return _with_global_statistics(name, forward, *args, **kwargs)
    return forward(*args, **kwargs)  # A frozen layer must not break a compiled graph.


@collectives.uncompiled
def _with_global_statistics(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _GlobalStatistics(name):
        return forward(*args, **kwargs)


class Statistics:
    """The BatchNorm layers and the buffers of one replica."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        modules = replica.model.named_modules()
        self._layers = {name: m for name, m in modules if isinstance(m, torch_private.BatchNorm)}
        #: For each synchronised layer, the `forward` that the user had set on it, or None.
        self._synced: dict[str, Any] = {}
        self._passes, self._thorough = 0, True
        self._marks: dict[str, tuple[int, ...]] = {}
        #: The buffers that a forward has been seen to change, and those not compared in this pass.
        self._written: set[str] = set()
        self._uncompared: set[str] = set()

    def before_pass(self, here: context.Context, train: bool) -> None:
        if not (self._layers or self._replica.buffers):
            return
        settings = here.settings
        is_split = settings.slicing.cuts or (here.run.group.size > 1 and not here.call.replicated)
        unasked = is_split and not (settings.local_statistics or settings.plain)
        self._synchronise(settings.sync_batchnorm or unasked)
        self._passes += train
        self._uncompared = set()
        at_once = here.run.device.type == "cpu" or not here.run.active
        self._thorough = at_once or is_due(self._passes)
        self._marks = {} if self._thorough else self._marks_now()

    def normalises_batches(self, train: bool) -> bool:
        layers = self._layers.values()
        return any((train and layer.training) or layer.running_mean is None for layer in layers)

    def _marks_now(self) -> dict[str, tuple[int, ...]]:
        live = self._replica.live_buffers(detached=False).items()
        dense = ((name, t) for name, t in live if t.layout == torch.strided)
        return {name: (t.data_ptr(), torch_private.version(t)) for name, t in dense}

    def _synchronise(self, wanted: bool) -> None:
        for name, layer in self._layers.items():
            torchs = isinstance(layer, nn.SyncBatchNorm)
            if (wanted or torchs) and name not in self._synced:
                self._synced[name] = own = vars(layer).get("forward")
                # torch's SyncBatchNorm refuses CPU tensors, and knows nothing of empty ranks.
                kind = torch_private.BatchNorm if torchs else type(layer)
                forward = own or functools.partial(kind.forward, layer)
                vars(layer)["forward"] = functools.partial(_synced_forward, name, layer, forward)
            elif not (wanted or torchs) and name in self._synced:
                del vars(layer)["forward"]
                if own := self._synced.pop(name):
                    vars(layer)["forward"] = own

    def _tracks(self, name: str) -> bool:
        owner, _ = self._replica.buffer_owners[name]
        return isinstance(owner, torch_private.BatchNorm) and owner.training

    def changed(self, before: Mapping[str, Tensor]) -> int:
        """A bit for each buffer that the forward has written to, and a last if a shape is new.

        Comparing values waits for a device, so there most passes go by torch's count of writes.
        """
        live, known = self._replica.live_buffers(), () if self._thorough else self._written
        marks = self._marks and self._marks_now()
        certain = {name for name in live if self._tracks(name) or name in known}
        same = {name for name, mark in marks.items() if mark == self._marks.get(name)}
        self._uncompared = same - certain
        compared = [name for name in live if name not in certain and name not in same]
        found = {name for name in compared if not tree.same_values(live[name], before[name])}
        self._written |= found
        bits = [name in certain or name in found for name in live]
        bits.append(any(live[name].shape != before[name].shape for name in live))
        return sum(bit << index for index, bit in enumerate(bits))

    def reconciled(
        self, before: dict[str, Tensor], bits: int, rows: int, here: context.Context
    ) -> dict[str, Tensor]:
        """The new buffers, equal on all ranks: the mean by rows wherever ranks differ."""
        live, group = self._replica.live_buffers(), here.run.group
        names = [name for index, name in enumerate(live) if bits >> index & 1]
        if self._uncompared:
            # torch does not count a write through `.data`. This keeps it, and drift shows it.
            before = before | {name: live[name] for name in self._uncompared}
        taken = self._uncompared.union(names)
        self._replica.keep_buffers({n: t for n, t in before.items() if n not in taken})
        if not names:
            return before
        new = {name: live[name] for name in names}
        if group.size > 1:
            if bits >> len(live):
                new = _in_one_shape(new, rows, group)
            parts = [live[names[0]].new_full([1], rows, dtype=torch.int64), *new.values()]
            mine = torch.cat(list(map(tree.raw_bytes, parts)))[None][:rows]
            group.record("buffers", mine.nbytes)
            table, _ = group.gather_rows("the buffers", mine)
            weights, *columns = (
                # A copy, since a view needs memory that is aligned for its dtype.
                column.reshape(-1).clone().view(like.dtype).view(len(table), like.numel())
                for column, like in zip(
                    table.split([p.nbytes for p in parts], 1), parts, strict=True
                )
            )
            for name, values in zip(names, columns, strict=True):
                new[name] = _one_value(values, weights).view(new[name].shape)
        return before | new


def _in_one_shape(mine: dict[str, Tensor], rows: int, group: Group) -> dict[str, Tensor]:
    """Where shapes differ, the largest buffer, if the others are its start, as with a cache."""
    shapes = group.gather_objects("the buffers' shapes", {n: t.shape for n, t in mine.items()})
    odd = {n: t for n, t in mine.items() if any(one[n] != t.shape for one in shapes)}
    ranks = [one for one in group.gather_objects("buffers that grew", odd if rows else None) if one]
    for name, tensor in odd.items():
        largest = max((one[name] for one in ranks), key=Tensor.numel)
        for other in (one[name] for one in ranks if one[name].shape != largest.shape):
            start = largest[tuple(map(slice, other.shape))] if other.ndim == largest.ndim else None
            if start is None or not torch.equal(start, other):
                raise RuntimeError(
                    f"The forward gave the buffer {name!r} the shape {tuple(largest.shape)} on one "
                    f"rank and {tuple(other.shape)} on another, with other values. Fill it from "
                    "ddpfn.all_gather(...), so that it is the same on every rank."
                )
        odd[name] = tensor if tensor.shape == largest.shape else largest.to(tensor.device)
    return mine | odd


def _one_value(values: Tensor, weights: Tensor) -> Tensor:
    """Where the rows of `values` are equal, their very bits."""
    agreed = (values == values[:1]).all(0) | values[0].isnan()
    return torch.where(agreed, values[0], _mean(values, weights))


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of the rows. That of integers is rounded up."""
    widest = devices.widest_float(values.device)
    if values.is_floating_point() or values.is_complex():
        wide = values.to(torch.promote_types(values.dtype, widest))
        return ((weights * wide).sum(0) / weights.sum()).to(values.dtype)
    # Only the differences pass through floats, which have too few digits for a large integer.
    first = values[0].long()
    gaps = (weights * (values.long() - first).to(widest)).sum(0) / weights.sum()
    return (first + gaps.ceil().long()).to(values.dtype)


def names_of(bits: int, replica: Replica) -> frozenset[str]:
    """The buffers that `Statistics.changed` has marked, other than BatchNorm's."""
    owners = enumerate(replica.buffer_owners.items())
    return frozenset(
        name
        for index, (name, (owner, _)) in owners
        if bits >> index & 1 and not isinstance(owner, torch_private.BatchNorm)
    )


def bits_of(names: frozenset[str], replica: Replica) -> int:
    """As `Statistics.changed` gives for these buffers, if their shapes may have changed too."""
    bits = [*(name in names for name in replica.buffers), bool(names)]
    return sum(bit << index for index, bit in enumerate(bits))


class BySlice:
    """Gives every slice the same buffers to start from, as if each were a rank of its own."""

    def __init__(self, replica: Replica, names: frozenset[str]) -> None:
        self._replica = replica
        live = replica.live_buffers() if names else {}
        self._before = {name: live[name].clone() for name in names}
        self._after: list[tuple[int, dict[str, Tensor]]] = []

    def end_slice(self, rows: int, last: bool) -> None:
        """After the last, the buffers are the mean by rows wherever the slices differ."""
        if not self._before:
            return
        if rows:
            live = self._replica.live_buffers()
            self._after.append((rows, {name: live[name] for name in self._before}))
        new = {n: self._merged(n) for n in self._before} if last and self._after else self._before
        self._replica.bind_some_buffers(new)

    def _merged(self, name: str) -> Tensor:
        values = [buffers[name] for _, buffers in self._after]
        if any(one.shape != values[0].shape or one.is_sparse for one in values):
            return max(values, key=Tensor.numel)  # As for a cache. The audit checks that it is one.
        table = torch.stack(values).reshape(len(values), values[0].numel())
        rows = torch.tensor([[rows] for rows, _ in self._after]).to(table.device, non_blocking=True)
        return _one_value(table, rows).view(values[0].shape)
