"""Seed the generators that a dataset or a collator owns, as the global ones are seeded.

Every rank and every loader worker has a copy of such a generator, and would draw the same numbers.
"""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ddpfn.util import captured, memo, rng

#: Transforms are often those of another library, inside each other.
_DEPTH = 2 * captured.DEPTH


class Generators:
    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.look_anew()

    def look_anew(self) -> None:
        """Call this after code has run that may have replaced one, as `set_epoch` may."""
        self._found, self._is_used = self._look(), False

    def _look(self) -> list[Any]:
        seen: dict[int, Any] = {}
        found = list(captured.held_by([self._owner], memo.GENERATORS, seen, _DEPTH))
        for kind in dict.fromkeys(base for one in seen.values() for base in type(one).__mro__):
            found += [part for part in vars(kind).values() if isinstance(part, memo.GENERATORS)]
        return [one for one in found if not isinstance(one, random.SystemRandom)]

    def has_grown(self) -> bool:
        """Ask after the first use, which may have made a generator, and must then be repeated."""
        if self._is_used:
            return False
        before, self._found, self._is_used = self._found, self._look(), True
        return len(self._found) > len(before)

    def seed(self, *key: Any) -> None:
        for number, one in enumerate(self._found):
            seed = rng.mix(number, *key)
            if isinstance(one, np.random.Generator):
                one.bit_generator.state = type(one.bit_generator)(seed).state
            elif isinstance(one, torch.Generator):
                one.manual_seed(seed)
            else:
                one.seed(seed >> 24)

    def marks(self) -> list[Any]:
        """Their states, in a form that can be compared."""
        states = map(memo.state_of, self._found)
        return [s.tolist() if isinstance(s, torch.Tensor) else pickle.dumps(s) for s in states]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """So other code that draws from them, as `set_epoch` may, does so alike on all ranks."""
        before = [(one, memo.state_of(one)) for one in self._found]
        try:
            yield
        finally:
            for one, state in before:
                memo.set_state(one, state)
