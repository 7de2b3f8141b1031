"""CPU ranks on one host keep one copy of each large parameter and its slots, and split its update.

Each rank sums only its own part of the gradient, and steps only that part. Every rank's state still
has the whole tensors, with the same bits. It is done only where no code of the user's sees a state
between updates, since what one rank wrote to it would reach the others. A forward can still write
to a weight through `.data`, so the state has a copy-on-write view, and a write ends the sharing.
"""

import mmap
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core import context, optim
from ddpfn.core.fused import FusedAdam, is_fused
from ddpfn.core.replica import Replica, kept_for, replica_for
from ddpfn.core.template import Template
from ddpfn.util import allocator, memory_file, tree

_LARGE = 1 << 20


class SharedUpdate:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        #: The parameters that are in common memory, as the state has them and as they are written.
        self._params: dict[str, Tensor] = {}
        self._common: dict[str, Tensor] = {}
        self._updates = 0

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
        self._updates += 1
        if self._updates == 2:  # The first has made the optimizer's slots.
            self._share(params, saved, here)
        if not self._params:
            return grads
        self._params = {name: params[name] for name in self._names(params)}
        self._common = {name: self._common[name] for name in self._params}
        if not (names := [name for name in self._params if name in grads]):
            return grads
        group = here.run.group
        written = any(memory_file.has_copied(p.data_ptr(), p.nbytes) for p in self._params.values())
        if group.any("the start of an update", written):
            return self._separate(params, saved, grads, group)

        def mine(tensor: Any) -> Any:
            flat = tensor.to_dense().reshape(-1)
            return flat[group.part(len(flat), group.rank)] if tensor.ndim else tensor

        slots = {name: {k: mine(v) for k, v in saved["slots"][name].items()} for name in names}
        parts = [{name: mine(whole[name]) for name in names} for whole in (self._common, grads)]
        groups = [{**one, "lr": float(one["lr"])} for one in saved["groups"]]
        own = {"slots": slots, "groups": groups}
        call = FusedAdam.of(own, self._replica.stepper.groups, *parts)
        assert call is not None
        call.step(groups)
        group.exchange("the end of an update")
        return {name: grad for name, grad in grads.items() if name not in slots}

    def _share(
        self, params: dict[str, Tensor], saved: optim.OptState, here: context.Context
    ) -> None:
        settings, group = here.settings, here.run.group
        seen = here.run.separate or any(hook.users_fn for hook in settings.hooks)
        others = settings.wrap or settings.mesh or settings.virtual or group.size == 1
        stepper = self._replica.stepper
        if seen or others or not (stepper.is_adam and stepper.is_plain and is_fused(saved)):
            return
        fits = (n for n in saved["slots"] if params[n].is_cpu and params[n].is_contiguous())
        names = sorted(n for n in fits if params[n].nbytes >= _LARGE and params[n].itemsize >= 4)
        if len({params[name].dtype for name in names}) != 1:
            return
        # Replicas that differ must go on differing, for the check that reports it.
        checksums = repr([tree.checksum(params[name]) for name in names]).encode()
        if len(set(group.exchange("sharing the update", checksums))) > 1:
            return
        places = [(params, name) for name in names]
        places += [(s, k) for n in names for s in [saved["slots"][n]] for k in s if s[k].ndim]
        sizes = [table[key].nbytes + -table[key].nbytes % mmap.PAGESIZE for table, key in places]
        if (views := group.common_memory(sum(sizes))) is None:
            return
        self._replica.let_go()
        for (table, key), size in zip(places, sizes, strict=True):
            old, part = table[key], group.part(table[key].numel(), group.rank)
            common, own = (torch.frombuffer(v[: old.nbytes], dtype=old.dtype) for v in views)
            common[part] = old.reshape(-1)[part]
            if table is params:
                self._params[key], self._common[key] = own.view(old.shape), common
            table[key] = self._params[key] if table is params else common.view(old.shape)
            views = views[0][size:], views[1][size:]
            del old
            allocator.trim()
        group.exchange("having shared the state")

    def _separate(
        self,
        params: dict[str, Tensor],
        saved: optim.OptState,
        grads: Mapping[str, Tensor],
        group: Group,
    ) -> Mapping[str, Tensor]:
        """Give this rank tensors of its own again, and the whole of each gradient."""
        self._replica.let_go()
        whole = dict(grads)
        for name in self._params:
            params[name] = params[name].clone()
            saved["slots"][name] = {key: t.clone() for key, t in saved["slots"][name].items()}
            if name in grads:
                flat = grads[name].to_dense().reshape(-1)
                total, part = torch.zeros_like(flat), group.part(len(flat), group.rank)
                total[part] = flat[part]
                group.start_sum(total)()
                whole[name] = total.view(params[name].shape)
        self._params, self._common = {}, {}
        return whole


def shared_update(template: Template, run: context.Run) -> SharedUpdate:
    kept = kept_for(template, run)
    return kept.get(SharedUpdate, template, lambda: SharedUpdate(replica_for(template, run)))
