"""Tensors of a library's own class, such as torchao's quantised weights and optimizer slots.

A **composite** tensor has no memory of its own. Its values are in other tensors, which are its
attributes. Its class may know only a few operators, so it is copied attribute by attribute.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.util import torch_private, tree


def attributes(tensor: Tensor) -> dict[str, Any]:
    return {k: v for k, v in tree.attributes(tensor).items() if k != torch_private.PARAMETER_MARK}


def with_attributes(tensor: Tensor, held: dict[str, Any]) -> Tensor:
    for name, value in held.items():
        object.__setattr__(tensor, name, value)
    return tensor


def parts(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor itself, or those that hold the values of a composite one."""
    if not torch_private.is_composite(tensor):
        yield tensor
        return
    for _, held in tree.leaves(attributes(tensor)):
        yield from parts(held) if isinstance(held, Tensor) else ()


def mapped(fn: Callable[[Tensor], Tensor], tensor: Tensor, device: Any = None) -> Tensor:
    """`fn(tensor)`, or a composite tensor on `device` with `fn` applied to each of its parts."""
    if not torch_private.is_composite(tensor):
        return fn(tensor)
    held = tree.map_tensors(lambda part: mapped(fn, part, device), attributes(tensor))
    new = torch_private.composite(type(tensor), tensor, device or tensor.device)
    return with_attributes(new, held)


def like_a_shard(shard: Tensor, whole: Tensor) -> Tensor:
    """`whole` with the class of its composite shard, which gathering may have taken from it."""
    if torch_private.is_composite(whole) or not torch_private.is_composite(shard):
        return whole
    held = attributes(shard)
    form = shard.shape, shard.dtype
    names = [k for k, v in held.items() if isinstance(v, Tensor) and (v.shape, v.dtype) == form]
    if len(names) != 1:
        raise NotImplementedError(f"gathering a {type(shard).__name__} gives a plain tensor")
    new = torch_private.composite(type(shard), whole, whole.device)
    return with_attributes(new, held | {names[0]: whole})


def copy(tensor: Tensor, device: torch.device | None) -> Tensor:
    """A copy out of any graph, with its class and attributes. `unread.copy` also reads it."""
    if torch_private.is_composite(shard := torch_private.shard_of(tensor)) and shard is not tensor:
        return torch_private.with_shard(tensor, copy(shard, device))
    new = mapped(lambda part: part.detach().to(device, copy=True), tensor, device)
    if type(new) is Tensor or torch_private.is_composite(new) or hasattr(new, "full_tensor"):
        return new
    return with_attributes(
        new, tree.map_tensors(lambda part: copy(part, device), attributes(tensor))
    )


def on_host(tensor: Tensor) -> Tensor:
    return (
        tensor.cpu()
        if type(tensor) is Tensor or tensor.is_cpu
        else copy(tensor, torch.device("cpu"))
    )


def on_meta(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if torch_private.is_composite(like):
        like = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
    return torch.empty_like(like.detach(), dtype=dtype, device="meta")


def point(held: Tensor, value: Tensor) -> None:
    """`held.data = value`, where either may be composite."""
    was, now = torch_private.is_composite(held), torch_private.is_composite(value)
    if was != now:
        new = mapped(Tensor.detach, value)
        if isinstance(held, nn.Parameter):
            new = nn.Parameter(new, held.requires_grad)
        if now:  # What the user has set on it.
            vars(new).update(vars(held) | vars(new))
        torch.utils.swap_tensors(held, new)
    else:
        held.data = value
    if now:
        with_attributes(held, attributes(value))


def addresses(tensor: Tensor) -> set[int]:
    """Equal for two tensors whose values are in the same memory."""
    return {part.data_ptr() for part in parts(tensor)}


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def find(name: str) -> type | None:
    """The newest class of this name that the process has loaded. It imports nothing."""
    kinds: list[type] = [Tensor]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return next((kind for kind in reversed(kinds) if name_of(kind) == name), None)
