"""The first virtual rank of a process makes the update for all of them, on the one set of slots.

Each keeps weights of its own, since a forward may write to them through `.data`. Before an update
those must be equal, and after it the others are given the first's. Where processes split the update
of a parameter, each virtual rank has its own view of the common memory, and nothing is copied.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core import context, optim
from ddpfn.core.replica import Replica, kept_for
from ddpfn.core.shared_update import SharedUpdate, shared_update
from ddpfn.util import torch_private, tree
from ddpfn.util.exceptions import Drift

Params = dict[str, Tensor]
Update = Callable[[], tuple[Params, optim.OptState]]


class OneUpdate:
    """Each virtual rank has one, and all decide alike."""

    def __init__(self, replica: Replica, shared: SharedUpdate) -> None:
        self._replica, self._shared = replica, shared
        # An optimizer or a scheduler of the user's may do things that every rank needs done.
        self._possible = replica.stepper.is_plain
        self._begun = False
        #: This process's virtual ranks, with their weights in the last pass, and this one's place.
        self._hosted: list[tuple[Replica, Params]] = []
        self._place = 0

    def applies(self, here: context.Context) -> bool:
        """Whether no code of the user's runs between a pass and the next."""
        settings = here.settings
        wanted = self._possible and settings.virtual is not None and here.call.sealed
        return wanted and not any(hook.users_fn for hook in settings.hooks)

    def expect_writes(self) -> None:
        """Keep to separate updates, unless the ranks already share their slots.

        A rank without rows runs no forward, and so misses a write. The next forward may make up for
        that, as a pruning mask does, but `_check_equal` would have refused it by then.
        """
        self._possible &= self._begun

    def before_pass(self, params: Params, here: context.Context) -> None:
        if self.applies(here):
            self._hosted = here.run.group.once(list)
            self._place = len(self._hosted)
            self._hosted.append((self._replica, params))

    def updated(self, update: Update, group: Group) -> tuple[Params, optim.OptState]:
        """This rank's share in the first rank's `update`, which works in place."""
        every, saved = group.once(lambda: self._for_all(update, group))
        self._begun, self._hosted = True, []
        return every[self._place], saved

    def _for_all(self, update: Update, group: Group) -> tuple[list[Params], optim.OptState]:
        # The other ranks are still inside their passes, and would compare with updated weights.
        for replica, _ in self._hosted:
            replica.check_unchanged()
        if others := [params for _, params in self._hosted[1:]]:
            self._check_equal(group)
        was_common = set(self._shared.common)
        new, saved = update()
        common = self._shared.common
        own = [name for name in self._replica.trainable if name not in common]
        for place, params in enumerate(others):
            if common.keys() != was_common:  # A new dict makes the working copy bind it again.
                views = {name: one.spares[place] for name, one in common.items()}
                left = {name: torch.empty_like(new[name]) for name in was_common - views.keys()}
                others[place] = params = params | views | left
            if own:
                torch_private.copy_([params[name] for name in own], [new[name] for name in own])
        return [new, *others], saved

    def _check_equal(self, group: Group) -> None:
        first, *others = (params for _, params in self._hosted)
        common = self._shared.common
        equal = common if common and not self._shared.was_written(moments=False) else ()
        for rank, params in enumerate(others, group.rank + 1):
            for name in self._replica.trainable:
                if name not in equal and not tree.same_bits(params[name], first[name]):
                    raise Drift(
                        f"Replicas differ in step {group.step}: the loss has left other values in "
                        f"{name!r} on rank {rank} than on rank {group.rank}. A write through .data "
                        "must be the same on every rank, even one without rows. Make it in the "
                        "step, with state.replace(params=...)."
                    )


def one_update(replica: Replica, run: context.Run) -> OneUpdate:
    template = replica.template
    return kept_for(template, run).get(
        OneUpdate, template, lambda: OneUpdate(replica, shared_update(template, run))
    )
