"""Notice a write to a frozen weight of which the ranks in one process have a single copy."""

import collections
import weakref
from typing import Any

from ddpfn.core import walks
from ddpfn.core.context import Run
from ddpfn.util import tree


class SharedFrozen:
    """A weight that the audit has seen written is copied for each rank, and so stays unchanged."""

    def __init__(self, state: Any, run: Run) -> None:
        self._run = run
        frozen = [
            (name, walks.params_of(one)[name])
            for one in (walks.states_in(state) if run.group.hosted > 1 else ())
            for name in sorted(walks.template_of(one).frozen())
        ]
        self._holders: collections.Counter[int] = run.group.once(collections.Counter)
        self._holders.update({id(tensor) for _, tensor in frozen})
        watched = frozen if run.world.rank == 0 else ()
        self._before = [(name, weakref.ref(t), tree.checksum(t)) for name, t in watched]

    def check(self) -> None:
        for name, held, before in self._before:
            tensor = held()
            if self._holders[id(tensor)] > 1 and tree.checksum(tensor) != before:
                self._run.warn_once(
                    f"The frozen weight {name!r} was changed in place. The virtual or simulated "
                    "ranks of a process share it, so each of them has changed the same copy. Make "
                    "that change in the step, with state.replace(params=...).",
                    topic="a shared frozen weight",
                )
