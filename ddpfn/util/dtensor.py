"""Tensors that may be spread over ranks as DTensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ddpfn.util import subclasses, torch_private, unread

_CUT_EVENLY = "Use a world size that divides its rows, or do not shard that parameter."


def is_sharded(tensor: Any) -> bool:
    # Not isinstance: importing DTensor takes longer than a small run.
    return type(tensor) is not Tensor and hasattr(tensor, "full_tensor")


def whole(tensor: Any) -> Tensor:
    """A collective, if the tensor is sharded."""
    if not is_sharded(tensor):
        return tensor
    if torch_private.is_snapshot(local(tensor.detach())):
        tensor = snapshot(tensor)  # A collective counts as a write, and the copy would be kept.
    # A shard that was put aside on the host is gathered on its mesh's device.
    full = tensor.to(tensor.device_mesh.device_type).full_tensor()
    full = full.wait() if hasattr(full, "wait") else full
    return subclasses.like_a_shard(torch_private.shard_of(tensor), full)


def try_to_gather(path: str, tensor: Any) -> None:
    """Fail now if `whole` would, as it does for a class that lacks an operator. A collective."""
    if not (is_sharded(tensor) and torch_private.is_composite(torch_private.shard_of(tensor))):
        return
    try:
        whole(tensor)
    except (NotImplementedError, ValueError) as error:
        raise ValueError(
            f"The shards of {path} cannot be joined, so it could be neither saved nor returned "
            f"({error}). {_CUT_EVENLY}"
        ) from error


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def snapshot(tensor: Any) -> Tensor:
    """As `torch_private.snapshot`, for a shard too."""
    copy = subclasses.mapped(torch_private.snapshot, local(tensor.detach()))
    return torch_private.with_shard(tensor, copy) if is_sharded(tensor) else copy


def share_memory(first: Any, second: Any) -> bool:
    """Whether they are views of the same values, or one is a snapshot that nothing has written."""
    pair = local(first.detach()), local(second.detach())
    if not all(type(t) is Tensor and t.layout == torch.strided for t in pair):
        return False
    return (
        len({(t.device, t.dtype, t.shape, t.stride(), torch_private.address(t)) for t in pair}) == 1
    )


def shard_like(param: Any, tensor: Any) -> Any:
    """`tensor` sharded as `param` is, if it is a whole tensor of the same shape."""
    is_whole = type(tensor) is Tensor or torch_private.is_composite(tensor)
    if not (is_sharded(param) and is_whole and tensor.shape == param.shape):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    # Every rank has the whole, so nothing need be sent.
    copy = unread.copy(tensor, param.device).detach()
    place = param.device_mesh, param.placements
    if not torch_private.is_composite(copy):
        return distribute_tensor(copy, *place, src_data_rank=None)
    # Its class may know how to take some rows, and no other way to cut.
    rows = torch.arange(len(copy), device=param.device).view(-1, *[1] * (copy.ndim - 1))
    mine = distribute_tensor(rows, *place, src_data_rank=None).to_local().flatten().tolist()
    try:
        shard = copy[mine[0] : mine[-1] + 1]
    except (NotImplementedError, ValueError, IndexError) as error:
        raise ValueError(
            f"A {type(copy).__name__} cannot be cut into these shards ({error}). {_CUT_EVENLY}"
        ) from error
    return torch_private.with_shard(param, subclasses.copy(shard, None))


def total_norm(grads: Iterable[Any]) -> Tensor:
    """The 2-norm of all the gradients, sparse and sharded ones included."""
    by_mesh: dict[Any, list[Tensor]] = {}
    for grad in grads:
        values = grad.coalesce().values() if grad.is_sparse else grad
        if values.dtype == torch.float16:
            values = values.float()  # Finite halves can have a norm that is not.
        by_mesh.setdefault(grad.device_mesh if is_sharded(grad) else None, []).append(values)
    norms = [whole(torch.nn.utils.get_total_norm(part)) for part in by_mesh.values()]
    return norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms)


def scale_(grads: Iterable[Any], factor: float | Tensor) -> None:
    dense = []
    for grad in grads:
        if grad.is_sparse:
            grad.mul_(factor)
        else:
            dense.append(local(grad))
    torch_private.scale_(dense, factor)


def all_finite(grads: Iterable[Any]) -> bool:
    """The norm is the quick test, but that of large, finite values can overflow."""
    grads = list(grads)
    if total_norm(grads).isfinite():
        return True
    values = (grad.coalesce().values() if grad.is_sparse else grad for grad in grads)
    return all(whole((part * 0).sum()) == 0 for part in values)
