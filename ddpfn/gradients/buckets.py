"""Sum gradients over ranks in a few large collectives, started while backward still runs."""

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpfn.comm.group import Group, Wait
from ddpfn.core.shared_update import worth_sharing
from ddpfn.gradients import aliases
from ddpfn.gradients.graph import Graph
from ddpfn.util import dtensor, torch_private

_SMALL = 1 << 20
_HIDDEN_BACKWARD = (
    "The gradient of {name!r} grew after it had been sent to the other ranks, because a custom "
    "autograd function runs a backward of its own. Use torch.utils.checkpoint for recomputation."
)


def settled(param: Any) -> Tensor:
    """The gradient. Tensor parallelism can leave it as partial sums, which this adds up."""
    if dtensor.is_sharded(param.grad):
        return param.grad.redistribute(placements=param.placements)
    return param.grad


def _zeros(param: Any) -> Tensor:
    return torch.zeros_like(param, dtype=param.grad_dtype)


def _in_memory_order(param: Tensor, own: bool = False) -> Tensor:
    """The gradient, with the strides of `param`, in memory that may be overwritten.

    `own` says that its own may be.
    """
    grad = param.grad
    if grad is None:
        return _zeros(param)
    # It may be a view of the gradient of an activation, which backward is still to read.
    fits = not grad.is_sparse and grad.stride() == param.stride()
    if not (fits and (own or torch_private.is_sole_holder(grad))):
        grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad.to_dense())
    return grad


def _flat(grad: Tensor) -> Tensor:
    return grad.as_strided((grad.numel(),), (1,))


def _dense_grads(params: list[Tensor]) -> list[Tensor]:
    return [
        _zeros(p) if (grad := p.grad) is None else grad.to_dense() if grad.is_sparse else grad
        for p in params
    ]


class Buckets:
    """A plan that all ranks share. Between steps, it keeps at most a small last bucket.

    Small gradients are packed together. A large one is a bucket by itself, and is summed where
    autograd left it. Buckets are filled and sent in the order of `params`.
    """

    def __init__(self, params: Mapping[str, Tensor], sparse: set[str], group: Group) -> None:
        self._group, self._params = group, params
        self._loose = [n for n, p in params.items() if n in sparse or dtensor.is_sharded(p)]
        self._buckets: list[list[str]] = []
        dense = {n: p for n, p in params.items() if n not in self._loose and p.numel()}
        # Ranks can each sum only their part of a gradient that is a bucket by itself.
        alone = () if group.overlaps else set(worth_sharing(dense))
        filling: dict[Any, tuple[list[str], int]] = {}
        for name, param in dense.items():
            most = group.bucket_bytes(param.device)
            if param.nbytes * 2 >= most or name in alone:
                self._buckets.append([name])
                continue
            kind = (param.dtype, param.device)
            names, size = filling.pop(kind, ([], 0))
            names.append(name)
            if size + param.nbytes >= most:
                self._buckets.append(names)
            else:
                filling[kind] = (names, size + param.nbytes)
        self._buckets += [names for names, _ in filling.values()]
        self._members = [[params[name] for name in names] for names in self._buckets]
        sizes = {members[0].nbytes for members in self._members if len(members) == 1}
        #: Those that may be summed in place, and any of their size, which may be the same tensor.
        self._unpacked = [p for n, p in params.items() if n in self._loose or p.nbytes in sizes]
        self._bytes = sum(param.numel() * param.itemsize for param in params.values())
        self._sent: list[tuple[dict[str, Tensor], Wait]] = []
        packed = len(self._buckets) == 1 and len(self._buckets[0]) > 1
        #: All the gradients fit in one small bucket.
        self.is_small = packed and not self._loose and self._bytes < _SMALL
        self._kept: tuple[Tensor, list[Tensor], dict[str, Tensor]] | None = None

    def _packed(
        self, index: int, order: Iterable[str], reuse: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A bucket's gradients end to end, and views of them by name in that `order`.

        With `reuse`, a small last bucket is kept and filled again.
        """
        grads = _dense_grads(self._members[index])
        reuse = reuse and index == len(self._buckets) - 1
        if reuse and self._kept is not None:
            flat, views, by_name = self._kept
        else:
            flat = grads[0].new_empty(sum(map(Tensor.numel, grads)))
            views = torch_private.unflatten(flat, grads)
            by_name = dict(zip(self._buckets[index], views, strict=True))
            by_name = {name: by_name[name] for name in order if name in by_name}
            if reuse and flat.nbytes < _SMALL:
                self._kept = flat, views, by_name
        torch_private.copy_(views, grads)
        return flat, by_name

    def _send_next(
        self, in_parts: Container[str], own: Container[int] = (), reuse: bool = False
    ) -> None:
        index = len(self._sent)
        names, params = self._buckets[index], self._members[index]
        if len(params) == 1:
            grad = _in_memory_order(params[0], id(params[0]) in own)
            flat, grads = _flat(grad), {names[0]: grad}
        else:
            flat, grads = self._packed(index, names, reuse)
        for param in params:
            param.grad = None
        partly = len(params) == 1 and names[0] in in_parts
        start = self._group.start_part_sum if partly else self._group.start_wide_sum
        self._sent.append((grads, start(flat)))

    @contextlib.contextmanager
    def overlapping(self, found: Graph, in_parts: Container[str]) -> Iterator[None]:
        """Send each bucket, in order, once the backward inside has reached all its leaves."""
        coming, own = set(map(id, found.leaves)), aliases.sure_to_be_own(found)
        waiting = [{n for n in names if id(self._params[n]) in coming} for names in self._buckets]

        def arrived(index: int, name: str, param: Tensor) -> None:
            if index < len(self._sent):
                raise RuntimeError(_HIDDEN_BACKWARD.format(name=name))
            waiting[index].discard(name)
            while len(self._sent) < len(waiting) - 1 and not waiting[len(self._sent)]:
                if self._buckets[len(self._sent)] == [name] and id(param) not in own:
                    break  # Autograd holds it until this hook returns, so it would be copied.
                self._send_next(in_parts, own)

        # The last bucket has nothing left to overlap with, but its hooks may send the one before.
        hooks = [
            self._params[name].register_post_accumulate_grad_hook(
                functools.partial(arrived, index, name)
            )
            for index, names in enumerate(self._buckets)
            for name in names
        ]
        try:
            yield
        except BaseException:
            self._sent = []  # The step may try again.
            raise
        finally:
            for hook in hooks:
                hook.remove()

    def finish(self, in_parts: Container[str] = (), reuse: bool = False) -> dict[str, Tensor]:
        """The sums. With `reuse`, a later call may overwrite them."""
        self._group.call = "the gradient sum"
        self._group.record("gradients", self._bytes)
        aliases.separate(self._unpacked)
        while len(self._sent) < len(self._buckets):
            self._send_next(in_parts, reuse=reuse)
        sent, self._sent = self._sent, []
        grads: dict[str, Tensor] = {}
        for sums, wait in sent:
            wait()
            grads |= sums
        for name in self._loose:
            param = self._params[name]
            grads[name] = self._sharded(param) if dtensor.is_sharded(param) else self._sparse(param)
        return grads

    def finish_small(self, order: Iterable[str], reuse: bool) -> dict[str, Tensor]:
        """As `finish`, with less to do. Its dict is in that `order`."""
        self._group.call = "the gradient sum"
        self._group.record("gradients", self._bytes)
        flat, grads = self._packed(0, order, reuse)
        self._group.start_wide_sum(flat)()
        return grads

    def _sharded(self, param: Any) -> Tensor:
        grad = torch.zeros_like(param) if param.grad is None else settled(param).contiguous()
        if dtensor.local(grad).numel():
            self._group.start_wide_sum(dtensor.local(grad).view(-1))()
        return grad

    def _sparse(self, param: Tensor) -> Tensor:
        grad = param.grad
        if self._group.any("a sparse gradient", grad is not None and not grad.is_sparse):
            grad = _in_memory_order(param)  # It is tied to a dense layer, or used as one.
            self._group.start_wide_sum(_flat(grad))()
            return grad
        rows = param.new_zeros(0, dtype=torch.int64), param.new_zeros((0, *param.shape[1:]))
        if grad is not None:
            grad = grad.coalesce()
            rows = grad.indices()[0], grad.values()
        indices, values = (self._group.gather_rows("a sparse gradient", part)[0] for part in rows)
        total = torch.sparse_coo_tensor(indices[None], values, param.shape, check_invariants=False)
        return total.coalesce()
