"""A small sample of a tensor, by which two gradients or other large results are compared."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SAMPLE = 251


def sample(grad: Tensor) -> Tensor:
    """A few weighted sums of all its elements, since most of an embedding's are zero."""
    dense = grad.detach().to_dense()
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1)
    flat = flat if flat.is_floating_point() and flat.itemsize >= 4 else flat.float()
    rows = len(flat) // _SAMPLE
    table, rest = flat[: rows * _SAMPLE].view(rows, _SAMPLE), flat[rows * _SAMPLE :]
    weights = torch.arange(rows + 1, device=flat.device, dtype=flat.dtype).square().cos()
    # Only the rest is padded, since padding the whole would copy it.
    last = F.pad(rest, (0, _SAMPLE - len(rest)))
    return (weights[:-1] @ table + weights[-1] * last).cpu().double()
