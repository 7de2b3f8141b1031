"""A run's copy of a sampler, which follows what a hook changes in the user's."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Sampler

from ddpfn.util import tree


class OwnSampler:
    """Drawing moves a sampler's generator on, and must leave the user's as it was."""

    def __init__(self, users: Any, dataset: Any) -> None:
        self._users, self._dataset = users, dataset
        self._own, self._marks = self._copied(users), self._marks_now()

    def up_to_date(self) -> Any:
        if type(self._users) in (list, tuple, range):  # Reading changes nothing in these.
            return self._users
        marks, own = self._marks_now(), dict(self._tables(self._own))
        for path, table in self._tables(self._users):
            for name, value in table.items():
                if path in own and marks.get((path, name)) != self._marks.get((path, name)):
                    own[path][name] = self._copied(value)
        self._marks = marks
        return self._own

    def _copied(self, value: Any) -> Any:
        return copy.deepcopy(value, {id(self._dataset): self._dataset})

    def _marks_now(self) -> dict[Any, Any]:
        return {
            (path, name): tree.mark(value)
            for path, table in self._tables(self._users)
            for name, value in table.items()
            if value is not self._dataset and not isinstance(value, Sampler)
        }

    def _tables(self, sampler: Any, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
        """The attributes of a sampler, and of those inside it."""
        yield path, (table := getattr(sampler, "__dict__", {}))
        for name, value in table.items():
            if isinstance(value, Sampler) and path.count(".") < 4:
                yield from self._tables(value, f"{path}.{name}")
