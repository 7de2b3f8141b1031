"""Notice a loop that goes on using its own model or optimizer, as it did under DDP.

A state is trained in their place. So a change to them has no effect, and saving them saves nothing.
"""

import types
from typing import Any

from ddpfn.comm.group import Group
from ddpfn.run import originals
from ddpfn.run.code import Code
from ddpfn.run.originals import Originals
from ddpfn.state import walks
from ddpfn.state.state import TrainState
from ddpfn.util import captured, frames, schedule, tree


class OwnModel:
    def __init__(self, loop: Any) -> None:
        self._loop = loop
        #: By template: the objects that the loop has made its state from, and what watches them.
        self._made_from: dict[Any, list[Any]] = {}
        self._watchers: dict[Any, Originals] = {}
        self._has_read_weights = False

    def note_created(self, state: TrainState, made_from: list[Any]) -> None:
        self._made_from[template := walks.template_of(state)] = made_from
        self._watchers[template] = Originals(Code([], made_from), state, is_built_in=True)

    def check(self, value: Any, step: Code, calls: int) -> None:
        """Before a call of a step that may train, and that has had so many."""
        for state in walks.states_in(value):
            if watcher := self._watchers.get(template := walks.template_of(state)):
                watcher.check(state, "Your loop", in_full=calls == 0 or schedule.is_due(calls))
            # From now on the loop may load the state into its model, and the step may use that.
            if watcher is None or calls == 0:
                users = [self._loop, *self._made_from.get(template, ())]
                self._watchers[template] = Originals(Code(step.in_step, users), state, False)

    def note_reads(self, latest: Any) -> None:
        """Of the states that the last call has returned."""
        if type(latest) is list and not self._has_read_weights:
            self._has_read_weights = any(map(walks.was_read, walks.states_in(latest)))

    def lost_work(self, value: Any, latest: Any, world: Group) -> Exception | None:
        """If the loop has kept its own model, and never looked at the state. A collective."""
        leaves = [leaf for _, leaf in tree.leaves(value)]
        is_kept = self._has_read_weights or any(isinstance(one, TrainState) for one in leaves)
        has_trained = walks.clock(latest) > 0
        returns_it = has_trained and any(originals.is_original(one, latest) for one in leaves)
        keeps_its_own = returns_it or (has_trained and self._names_state_dict())
        by_rank = world.gather_objects("looking for the trained state", (is_kept, keeps_its_own))
        if any(kept for kept, _ in by_rank) or not any(own for _, own in by_rank):
            return None
        return RuntimeError(
            "on_ranks: your loop has saved or returned your own model, which is never trained, "
            "and has not looked at the state. Return the state, or save state.to_module()."
        )

    def _names_state_dict(self) -> bool:
        reached = captured.reach(self._loop).values()
        codes = (fn.__code__ for fn in reached if type(fn) is types.FunctionType)
        users = (code for code in codes if not frames.is_installed(code.co_filename))
        return any({"state_dict", "save_pretrained"} & set(captured.names_in(c)) for c in users)
