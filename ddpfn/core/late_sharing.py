"""Split the update of a step that has code of the user's, as `shared_update` does a sealed one.

Such a step has put its update off, and ranks confer when it returns. They split the update if, on
every one, it is still to be made, from the gradients as `grad` gave them, on tensors that nothing
holds or has written to. The first time that this fails, they go back to copies of their own for
the rest of the run. So a rank that reads the result early need not wait for the others.
"""

import os
import weakref
from collections.abc import Container, Mapping
from typing import Any

from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core import context
from ddpfn.core.fused import is_fused
from ddpfn.core.ownership import Claim
from ddpfn.core.replica import Replica, kept_for
from ddpfn.core.shared_update import is_shareable, shared_update
from ddpfn.util import torch_private


class LateSharing:
    def __init__(self, replica: Replica, run: context.Run) -> None:
        self._replica, self.shared = replica, shared_update(replica.template, run)
        self._first_step = True
        #: The same on every rank.
        self._conferring = run.active and run.group.processes is run.group and run.group.size > 1
        self._given: dict[str, weakref.ref[Tensor]] = {}
        self._offer: tuple[Claim, dict[str, Tensor]] | None = None
        self._made: Container[str] = ()

    def watch(self, grads: dict[str, Tensor], here: context.Context) -> None:
        """Change what `grad` is about to return, so that any write to it will leave a mark.

        Gradients that a step has changed may differ between ranks. Replicas must then differ too,
        for the check that reports it.
        """
        if self._conferring and self.shared.is_possible(here):
            names = [n for n, grad in grads.items() if not grad.is_sparse and is_shareable(grad)]
            grads.update({name: torch_private.snapshot(grads[name]) for name in names})
            self._given = {name: weakref.ref(grads[name]) for name in names}

    def offer(self, claim: Claim, grads: Mapping[str, Tensor], seen: bool) -> dict[str, Tensor]:
        """Copies of the gradients of an update that is put off. `end_step` removes what it uses.

        `seen` is that of the old state's lease.
        """
        given, self._given = self._given, {}
        unchanged = given and all(
            name in given and given[name]() is grad and torch_private.is_snapshot(grad)
            for name, grad in grads.items()
            if is_shareable(claim.params[name])
        )
        copies = {name: torch_private.snapshot(grad) for name, grad in grads.items()}
        self._offer = (claim, copies) if unchanged else None
        self._guard(claim, seen)
        return copies

    def _guard(self, claim: Claim, seen: bool) -> None:
        """Give it the common memory itself, which later writes to the old state do not reach."""
        common = self.shared.common.values()
        there = all(one.is_in(claim.params, claim.saved) for one in common)
        if not there or (common and self.shared.was_written(moments=seen)):
            return self.shared.leave()
        for one in common:
            one.put(one.wholes, claim.params, claim.saved)

    def withdraw(self) -> Container[str]:
        """The rest of the update is about to be made. Returns the parameters that stay shared."""
        made, self._made, self._offer = self._made, (), None
        if not made:
            self.shared.leave()
        return made

    def end_step(self, here: context.Context) -> None:
        """A collective."""
        if self._conferring:
            with self._replica.updating:
                self._confer(here)

    def _confer(self, here: context.Context) -> None:
        shared, group, offer = self.shared, here.run.group, self._offer
        if not (shared.decided or self._decide(group)):
            return None
        self._conferring = group.agree("the end of a step", self._terms())
        if offer is None or not self._conferring:
            return shared.leave()
        claim, grads = offer
        for name, common in shared.common.items():
            common.put(common.views, claim.params, claim.saved)
            slots = claim.saved["slots"][name]
            slots["step"] = slots["step"].clone()  # It is not shared, and may have another holder.
        left = shared.step_parts(claim.saved, grads, group)
        for name in grads.keys() - left.keys():
            del grads[name]
        self._made = set(shared.common)

    def _decide(self, group: Group) -> bool:
        """Begin sharing if every rank can. False leaves the matter to the next step."""
        offer, first, self._first_step = self._offer, self._first_step, False
        # A write to the old state must stay where `Claim.settle` will refuse it.
        if group.agree("the end of a step", offer and not offer[0].was_written()) and offer:
            self.shared.begin(offer[0].params, offer[0].saved, offer[1], group)
            self._guard(offer[0], seen=False)
        elif not first:  # The first step often has code that looks at its result.
            self.shared.rule_out()
        return self.shared.decided

    def _terms(self) -> Any:
        """What all ranks must have in common to split the update, or None if this one cannot."""
        if self._offer is None or not self.shared.common:
            return None
        (claim, grads), common = self._offer, self.shared.common.values()
        self._replica.let_go()
        held = any(one.is_held() for one in common)
        if held or not is_fused(claim.saved) or self.shared.was_written(moments=True):
            return None
        steps = [float(claim.saved["slots"][one.name]["step"]) for one in common]
        return sorted(grads), steps, claim.saved["groups"]


def late_sharing(replica: Replica, run: context.Run) -> LateSharing:
    kept = kept_for(replica.template, run)
    return kept.get(LateSharing, replica, lambda: LateSharing(replica, run))


def _before_a_fork() -> None:
    """A step may fork a process to save its state, which would then see later updates."""
    if (here := context.current()).call.usage is not None and not here.call.sealed:
        for sharing in here.run.kept.all(LateSharing):
            sharing.shared.leave()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_a_fork)
