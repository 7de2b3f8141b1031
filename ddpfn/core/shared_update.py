"""CPU ranks on one host keep one copy of each large parameter and its slots, and split its update.

Each rank steps only its own part. Every rank's state still has the whole tensors, with the same
bits. One rank's write reaches all, so they first agree that no code could tell. In a sealed step
nothing can hold the old state or see the gradients, so each rank also sums only its part of those,
and only a forward that writes to a weight through `.data` ends the sharing. `late_sharing` has the
conditions for any other step.
"""

import operator
from collections.abc import Container, Mapping

import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core import context, optim, update
from ddpfn.core.common import PARAM, Common
from ddpfn.core.fused import FusedAdam, first_slots, is_fused
from ddpfn.core.replica import Replica, kept_for, replica_for
from ddpfn.core.template import Template
from ddpfn.util import allocator, memory_file, torch_private, tree

#: Sharing costs bookkeeping for each parameter, and more for the step. So it is for those of at
#: least `_LARGE` bytes, and for those of at least `_LEAST` if together they reach `_TOGETHER`.
_LEAST, _LARGE, _TOGETHER = 1 << 18, 1 << 20, 1 << 22


def is_shareable(param: Tensor) -> bool:
    return param.nbytes >= _LEAST and param.is_cpu and param.itemsize >= 4 and param.is_contiguous()


def worth_sharing(params: Mapping[str, Tensor]) -> list[str]:
    sizes = {name: param.nbytes for name, param in params.items() if is_shareable(param)}
    least = _LEAST if sum(sizes.values()) >= _TOGETHER else _LARGE
    return sorted(name for name, size in sizes.items() if size >= least)


class SharedUpdate:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.common: dict[str, Common] = {}
        self._splits = self._faults = 0
        self._decided = False
        #: The last `common`, with the parameters and slots in which all of it was found.
        self._all_in: tuple[object, ...] = (None,)

    @property
    def decided(self) -> bool:
        """Whether `begin` has been called, or ruled out. It is the same on every rank."""
        return self._decided

    def rule_out(self) -> None:
        self._decided = True

    def is_possible(self, here: context.Context) -> bool:
        """The same on every rank."""
        settings, stepper = here.settings, self._replica.stepper
        seen = here.run.separate or any(hook.users_fn for hook in settings.hooks)
        alone = settings.wrap or settings.mesh or here.run.group.processes.size == 1
        return stepper.is_adam and stepper.is_plain and not (seen or alone)

    def begin(
        self,
        params: dict[str, Tensor],
        saved: optim.OptState,
        grads: Mapping[str, Tensor],
        group: Group,
        spares: int = 0,
    ) -> None:
        """Move what can be shared into common memory, changing the dicts. A collective.

        It comes before the first update, which would give every rank all of the optimizer's slots.
        """
        self._decided, slots = True, saved["slots"]
        groups = zip(self._replica.stepper.groups, saved["groups"], strict=True)
        new = {n: one for members, one in groups for n in members if n in grads and n not in slots}
        self._replica.let_go()
        names = worth_sharing({name: params[name] for name in (*slots, *new)})
        # A view that the model has kept of a weight would not follow it to the common memory.
        names = [name for name in names if torch_private.is_sole_holder(params[name])]
        refused = any(grad.is_sparse or grad.is_complex() for grad in grads.values())
        if refused or not is_fused(saved) or len({params[name].dtype for name in names}) != 1:
            names = []
        # Replicas that differ must go on differing, for the check that reports it.
        tensors = (t for name in names for t in (params[name], *slots.get(name, {}).values()))
        if not group.agree("sharing the update", names and [names, *map(tree.checksum, tensors)]):
            return
        slots.update({name: first_slots(params[name], one) for name, one in new.items()})
        for name in names:
            if (common := Common.of(name, params, saved, group, spares)) is None:
                break
            self.common[name] = common
        for name in new:  # The moments that are not shared need memory too.
            slots[name] = {k: optim.laid_out_like(params[name], t) for k, t in slots[name].items()}

    def leave(self) -> None:
        """Write to the common memory no more. A state's views then act as ordinary tensors."""
        self.common, self._all_in = {}, (None,)

    def was_written(self, moments: bool) -> bool:
        """Looking takes time, so it looks at the `moments` only if some code could reach them."""
        # A first write to a view is a page fault, so with none there is no need to look again.
        faults, common = memory_file.page_faults(), self.common.values()
        if faults == self._faults:
            return False
        views = [v for one in common for key, v in one.views.items() if moments or key == PARAM]
        views += [view for one in common for view in one.spares]
        if any(one.has_moved() for one in common) or memory_file.has_copied(*views):
            return True
        self._faults = faults
        return False

    def in_parts(
        self, params: dict[str, Tensor], saved: optim.OptState, here: context.Context
    ) -> Container[str]:
        """The gradients that nothing but `updated` will read, if it is to get this state."""
        settings = here.settings
        if settings.update_wraps or settings.loss_scaling:
            return ()
        return self._still_in(params, saved)

    def _still_in(self, params: dict[str, Tensor], saved: optim.OptState) -> dict[str, Common]:
        """What a sealed step's state has of `common`.

        Only this class edits such a state's dicts, and it makes the same change to `common`.
        """
        given = self.common, params, saved["slots"]
        if all(map(operator.is_, given, self._all_in)):
            return self.common
        found = {name: one for name, one in self.common.items() if one.is_in(params, saved)}
        self._all_in = (found, *given[1:]) if len(found) == len(self.common) else (None,)
        return found

    def updated(
        self,
        params: dict[str, Tensor],
        saved: optim.OptState,
        grads: Mapping[str, Tensor],
        here: context.Context,
    ) -> tuple[dict[str, Tensor], optim.OptState]:
        """A sealed step's update, in place. A collective of the processes."""
        group = here.run.group.processes
        if self._decided or not self.is_possible(here):
            self.rule_out()
        else:
            self.begin(params, saved, grads, group, here.run.group.hosted - 1)
        if self.common:
            grads = self._step(params, saved, grads, group)
        return update.updated(self._replica, params, saved, grads, in_place=True, sealed=True)

    def _step(
        self,
        params: dict[str, Tensor],
        saved: optim.OptState,
        grads: Mapping[str, Tensor],
        group: Group,
    ) -> Mapping[str, Tensor]:
        """The shared part of the update. It returns the other gradients."""
        self.common = self._still_in(params, saved)
        if not group.any("the start of an update", self.was_written(moments=False)):
            left = self.step_parts(saved, grads, group)
            self._trim(grads)
            return left
        self._replica.let_go()
        whole = {name: _joined(grads[name], group) for name in self.common if name in grads}
        while self.common:
            self.common.popitem()[1].copy_out(params, saved)
        return {**grads, **whole}

    def _trim(self, grads: Mapping[str, Tensor]) -> None:
        """The weights have left holes in the heap, through which large gradients wander.

        Handing back their pages costs up to half a step, so it is done ever more seldom. A step of
        the user's would pay several times as much, and goes without.
        """
        self._splits += 1
        if self._splits.bit_count() == 1 and any(
            grads[name].numel() * grads[name].itemsize >= _LARGE
            for name in self.common.keys() & grads.keys()
        ):
            allocator.trim()

    def step_parts(
        self, saved: optim.OptState, grads: Mapping[str, Tensor], group: Group
    ) -> dict[str, Tensor]:
        """Step this rank's parts, and return the gradients of what is not shared. A collective."""
        parts = {name: common.parts for name, common in self.common.items() if name in grads}
        flat = {name: grads[name].to_dense().reshape(-1) for name in parts}
        groups = [{**one, "lr": float(one["lr"])} for one in saved["groups"]]
        call = FusedAdam.of(
            {"slots": {n: saved["slots"][n] | parts[n] for n in parts}, "groups": groups},
            self._replica.stepper.groups,
            {name: parts[name][PARAM] for name in parts},
            {name: grad[group.part(len(grad), group.rank)] for name, grad in flat.items()},
        )
        if parts:
            assert call is not None
            call.step(groups)
        group.exchange("the end of an update")
        return {name: grad for name, grad in grads.items() if name not in parts}


def _joined(grad: Tensor, group: Group) -> Tensor:
    """The whole of a gradient of which each rank has only its own part."""
    flat = grad.to_dense().reshape(-1)
    total, part = torch.zeros_like(flat), group.part(len(flat), group.rank)
    total[part] = flat[part]
    group.start_sum(total)()
    return total.view(grad.shape)


def shared_update(template: Template, run: context.Run) -> SharedUpdate:
    kept = kept_for(template, run)
    return kept.get(SharedUpdate, template, lambda: SharedUpdate(replica_for(template, run)))
