"""A working copy of the optimizers and their schedulers, onto which a state's slots are bound."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpfn.core import context
from ddpfn.state import optim
from ddpfn.util import captured, dtensor, schedule, torch_private, tree

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


def communicates_itself(optimizer: str) -> str:
    """The way out for an optimizer that shares its work out over the ranks."""
    return (
        f"{optimizer} shares its work and its state out over the ranks by itself, so no rank "
        "would have a whole state to save or return. Use its version for one process, such as "
        "torch.optim.Muon or SingleDeviceMuon: ddpfn gives it the summed gradient. To spread an "
        "optimizer's state, use ZeroRedundancyOptimizer in wrap_with."
    )


class Stepper:
    def __init__(self, optimizers: list[Any], schedulers: list[Any], names: Mapping[int, str]):
        """`names` has the model's parameters by id. Its owner keeps it up to date."""
        self.optimizers, self.schedulers, self._names = optimizers, schedulers, names
        self.is_adam = all(type(one) in _ADAMS for one in optimizers)
        self.chain = optim.chain_of(schedulers)
        #: A scheduler holds the model or a layer, and may set its attributes.
        self.schedules_the_model = any(isinstance(one, torch.nn.Module) for one in self.chain)
        is_known = bool(optimizers) and all(type(one) in optim.KNOWN for one in optimizers)
        #: The schedulers and the update cannot tell which of them comes first.
        self.schedules_apart = is_known and not self._has_hooks and _sees_no_tensor(self.chain)
        groups = optim.groups_of(optimizers)
        self.groups = [[names[id(param)] for param in group["params"]] for group in groups]
        self._params_of = [{names[id(p)] for p in optim.params_of(one)} for one in optimizers]
        #: The optimizers that a wrapper has supplied in their place, and what to call in place of
        #: their `step`.
        self.owners: list[Any] = []
        self.owner_step: Callable[[], Any] | None = None
        self._steps = 0
        self._bound: optim.OptState | None = None
        #: The kinds of the last gradients that an update at once has taken.
        self.accepted_grads: list[Any] = []

    @property
    def _holders(self) -> list[Any]:
        return [getattr(owner, "optim", owner) for owner in self.owners] or self.optimizers

    @property
    def _has_hooks(self) -> bool:
        return any(map(torch_private.has_step_hooks, self.optimizers))

    @property
    def partitions_slots(self) -> bool:
        return bool(self.owners) and any(hasattr(owner, "optim") for owner in self.owners)

    @property
    def updated_here(self) -> set[str]:
        """The parameters that this rank's part of the optimizers steps."""
        return {self._names[id(p)] for holder in self._holders for p in optim.params_of(holder)}

    @property
    def is_plain(self) -> bool:
        """Whether it shows its weights and slots to no code of the user's."""
        return self.schedules_apart and not self._has_hooks

    def due(self, grads: Iterable[str]) -> list[Any]:
        """The optimizers that an update steps: the only one, or those that have a gradient."""
        if len(self.optimizers) == 1:
            return self.optimizers
        pairs = zip(self.optimizers, self._params_of, strict=True)
        return [optimizer for optimizer, names in pairs if not names.isdisjoint(grads)]

    def forget(self) -> None:
        self._bound = None

    def let_go(self) -> None:
        for holder in self._holders:
            holder.state.clear()
        self.forget()

    def bind(self, saved: optim.OptState) -> None:
        if saved is not self._bound:
            optim.write(saved, self.optimizers, self._holders, self.chain, self._names)
        self._bound = None

    def read(self) -> optim.OptState:
        self._bound = optim.read(self.optimizers, self._holders, self.chain, self._names)
        return self._bound

    def step(self, due: list[Any]) -> None:
        """On the bound slots, and the gradients that the parameters have."""
        self._steps += 1
        for number, optimizer in enumerate(self.optimizers):
            if optimizer in due:
                self._step_checked(optimizer, self.owners[number] if self.owners else None)
        if self.owner_step is not None:
            self.owner_step()

    def _step_checked(self, optimizer: Any, owner: Any) -> None:
        params = [] if self.is_plain else optim.params_of(optimizer)
        shards = list(filter(dtensor.is_sharded, params))
        # Looking reads whole tensors, so it is done ever more seldom. A wrapper has its own marks.
        watched = params if schedule.is_due(self._steps) and owner is None else []
        marks = self._attributes(watched)
        # Assigning to a DTensor's `data` replaces only its empty storage, and the values are lost.
        before = [shard.untyped_storage() for shard in shards]
        self._step(optimizer, owner)
        for shard, storage in zip(shards, before, strict=True):
            if shard.untyped_storage() is not storage:
                raise RuntimeError(
                    f"{type(optimizer).__name__} assigned to the data of the sharded "
                    f"parameter {self._names[id(shard)]!r}, which torch ignores. Write "
                    "param.data.copy_(new) instead of param.data = new, or do not shard the model."
                )
        if changed := self._attributes(watched) - marks:
            context.current().run.warn_once(
                f"The optimizer keeps {min(changed)[0]!r} as an attribute of a parameter, so it is "
                "no part of the state, and a checkpoint or another run loses it. Keep it in "
                "self.state[param].",
                topic="an optimizer's attributes",
            )

    def _attributes(self, params: list[Tensor]) -> set[tuple[str, int | None]]:
        """The names and fingerprints of the tensors and numbers that `params` carry.

        An attribute that is another of the model's parameters is in the state, and is left out.
        So are those of a tensor that the optimizer has added to its groups for itself.
        """
        return {
            (f"{self._names[id(param)]}.{key}", tree.fingerprint(dtensor.local(value)))
            for param in params
            if id(param) in self._names and not torch_private.is_composite(param)
            for key, value in vars(param).items()
            if isinstance(value, Tensor | int | float) and id(value) not in self._names
        }

    def _step(self, optimizer: Any, owner: Any) -> None:
        if owner is not None and owner is not optimizer:
            source = {id(p): group for group in optimizer.param_groups for p in group["params"]}
            for group in owner.param_groups:
                group.update(optim.hyperparameters(source[id(group["params"][0])]))
        try:
            if self.owner_step is None:
                (optimizer if owner is None else owner).step()
        except ValueError as error:
            if "process group has not been initialized" not in str(error):
                raise
            raise ValueError(communicates_itself(type(optimizer).__name__)) from error

    def step_schedulers(self, due: list[Any], *metric: float) -> None:
        """Those of the optimizers that are `due`, on what is bound."""
        for scheduler in self.schedulers:
            if scheduler.optimizer in due:
                scheduler.step(*metric)

    def scheduled(self, saved: optim.OptState, due: list[Any], *metric: float) -> optim.OptState:
        """`saved` after `step_schedulers`."""
        self.bind({**optim.copied({**saved, "slots": {}}, {}, None), "slots": saved["slots"]})
        self.step_schedulers(due, *metric)
        return self.read()

    def next_schedule(self, saved: optim.OptState, due: list[Any]) -> optim.OptState:
        """What a step of the schedulers changes in `saved`, if it `schedules_apart`."""
        after = self.scheduled({**saved, "slots": {}}, due)
        return {key: after[key] for key in ("groups", "schedulers")}


def _sees_no_tensor(chain: list[Any]) -> bool:
    """Whether the schedulers are torch's, and have no function that holds a model or optimizer."""
    if any(type(one).__module__ != "torch.optim.lr_scheduler" for one in chain):
        return False
    functions = (leaf for one in chain for _, leaf in tree.leaves(vars(one)) if callable(leaf))
    ways_in = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer
    return not list(captured.held_by(functions, ways_in, {}))
