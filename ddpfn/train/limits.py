"""After a pass has run out of memory: cut its slices finer, or say why that would not do."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ddpfn.comm.group import name_ranks
from ddpfn.core.context import Context
from ddpfn.core.sizes import outline_of
from ddpfn.gradients.buffers import Statistics
from ddpfn.gradients.job import Job
from ddpfn.gradients.shortage import Shortage
from ddpfn.loss.plan import Plan
from ddpfn.util import torch_private, tree
from ddpfn.util.exceptions import is_out_of_memory

_LESS = "Lower batch_size, or ask for more slices with with_no_sync."


def why_ranks_cannot_meet(here: Context, plan: Plan, is_wrapped: bool) -> str | None:
    """Other code than ddpfn's may be waiting in a collective, which cannot be interrupted."""
    if is_wrapped:
        return "a wrapper cannot take back a pass that it has begun"
    if here.run.mesh is not None or plan.lockstep:
        return "the model or the loss communicates through torch.distributed"
    return None


def why_slices_are_fixed(here: Context, statistics: Statistics, train: bool) -> str | None:
    settings = here.settings
    if settings.virtual is not None:
        return "with_virtual_ranks promises the same bits"
    if settings.local_statistics:
        return "under with_local_statistics the slices decide the result"
    if not settings.audit or settings.plain:
        return "without the audit, nothing would check that other slices give the same result"
    if statistics.normalises_batches(train):
        return "a BatchNorm layer needs all rows at once"
    return None


@contextlib.contextmanager
def explaining(why: str | None) -> Iterator[None]:
    """For a pass whose ranks cannot leave it together."""
    try:
        yield
    except RuntimeError as error:
        if why and is_out_of_memory(error):
            error.add_note(f"The pass is not run again in smaller slices, because {why}. {_LESS}")
        raise


def marks(share: Any, by_value: bool) -> list[Any]:
    """They change if the batch does. Only `by_value`, which is slow, sees a write through NumPy."""
    tensors = (leaf for _, leaf in tree.leaves(share) if isinstance(leaf, Tensor))
    versions = [torch_private.version(one) for one in tensors if not one.is_inference()]
    return [versions, outline_of(share) if by_value else None]


def finer(
    shortage: Shortage, job: Job, limit: int | None, why_not: str | None, changed: bool
) -> int:
    """The new limit on the `bulk` of a slice. `changed` tells of the share. A collective."""
    if job.here.run.group.any("checking the batch", changed):
        why_not = why_not or "the loss has changed its batch in place"
    size = min(report.size for report in shortage.reports)
    if why_not is None and 1 < size <= (limit or size):
        return -(-size // 2)
    first = shortage.reports[0]
    error = shortage.own or torch.OutOfMemoryError(f"Rank {first.rank} failed with {first.text}")
    if why_not:
        error.add_note(f"The pass is not run again in smaller slices, because {why_not}. {_LESS}")
    else:
        error.add_note(
            "The slices cannot be cut any finer, so one row is too much. Shorten the longest rows, "
            "use activation checkpointing or with_autocast, or shard the model with fully_shard."
        )
    raise error from None


def announce(shortage: Shortage, job: Job) -> None:
    ranks = name_ranks(report.rank for report in shortage.reports)
    job.here.run.warn_once(
        f"A pass ran out of memory on {ranks}, and was run again in smaller slices, which give the "
        f"same result. Rank 0 had {len(job.cut.slices)} of them. Later steps keep to that size, "
        "and so does a resume.",
        topic="out of memory",
    )
