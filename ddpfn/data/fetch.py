"""Load one rank's rows of one batch from a map-style dataset."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ddpfn.data import untouched
from ddpfn.data.agreement import Sample
from ddpfn.data.collating import Collated, Collator
from ddpfn.data.dealer import Dealer, Loaded
from ddpfn.data.generators import Generators
from ddpfn.data.order import Computed
from ddpfn.util import rng, torch_private


class Key(NamedTuple):
    """One rank's rows of one batch."""

    epoch: int
    #: The place of the global batch in the epoch, and the indices of its rows.
    first: int
    batch: Any
    #: The places in that batch of the rows to load.
    places: Sequence[int]
    #: For the plan Dealt. Where `lengths` have decided, `chosen` has each slice's rows.
    dealer: Dealer | None = None
    chosen: list[list[int]] | None = None

    @classmethod
    def of_all(cls, epoch: int, indices: Any) -> "Key":
        return cls(epoch, 0, indices, range(len(indices)))

    @property
    def indices(self) -> Any:
        if type(places := self.places) is range:
            return self.batch[places.start : places.stop]
        listed = _listed(self.batch)
        return [listed[place] for place in places]


def _with_epochs(dataset: Any) -> Iterator[Any]:
    """The datasets in it that have a `set_epoch`. torch's own containers do not pass that on."""
    if hasattr(type(dataset), "set_epoch"):
        yield dataset
    elif isinstance(dataset, Subset | ConcatDataset):
        for inner in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _with_epochs(inner)


def _listed(indices: Any) -> list[Any]:
    return indices.tolist() if isinstance(indices, np.ndarray) else list(indices)


def _reads_in_bulk(dataset: Any) -> bool:
    """A `__getitems__` that is inherited would skip a subclass's own `__getitem__`."""
    for kind in type(dataset).__mro__:
        if "__getitem__" in vars(kind) or "__getitems__" in vars(kind):
            return callable(vars(kind).get("__getitems__"))
    return False


class Fetch:
    """Seeds each row by its place in the epoch, so augmentation does not depend on who loads it."""

    def __init__(self, dataset: Any, seed: int, collator: Collator, tells_epoch: bool) -> None:
        self._dataset, self._seed, self._collator = dataset, seed, collator
        self._generators = Generators(dataset)
        self._listeners = {id(one): one for one in _with_epochs(dataset) if tells_epoch}
        self._epoch = -1
        inner, subsets = dataset, []
        while type(inner) is Subset:
            subsets.append(inner.indices)
            inner = inner.dataset
        #: The tensors behind the dataset, if batches can be taken straight from them.
        self._tensors: Any = (
            inner if type(inner) in (Tensor, TensorDataset) and collator.is_default else None
        )
        self._subsets = [] if self._tensors is None else list(map(torch.as_tensor, subsets))
        #: Whether rows draw from NumPy or `random`, once that is known.
        self._uses_others: bool | None = None
        self._bulk = _reads_in_bulk(dataset) and _reads_in_bulk(inner)

    def set_epoch(self, epoch: int, tells: bool = True) -> None:
        """Each loader worker has its own copy of this object, and calls this for itself.

        A dataset may shuffle itself in place. So it is told of each epoch once, also of those
        before a resume, and by only one of the ranks that share it: the one that `tells`.
        """
        if epoch != self._epoch:
            for one in range(min(self._epoch + 1, epoch), epoch + 1) if tells else ():
                self._tell(one)
            self._epoch = epoch
            self._find_generators()

    def _tell(self, epoch: int) -> None:
        for dataset in self._listeners.values():
            rng.reseed("set_epoch", self._seed, epoch)
            dataset.set_epoch(epoch)

    def _find_generators(self) -> None:
        if self._listeners:
            self._generators.look_anew()

    def __getitem__(self, key: Key | Sample) -> Any:
        if isinstance(key, Sample):
            return key.marks(lambda indices: self._load(Key.of_all(0, indices), rng.reseed))
        self.set_epoch(key.epoch)
        if not key.places:
            return Loaded(Collated(None, 0), [])
        if self._tensors is not None and not (key.dealer and key.dealer.slicing.cuts):
            return Loaded(self._from_tensors(key.indices), [])
        collator, position = self._collator, key.first + key.places[0]
        try:
            rows = (self._bulk and self._all_at_once(key)) or self._rows(key)
            slices = key.dealer.slices(collator, rows, key.chosen) if key.dealer else []
            return Loaded.of(collator(rows, key.epoch, position, lambda: self._others(key)), slices)
        except StopIteration as error:  # A loader would take it for the end of the data.
            raise RuntimeError("The dataset or collate_fn raised StopIteration.") from error

    def _from_tensors(self, indices: Any) -> Collated:
        """As default_collate would."""
        bare = type(self._tensors) is Tensor
        columns = [self._tensors] if bare else self._tensors.tensors
        if type(indices) is range and not self._subsets:
            batch = [column.narrow_copy(0, indices.start, len(indices)) for column in columns]
        else:
            index = torch.as_tensor(list(indices) if isinstance(indices, Computed) else indices)
            for subset in self._subsets:
                index = subset[index]
            batch = [column[index] for column in columns]
        return Collated(batch[0] if bare else batch, len(indices))

    def _others(self, key: Key) -> list[Any]:
        """The rest of the global batch."""
        places = sorted(set(range(len(key.batch))).difference(key.places))
        return self._load(key._replace(places=places), rng.reseed)

    def rows_aside(self, key: Key) -> list[Any]:
        """For a check, inside `where_rows_load`, which then puts the dataset back as it was."""
        kept, self._generators = self._generators, copy.copy(self._generators)
        try:
            if key.epoch != self._epoch:
                self._tell(key.epoch)
                self._find_generators()
            with untouched.undoing_writes():
                rows = self._load(key, rng.reseed)
                # A deep copy writes to new memory, which must not be undone too.
                with torch_private.outside_transforms():
                    return untouched.copied(rows)
        finally:
            self._generators = kept

    def _all_at_once(self, key: Key) -> list[Any] | None:
        """The rows, unless reading them draws random numbers, for which each needs its own seed."""

        def generators() -> tuple[Any, ...]:
            return torch.get_rng_state().numpy().tobytes(), rng.others(), self._generators.marks()

        with self._generators.preserved():
            before = generators()
            rows = self._dataset.__getitems__(_listed(key.indices))
            as_rows = isinstance(rows, list) and len(rows) == len(key.places)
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
        rows = self._load(key, rng.reseed)
        if self._generators.has_grown():
            rows = self._load(key, rng.reseed)
        if self._uses_others is None:
            after = rng.others()
            rng.reseed("row", self._seed, key.epoch, key.first + key.places[-1])
            self._uses_others = rng.others() != after
        return rows

    def _load(self, key: Key, reseed: Callable[..., object]) -> list[Any]:
        rows = []
        with self._generators.preserved():
            for place, index in zip(key.places, _listed(key.indices), strict=True):
                reseed("row", self._seed, key.epoch, key.first + place)
                self._generators.seed("row", self._seed, key.epoch, key.first + place)
                rows.append(self._dataset[index])
        return rows
