"""CPU ranks on one host keep one copy of each large parameter and its slots, and split its update.

Each rank sums only its own part of the gradient, and steps only that part. Every rank's state still
has the whole tensors, with the same bits. It is done only where no code of the user's sees a state
between updates, since what one rank wrote to it would reach the others.
"""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpfn.core import context, optim
from ddpfn.core.replica import Replica, kept_for, replica_for
from ddpfn.core.template import Template
from ddpfn.util import tree

_LARGE, _PAGE = 1 << 20, 4096


class SharedUpdate:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        #: The parameters that are in common memory, by name.
        self._params: dict[str, Tensor] = {}
        #: The checksums of the candidates after the first update, and whether that is all past.
        self._checksums: dict[str, int | None] | None = None
        self._decided = False

    def _names(self, params: Mapping[str, Tensor]) -> list[str]:
        """A state that was copied since, for some code that might keep it, shares nothing."""
        return [name for name, param in self._params.items() if params[name] is param]

    def in_parts(self, params: Mapping[str, Tensor], here: context.Context) -> Container[str]:
        """The gradients that nothing but `step` will read."""
        settings = here.settings
        whole = not self._params or settings.update_wraps or settings.loss_scaling
        return () if whole or not here.call.sealed else self._names(params)

    def step(
        self,
        params: dict[str, Tensor],
        saved: optim.OptState,
        grads: Mapping[str, Tensor],
        here: context.Context,
    ) -> Mapping[str, Tensor]:
        """Update the shared parameters in place, and return the other gradients. A collective."""
        if not self._decided:
            self._decide(params, saved, here)
        self._params = {name: params[name] for name in self._names(params)}
        if not (names := [name for name in self._params if name in grads]):
            return grads
        group = here.run.group

        def mine(tensor: Any) -> Any:
            flat = tensor.to_dense().reshape(-1)
            return flat[group.part(len(flat), group.rank)] if tensor.ndim else tensor

        slots = {name: {k: mine(v) for k, v in saved["slots"][name].items()} for name in names}
        parts = [{name: mine(whole[name]) for name in names} for whole in (params, grads)]
        group.exchange("the start of an update")
        groups = [{**one, "lr": float(one["lr"])} for one in saved["groups"]]
        own = {"slots": slots, "groups": groups}
        stepped = optim.step_fused_adam(own, self._replica.groups, *parts)
        assert stepped
        group.exchange("the end of an update")
        return {name: grad for name, grad in grads.items() if name not in slots}

    def note(self, params: Mapping[str, Tensor], saved: optim.OptState) -> None:
        """After an update. A forward that writes to its weights shows by the next."""
        if self._checksums is None and not self._decided:
            fits = (n for n in saved["slots"] if params[n].is_cpu and params[n].is_contiguous())
            large = (n for n in fits if params[n].nbytes >= _LARGE and params[n].itemsize >= 4)
            self._checksums = {name: tree.checksum(params[name]) for name in sorted(large)}

    def _decide(
        self, params: dict[str, Tensor], saved: optim.OptState, here: context.Context
    ) -> None:
        settings, run = here.settings, here.run
        seen = run.separate or any(hook.users_fn for hook in settings.hooks)
        others = settings.wrap or settings.mesh or settings.virtual or run.group.size == 1
        plain = self._replica.is_plain_adam and optim.is_fused(saved)
        self._decided = bool(seen or others or not plain) or self._checksums is not None
        if seen or others or not plain or not (checksums := self._checksums):
            return
        written = any(tree.checksum(params[name]) != mark for name, mark in checksums.items())
        if run.group.any(
            "sharing the update", written or len({params[n].dtype for n in checksums}) > 1
        ):
            return
        places = [(params, name) for name in checksums]
        places += [(s, k) for n in checksums for s in [saved["slots"][n]] for k in s if s[k].ndim]
        sizes = [table[key].nbytes + -table[key].nbytes % _PAGE for table, key in places]
        if (memory := run.group.common_memory(sum(sizes))) is None:
            return
        self._replica.let_go()
        for (table, key), size in zip(places, sizes, strict=True):
            old, part = table[key], run.group.part(table[key].numel(), run.group.rank)
            new = torch.frombuffer(memory[: old.nbytes], dtype=old.dtype)
            new[part] = old.reshape(-1)[part]
            table[key], memory = new.view(old.shape), memory[size:]
        self._params = {name: params[name] for name in checksums}
        run.group.exchange("having shared the state")


def shared_update(template: Template, run: context.Run) -> SharedUpdate:
    kept = kept_for(template, run)
    return kept.get(SharedUpdate, template, lambda: SharedUpdate(replica_for(template, run)))
