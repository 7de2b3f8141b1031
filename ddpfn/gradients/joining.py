"""Give every rank the other ranks' shares, as one batch."""

import math
from typing import Any

import attrs
import torch
from torch import Tensor

from ddpfn.core.context import Context
from ddpfn.core.rows import UnclearRows
from ddpfn.util import tree

#: The most bytes that a rank gathers in one pass, of the batch and of modules' outputs together.
MOST_GATHERED = 2 << 30


class TooLarge(Exception):
    """Gathering would pass `MOST_GATHERED`. Every rank raises it, before it allocates."""

    def __init__(self, what: str, size: int) -> None:
        super().__init__(
            f"every rank would have to hold {size / 2**30:,.1f} GiB with {what}, and the limit is "
            f"{MOST_GATHERED / 2**30:g} GiB"
        )


@attrs.frozen
class _Outline(tree.Leaf):
    """Stands for a tensor in a message, so that its values need not pass through the host."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def joined(share: Any, rows: int, here: Context, *, pad: bool) -> tuple[Any, int, int]:
    """The global batch, its rows, and the bytes that were gathered. A collective.

    A rank that gives 0 for `rows` adds nothing. `pad` is as for `Rows.joined`.
    """
    group = here.run.group
    if group.size == 1 or here.call.replicated:
        return share, rows, 0
    mine: list[Tensor] = []

    def outlined(tensor: Tensor) -> Any:
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return tensor
        mine.append(tensor)
        return _Outline(tuple(tensor.shape), tensor.dtype, tensor.is_cpu)

    outline = tree.map_tensors(outlined, share) if rows else None
    outlines, sizes = zip(*group.gather_objects("joining the shares", (outline, rows)), strict=True)
    found = [leaf for _, leaf in tree.leaves(outlines) if type(leaf) is _Outline]
    if (size := sum(one.nbytes for one in found)) > MOST_GATHERED:
        raise TooLarge("the global batch", size)
    pieces = {}
    for on_host in sorted({one.on_host for one in found}):
        none = torch.empty(0, dtype=torch.uint8, device="cpu" if on_host else here.run.device)
        own = torch.cat([none, *(tree.raw_bytes(t) for t in mine if t.is_cpu == on_host)])
        lengths = [one.nbytes for one in found if one.on_host == on_host]
        pieces[on_host] = iter(group.gather_rows("joining the shares", own)[0].split(lengths))

    def filled(leaf: Any) -> Any:
        if type(leaf) is not _Outline:
            return leaf
        # A copy, since a view needs memory that is aligned for its dtype.
        return next(pieces[leaf.on_host]).clone().view(leaf.dtype).view(leaf.shape)

    shares = [one for one, n in zip(tree.map_leaves(filled, outlines), sizes, strict=True) if n]
    if len(shares) < 2:
        return next(iter(shares), share), sum(sizes), size
    batch = here.settings.rows.joined(shares, next(filter(None, sizes)), pad=pad)
    if here.settings.rows.count(batch, sum(sizes)) != sum(sizes):
        raise UnclearRows(f"together they do not have their {sum(sizes)} rows")
    return batch, sum(sizes), size
