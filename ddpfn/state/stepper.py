"""A working copy of the optimizer and its scheduler, onto which a state's slots are bound."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpfn.core import context
from ddpfn.state import optim
from ddpfn.util import captured, dtensor, schedule, torch_private, tree

_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


class Stepper:
    def __init__(self, optimizer: Any, scheduler: Any, names: Mapping[int, str]) -> None:
        """`names` has the model's parameters by id. Its owner keeps it up to date."""
        self.optimizer, self.scheduler, self._names = optimizer, scheduler, names
        self.is_adam = type(optimizer) in _ADAMS
        self.schedulers = optim.schedulers(scheduler)
        #: A scheduler holds the model or a layer, and may set its attributes.
        self.schedules_the_model = any(isinstance(one, torch.nn.Module) for one in self.schedulers)
        bare = type(optimizer) in optim.ELEMENTWISE and not torch_private.has_step_hooks(optimizer)
        #: The scheduler and the update cannot tell which of them comes first.
        self.schedules_apart = bare and _sees_no_tensor(self.schedulers)
        groups = getattr(optimizer, "param_groups", ())
        self.groups = [[names[id(param)] for param in group["params"]] for group in groups]
        #: The optimizer that a wrapper supplied, and what to call in place of its `step`.
        self.owner: Any = None
        self.owner_step: Callable[[], Any] | None = None
        self._steps = 0
        self._bound: optim.OptState | None = None
        #: The kinds of the last gradients that an update at once has taken.
        self.accepted_grads: list[Any] = []

    @property
    def _holder(self) -> Any:
        return self.optimizer if self.owner is None else getattr(self.owner, "optim", self.owner)

    @property
    def partitions_slots(self) -> bool:
        return self.owner is not None and hasattr(self.owner, "optim")

    @property
    def updated_here(self) -> set[str]:
        """The parameters that this rank's part of the optimizer steps."""
        groups, names = getattr(self._holder, "param_groups", ()), self._names
        return {names[id(param)] for group in groups for param in group["params"]}

    @property
    def is_plain(self) -> bool:
        """Whether it is element-wise, and shows its weights and slots to no code of the user's."""
        return self.schedules_apart and not torch_private.has_step_hooks(self.optimizer)

    def forget(self) -> None:
        self._bound = None

    def let_go(self) -> None:
        if self.optimizer is not None:
            self._holder.state.clear()
        self.forget()

    def bind(self, saved: optim.OptState) -> None:
        if saved is not self._bound:
            optim.write(saved, self.optimizer, self._holder, self.schedulers, self._names)
        self._bound = None

    def read(self) -> optim.OptState:
        self._bound = optim.read(self.optimizer, self._holder, self.schedulers, self._names)
        return self._bound

    def step(self) -> None:
        """On the bound slots, and the gradients that the parameters have."""
        groups = () if self.is_plain else self.optimizer.param_groups
        params = [param for group in groups for param in group["params"]]
        shards = list(filter(dtensor.is_sharded, params))
        self._steps += 1
        # Looking reads whole tensors, so it is done ever more seldom. A wrapper has its own marks.
        watched = params if schedule.is_due(self._steps) and self.owner is None else []
        marks = self._attributes(watched)
        # Assigning to a DTensor's `data` replaces only its empty storage, and the values are lost.
        before = [shard.untyped_storage() for shard in shards]
        self._step()
        for shard, storage in zip(shards, before, strict=True):
            if shard.untyped_storage() is not storage:
                raise RuntimeError(
                    f"{type(self.optimizer).__name__} assigned to the data of the sharded "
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

    def _step(self) -> None:
        if self.owner is None:
            self.optimizer.step()
            return
        source = {id(p): group for group in self.optimizer.param_groups for p in group["params"]}
        for group in self.owner.param_groups:
            group.update(optim.hyperparameters(source[id(group["params"][0])]))
        (self.owner_step or self.owner.step)()

    def step_scheduler(self, saved: optim.OptState, *metric: float) -> optim.OptState:
        self.bind({**optim.copied({**saved, "slots": {}}, {}, None), "slots": saved["slots"]})
        self.scheduler.step(*metric)
        return self.read()

    def next_schedule(self, saved: optim.OptState) -> optim.OptState:
        """What a step of the scheduler changes in `saved`, if it `schedules_apart`."""
        after = self.step_scheduler({**saved, "slots": {}})
        return {key: after[key] for key in ("groups", "schedulers")}


def _sees_no_tensor(chain: list[Any]) -> bool:
    """Whether the schedulers are torch's, and have no function that holds a model or optimizer."""
    if any(type(one).__module__ != "torch.optim.lr_scheduler" for one in chain):
        return False
    functions = (leaf for one in chain for _, leaf in tree.leaves(vars(one)) if callable(leaf))
    ways_in = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer
    return not list(captured.held_by(functions, ways_in, {}))
