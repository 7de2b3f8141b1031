"""Load one rank's rows of one batch from a map-style dataset."""

import pickle
import random
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from ddpfn.data.agreement import Sample
from ddpfn.data.order import Computed
from ddpfn.util import rng, tree

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Key(NamedTuple):
    """One rank's rows of one batch, and the place of the first of them in the epoch."""

    epoch: int
    position: int
    indices: Any


def collate(fn: Any, rows: list[Any], seed: int, epoch: int, position: int) -> Any:
    if not rows:
        return None
    if fn is None:
        with tree.explaining_loops(rows, "rows"):
            return default_collate(rows)
    rng.reseed("collate", seed, epoch, position)
    owner = getattr(fn, "__self__", fn)
    before, batch = _generators(owner), fn(rows)
    _warn_if_drawn("collate_fn", owner, before)
    return batch


def _warn_if_drawn(what: str, owner: Any, before: dict[str, Any]) -> None:
    if used := [name for name, now in _generators(owner).items() if now != before.get(name)]:
        warnings.warn(
            f"The {what} draws from its own generator, {used[0]}, of which each rank has a copy "
            "that gives the same numbers, and which a resume starts again. Draw from the global "
            "generators of torch, NumPy or random, which are seeded for each row and batch.",
            stacklevel=1,
        )


def _listed(indices: Any) -> list[Any]:
    return indices.tolist() if isinstance(indices, np.ndarray) else list(indices)


def _generators(dataset: Any) -> dict[str, Any]:
    """The states of the generators that are attributes of a dataset or a collator."""
    return {
        name: value.get_state().tolist() if type(value) is torch.Generator else pickle.dumps(value)
        for name, value in getattr(dataset, "__dict__", {}).items()
        if type(value) in _GENERATORS
    }


def _reads_in_bulk(dataset: Any) -> bool:
    """A `__getitems__` that is inherited would skip a subclass's own `__getitem__`."""
    for kind in type(dataset).__mro__:
        if "__getitem__" in vars(kind) or "__getitems__" in vars(kind):
            return callable(vars(kind).get("__getitems__"))
    return False


class Fetch:
    """Seeds each row by its place in the epoch, so augmentation does not depend on who loads it."""

    def __init__(self, dataset: Any, seed: int, collate_fn: Any) -> None:
        self._dataset, self._seed, self._collate_fn = dataset, seed, collate_fn
        inner, subsets = dataset, []
        while type(inner) is Subset:
            subsets.append(inner.indices)
            inner = inner.dataset
        self._inner = inner
        #: The tensors behind the dataset, if batches can be taken straight from them.
        self._tensors: Any = (
            inner if type(inner) in (Tensor, TensorDataset) and not collate_fn else None
        )
        self._subsets = [] if self._tensors is None else list(map(torch.as_tensor, subsets))
        #: Whether rows draw from NumPy or `random`, once that is known.
        self._uses_others: bool | None = None
        self._bulk = _reads_in_bulk(dataset) and _reads_in_bulk(inner)

    def __getitem__(self, key: Key | Sample) -> Any:
        if isinstance(key, Sample):
            return key.marks(lambda indices: self._load(Key(0, 0, indices), rng.reseed))
        indices = key.indices
        if not len(indices):
            return None
        if self._tensors is None:
            try:
                rows = (self._bulk and self._all_at_once(key)) or self._rows(key)
                return collate(self._collate_fn, rows, self._seed, key.epoch, key.position)
            except StopIteration as error:  # A loader would take it for the end of the data.
                raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error
        bare = type(self._tensors) is Tensor
        columns = [self._tensors] if bare else self._tensors.tensors
        if type(indices) is range and not self._subsets:
            batch = [column.narrow_copy(0, indices.start, len(indices)) for column in columns]
        else:
            index = torch.as_tensor(list(indices) if isinstance(indices, Computed) else indices)
            for subset in self._subsets:
                index = subset[index]
            batch = [column[index] for column in columns]
        return batch[0] if bare else batch  # As default_collate would give.

    def _all_at_once(self, key: Key) -> list[Any] | None:
        """The rows, unless reading them draws random numbers, for which each needs its own seed."""

        def generators() -> tuple[Any, ...]:
            return torch.get_rng_state().numpy().tobytes(), rng.others(), _generators(self._inner)

        before = generators()
        rows = self._dataset.__getitems__(_listed(key.indices))
        as_rows = isinstance(rows, list) and len(rows) == len(key.indices)
        self._bulk = as_rows and generators() == before
        return rows if self._bulk else None

    def _rows(self, key: Key) -> list[Any]:
        """Seeding NumPy and `random` costs more than a plain row, so it is done only if needed."""
        if self._uses_others is False:
            before = rng.others()
            rows = self._load(key, rng.reseed_torch)
            if rng.others() == before:
                return rows
            self._uses_others = True
        owned = _generators(self._inner) if self._uses_others is None else {}
        rows = self._load(key, rng.reseed)
        if self._uses_others is None:
            _warn_if_drawn("dataset", self._inner, owned)
            after = rng.others()
            rng.reseed("row", self._seed, key.epoch, key.position + len(rows) - 1)
            self._uses_others = rng.others() != after
        return rows

    def _load(self, key: Key, reseed: Callable[..., object]) -> list[Any]:
        rows = []
        for position, index in enumerate(_listed(key.indices), key.position):
            reseed("row", self._seed, key.epoch, position)
            rows.append(self._dataset[index])
        return rows
