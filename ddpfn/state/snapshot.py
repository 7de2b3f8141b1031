"""What it takes to go back to a state after code of the user's has failed half way through it.

A copy of the tensors would double a run's memory. So only containers are copied, and the tensors
are watched: if one has been written to, there is no going back.
"""

import collections
import copy
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpfn.state import walks
from ddpfn.state.state import TrainState
from ddpfn.util import subclasses, torch_private, tree

#: A longer list or dict is not opened, since a log that grows would make each step slower.
_MOST_ITEMS = 1000
_SAMPLED = 8


class Snapshot:
    def __init__(self, value: Any, opens_states: bool) -> None:
        """Without `opens_states`, the states in `value` are taken to be only read."""
        self._opens_states, self._has_gaps = opens_states, False
        self._tensors: list[Tensor] = []
        #: They are most of a state's tensors and seldom written to, so they are not sampled.
        self._slots: list[Tensor] = []
        self.value = self._copied(value)
        self._versions, self._samples = self._versions_now(), Samples(self._tensors)

    def is_intact(self) -> bool:
        unwritten = self._versions == self._versions_now() and self._samples.match(self._tensors)
        return unwritten and not self._has_gaps

    def _versions_now(self) -> list[int]:
        tensors = itertools.chain(self._tensors, self._slots)
        return [torch_private.version(t) for t in tensors if not t.is_inference()]

    def _copied(self, node: Any) -> Any:
        if type(node) in tree.FIXED:
            return node
        if isinstance(node, Tensor):
            self._tensors.append(node)
            return node
        if isinstance(node, TrainState):
            return self._copied_state(node) if self._opens_states else node
        if isinstance(node, list | dict) and len(node) > _MOST_ITEMS:
            kinds = set(map(type, node.values() if isinstance(node, dict) else node))
            self._has_gaps |= not kinds <= {*tree.FIXED, tuple}
            return copy.copy(node)
        if isinstance(node, set | collections.deque | np.ndarray):
            return copy.copy(node)
        if (pairs := tree.children(node)) is None:
            return node
        return tree.rebuild(node, [(key, self._copied(child)) for key, child in pairs])

    def _copied_state(self, state: TrainState) -> TrainState:
        params, saved = walks.params_of(state), state.opt_state
        self._tensors += [*params.values(), *state.buffers.values()]
        if saved is not None:
            slots = {name: dict(one) for name, one in saved["slots"].items()}
            self._slots += [
                t for one in slots.values() for t in one.values() if isinstance(t, Tensor)
            ]
            saved = self._copied(saved | {"slots": None}) | {"slots": slots}
        tables = {"params": dict(params), "buffers": dict(state.buffers), "opt_state": saved}
        return walks.evolved(state, **tables, extras=self._copied(state.extras))


class Samples:
    """A few values of each tensor. They show a write through `.data`, which has no other mark."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._values = _sampled(tensors)

    def match(self, tensors: Iterable[Tensor]) -> bool:
        now = _sampled(tensors)
        alike = (
            a.shape == b.shape and tree.same_bits(a, b)
            for a, b in zip(self._values, now, strict=True)
        )
        return len(now) == len(self._values) and all(alike)


def _sampled(tensors: Iterable[Tensor]) -> list[Tensor]:
    """One tensor for each dtype and device. It does not wait for the device."""
    views = collections.defaultdict(list)
    for tensor in tensors:
        plain = type(tensor) is Tensor
        for part in (tensor,) if plain else subclasses.parts(torch_private.shard_of(tensor)):
            dense = part.layout == torch.strided and not (part.is_nested or part.is_quantized)
            if dense and (size := part.numel()) and 0 not in part.stride():
                count = min(size, _SAMPLED)
                gap = (size - 1) // max(1, count - 1)
                views[part.dtype, part.device].append(part.as_strided((count,), (gap,)))
    with torch.no_grad():
        return list(map(torch.cat, views.values()))
