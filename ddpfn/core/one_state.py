"""The virtual ranks of a process hold one state, and the first of them makes the update for all.

A forward that writes to a weight through `.data` would then write to it once for each of them, and
the result would depend on the world size. So the weights are compared before and after each pass.
At the first change, each virtual rank takes a copy of those from before, and runs the pass again.
"""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core import context, optim
from ddpfn.core.common import PARAM
from ddpfn.core.ownership import Lease
from ddpfn.core.replica import Replica, kept_for
from ddpfn.core.shared_update import SharedUpdate, shared_update

Params = dict[str, Tensor]


class OneState:
    """Each virtual rank has one. Its flags are the same on all of them."""

    def __init__(self, replica: Replica, shared: SharedUpdate) -> None:
        self._replica, self._shared = replica, shared
        #: Other virtual ranks may hold the tensors of this one's state.
        self.held = False
        #: A forward writes to a weight, so each virtual rank makes its own updates.
        self._ruled_out = False

    def may_hold(self, old: Lease) -> bool:
        """Whether the update of a state with this lease may be one for all."""
        if self._ruled_out and self.held:
            old.expose()  # They still have the same optimizer slots, which each must now copy.
            self.held = False
        return not self._ruled_out

    def updated(
        self, params: Params, update: Callable[[], tuple[Params, optim.OptState]], group: Group
    ) -> tuple[Params, optim.OptState]:
        """The first rank's `update`. Each has the parameters in a dict of its own, for `part`."""

        def made() -> tuple[Params, optim.OptState]:
            new, saved = update()
            return dict(new), saved

        new, saved = group.once(made)
        self.held = group.size > group.processes.size
        return params if all(map(operator.is_, params.values(), new.values())) else dict(new), saved

    def note_audit(self, writes: bool) -> None:
        """An audit before the first update spares `undone` from running a pass twice."""
        self._ruled_out |= writes and not self.held

    def before_pass(self, params: Params, group: Group) -> Params | None:
        """The trained weights as they are now, if a write to them would reach other ranks."""
        if not self.held or self._ruled_out:
            return None

        def kept() -> Params:
            # A write to a view of common memory leaves that memory as it was.
            common = self._shared.common
            return {
                name: common[name].wholes[PARAM] if name in common else params[name].clone()
                for name in self._replica.trainable
            }

        return group.once(kept)

    def undone(self, params: Params, before: Params, group: Group) -> bool:
        """Whether any rank's pass has changed a weight. `params` then has copies of `before`."""

        def changed() -> bool:
            common = self._shared.common
            same = all(torch.equal(params[n], old) for n, old in before.items() if n not in common)
            written = not same or (bool(common) and self._shared.was_written(moments=False))
            return group.processes.any("the end of a pass", written)

        if not group.once(changed):
            return False
        self.part(params, before)
        self._ruled_out = True
        return True

    def part(self, params: Params, values: Params) -> None:
        """Put copies of the trained `values` into `params`, which no other rank then holds."""
        self._shared.leave()
        self._replica.let_go()
        params.update({name: values[name].clone() for name in self._replica.trainable})


def one_state(replica: Replica, run: context.Run) -> OneState:
    template = replica.template
    return kept_for(template, run).get(
        OneState, template, lambda: OneState(replica, shared_update(template, run))
    )
