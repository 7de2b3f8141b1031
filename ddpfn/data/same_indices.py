"""Refuse loaders that give several ranks the same rows of one dataset.

Their batches cannot show that under random augmentation, but their indices do.
"""

import contextlib
import itertools
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from ddpfn.core import context
from ddpfn.data import untouched
from ddpfn.data.generators import Generators
from ddpfn.util import rng, tree
from ddpfn.util.exceptions import SplitError

#: Of each rank's indices, only those below this are compared, among the first so many.
_MOST_INDICES, _MOST_DRAWN = 4096, 1 << 20
_ROWS = 4
REMEDY = (
    "Give each rank its own rows, with shard.sampler(dataset, shuffle=True), or use "
    "with_sharded_sampler."
)


def check(made: Any, here: context.Context) -> None:
    """`made` is what the function of `with_batches` has returned. A collective."""
    group = here.run.group
    if group.size == 1 or not here.settings.audit:
        return
    dataset, indices = _indices(made)
    mine = (
        None if indices is None else (len(dataset), len(indices), indices[indices < _MOST_INDICES])
    )
    if None in (ranks := group.gather_objects("the loaders' indices", mine)):
        return
    sizes, counts, chosen = zip(*ranks, strict=True)
    # A sampler that draws with replacement repeats rows within a rank too.
    if len(set(sizes)) > 1 or any(len(set(one.tolist())) < len(one) for one in chosen):
        return
    together = np.concatenate(chosen)
    if not (repeats := len(together) - len(np.unique(together))):
        return
    rows = group.gather_objects("the loaders' rows", _marks(dataset))
    # A dataset may differ by rank, or make up a row whatever its index is.
    if any(one != rows[0] for one in rows) or len(set(rows[0])) < 2:
        return
    text = (
        f"with_batches: the ranks' loaders read one dataset of {sizes[0]} rows, and "
        f"{repeats / len(together):.0%} of the rows that they take are another rank's too. {REMEDY}"
    )
    if sum(counts) >= min(sizes[0], _MOST_DRAWN):
        raise SplitError(text)
    here.run.warn_once(text)  # Each rank may be meant to take a sample of its own.


def _indices(made: Any) -> tuple[Any, np.ndarray | None]:
    """The dataset under a loader's subsets, and the indices of an epoch like the next."""
    if not isinstance(made, DataLoader) or isinstance(made.dataset, IterableDataset):
        return None, None
    sampler: Any = made.batch_sampler or made.sampler
    dataset: Any = made.dataset
    # Any other sampler may be used up by a look, or take long.
    with contextlib.suppress(Exception), rng.preserved(), Generators(sampler).preserved():
        inner = getattr(sampler, "sampler", sampler)
        if type(inner).__module__.startswith("torch.utils.data") or type(inner) in (list, range):
            indices = np.fromiter(itertools.islice(inner, _MOST_DRAWN), np.int64)
            while type(dataset) is Subset:
                indices, dataset = np.asarray(dataset.indices)[indices], dataset.dataset
            return dataset, indices if len(dataset) else None
    return None, None


def _marks(dataset: Any) -> list[int | None]:
    """Of a few rows, each under the same seed. There are none if it cannot be read here."""
    marks, generators = [], Generators(dataset)
    with contextlib.suppress(Exception), rng.preserved(), generators.preserved():
        with untouched.restoring(dataset), untouched.undoing_writes():
            for index in range(0, len(dataset), max(1, len(dataset) // _ROWS)):
                rng.reseed("same row")
                generators.seed("same row")
                marks.append(tree.mark(dataset[index]))
        return marks
    return []
