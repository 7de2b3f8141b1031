"""Sum gradients over ranks in a few large collectives, started while backward still runs."""

import contextlib
import functools
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpfn.comm.group import Group, Wait
from ddpfn.gradients import aliases
from ddpfn.loss.graph import Graph
from ddpfn.util import dtensor, torch_private

_HIDDEN_BACKWARD = (
    "The gradient of {name!r} grew after it had been sent to the other ranks, because a custom "
    "autograd function runs a backward of its own. Use torch.utils.checkpoint for recomputation."
)


def full_gradient(param: Any) -> Tensor:
    """The gradient. Tensor parallelism can leave it as partial sums, which this adds up."""
    if dtensor.is_sharded(param.grad):
        return param.grad.redistribute(placements=param.placements)
    return param.grad


def _zeros(param: Any) -> Tensor:
    return torch.zeros_like(param, dtype=param.grad_dtype)


def _in_memory_order(param: Tensor, may_overwrite: bool = False) -> Tensor:
    """The gradient, with the strides of `param`, in memory that may be overwritten.

    `may_overwrite`: nothing else uses `param.grad`.
    """
    grad = param.grad
    if grad is None:
        return _zeros(param)
    # It may be a view of the gradient of an activation, which backward is still to read.
    fits = not grad.is_sparse and grad.stride() == param.stride()
    if not (fits and (may_overwrite or torch_private.is_sole_holder(grad))):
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
    """How gradients are packed, which all ranks share. It keeps no memory between steps.

    Small gradients are packed together. A large one is a bucket by itself, and is summed where
    autograd left it. Buckets are filled and sent in the order of `params`.
    """

    def __init__(self, params: Mapping[str, Tensor], sparse: set[str], group: Group) -> None:
        self._group, self._params = group, params
        self._loose = [n for n, p in params.items() if n in sparse or dtensor.is_sharded(p)]
        self._buckets: list[list[str]] = []
        dense = {n: p for n, p in params.items() if n not in self._loose and p.numel()}
        filling: dict[Any, tuple[list[str], int]] = {}
        for name, param in dense.items():
            most = group.bucket_bytes(param.device)
            if param.nbytes * 2 >= most:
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
        #: What this rank's gradients are multiplied by before they are sent.
        self.factor = 1.0
        self._sent: list[tuple[dict[str, Tensor], Wait]] = []

    @property
    def can_overlap(self) -> bool:
        """Whether some bucket may be full before backward ends."""
        return len(self._buckets) > 1

    def _send_next(self, unshared: Container[int] = ()) -> None:
        """`unshared` has the ids of the parameters whose gradients are sure to share no memory."""
        names, params = self._buckets[len(self._sent)], self._members[len(self._sent)]
        if len(params) == 1:
            grads = [_in_memory_order(params[0], may_overwrite=id(params[0]) in unshared)]
            flat = _flat(grads[0])
        else:
            parts = _dense_grads(params)
            flat = parts[0].new_empty(sum(map(Tensor.numel, parts)))
            torch_private.copy_(grads := torch_private.unflatten(flat, parts), parts)
        for param in params:
            param.grad = None
        if self.factor != 1:
            flat.mul_(self.factor)
        self._sent.append((dict(zip(names, grads, strict=True)), self._group.start_wide_sum(flat)))

    @contextlib.contextmanager
    def overlapping(self, found: Graph) -> Iterator[None]:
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
                self._send_next(own)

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
        finally:
            for hook in hooks:
                hook.remove()

    def forget(self) -> None:
        """Drop what a backward had sent before it failed."""
        self._sent = []

    def send_the_rest(self) -> None:
        aliases.separate(self._unpacked)
        while len(self._sent) < len(self._buckets):
            self._send_next()

    def finish(self) -> dict[str, Tensor]:
        """The sums."""
        self._group.call = "the gradient sum"
        self._group.record("gradients", self._bytes)
        self.send_the_rest()
        sent, self._sent = self._sent, []
        grads: dict[str, Tensor] = {}
        for sums, wait in sent:
            wait()
            grads |= sums
        for name in self._loose:
            param = self._params[name]
            if self.factor != 1 and param.grad is not None:
                dtensor.scale_([param.grad], self.factor)
            grads[name] = self._sharded(param) if dtensor.is_sharded(param) else self._sparse(param)
        return grads

    def _sharded(self, param: Any) -> Tensor:
        grad = torch.zeros_like(param) if param.grad is None else full_gradient(param).contiguous()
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
