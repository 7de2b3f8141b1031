"""One copy of a parameter and its Adam moments, in memory that all ranks on a host have.

A state holds copy-on-write views. They follow what `parts` are given, and any other write stays on
its rank and can be detected. Each tensor is a file of its own, which is freed with its last view,
so ranks that go back to copies of their own never hold more than they would have without sharing.
"""

from collections.abc import Iterator
from typing import Any

import attrs
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core import optim
from ddpfn.core.fused import MOMENTS
from ddpfn.util import allocator, torch_private

#: It stands for the parameter itself, among the keys of its slots.
PARAM = ""


def _places(
    name: str, params: dict[str, Tensor], saved: optim.OptState
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The key of each tensor that is shared, and the dict and key under which the state has it."""
    slots = saved["slots"].get(name, {})
    yield from ((key, slots, key) for key in MOMENTS if key in slots)
    yield PARAM, params, name


@attrs.frozen
class Common:
    name: str
    views: dict[str, Tensor]
    #: The common memory itself, and this rank's part of it, flat. Writes reach every rank.
    wholes: dict[str, Tensor]
    parts: dict[str, Tensor]
    #: Further views of the parameter, one for each other virtual rank of this process.
    spares: list[Tensor]
    #: Those of the views, which `share_memory_()` would move.
    _addresses: list[int]

    @classmethod
    def of(
        cls, name: str, params: dict[str, Tensor], saved: optim.OptState, group: Group, spares: int
    ) -> "Common | None":
        """Move the tensors there, changing the dicts. None if there is no room. A collective."""
        views, wholes, parts, more = {}, {}, {}, {}
        for key, table, place in _places(name, params, saved):
            count = 1 + spares * (key == PARAM)
            if (memory := group.common_memory(table[place], count)) is None:
                return None
            wholes[key], views[key], *more[key] = memory
            mine = group.part(table[place].numel(), group.rank)
            parts[key] = wholes[key].view(-1)[mine].copy_(table[place].reshape(-1)[mine])
            group.exchange("having shared a tensor")
            table[place] = views[key].detach()
            allocator.trim()
        addresses = list(map(Tensor.data_ptr, views.values()))
        return cls(name, views, wholes, parts, more[PARAM], addresses)

    def is_in(self, params: dict[str, Tensor], saved: optim.OptState) -> bool:
        """Whether a state still has the views, rather than copies or other tensors."""
        found = {key: table[place] for key, table, place in _places(self.name, params, saved)}
        return found.keys() == self.views.keys() and all(
            isinstance(found[key], Tensor) and found[key].is_cpu and found[key].is_set_to(view)
            for key, view in self.views.items()
        )

    def has_moved(self) -> bool:
        return list(map(Tensor.data_ptr, self.views.values())) != self._addresses

    def is_held(self) -> bool:
        """Whether anything else holds a view."""
        return any(torch_private.holders(view) > 1 for view in self.views.values())

    def put(
        self, tensors: dict[str, Tensor], params: dict[str, Tensor], saved: optim.OptState
    ) -> None:
        """Put `views` or `wholes` into the dicts."""
        for key, table, place in _places(self.name, params, saved):
            table[place] = tensors[key].detach()

    def copy_out(self, params: dict[str, Tensor], saved: optim.OptState) -> None:
        """Put tensors of this rank's own into the dicts, and let go of the common ones."""
        for held in (self.views, self.wholes, self.parts, self.spares):
            held.clear()
        for _, table, place in _places(self.name, params, saved):
            table[place] = table[place].clone()
