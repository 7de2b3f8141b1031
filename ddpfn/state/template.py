"""The part of a `TrainState` that never changes: its model and optimizer, without their tensors."""

import copy
import functools
import threading
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ddpfn.core.context import Kept
from ddpfn.state import admission, markings, optim
from ddpfn.state.copying import copy_model, tensors_of, warn_of_attributes
from ddpfn.util import pickling, torch_private


class Template:
    """Builds working copies, so that the user's own objects are never run or changed."""

    #: The names of the parameters that are composite tensors, as a quantised weight is.
    composite: frozenset[str] = frozenset()

    def __init__(self, model: nn.Module, optimizers: list[Any], schedulers: list[Any]) -> None:
        admission.check(model, optimizers, schedulers)
        self.name = type(model).__name__
        self.optimizer_classes = list(map(type, optimizers))
        self.schedulers = [type(one).__name__ for one in optim.chain_of(schedulers)]
        self.needs_metric = any(isinstance(one, ReduceLROnPlateau) for one in schedulers)
        named = model.named_parameters()
        self.composite = frozenset(name for name, p in named if torch_private.is_composite(p))
        self._local = threading.local()
        self._originals = weakref.WeakValueDictionary({id(p): p for p in model.parameters()})
        #: In a rank, the ids that the originals had in the caller.
        self._sent: set[int] = set()
        memo: dict[int, Any] = {}
        try:
            blanks = [types.SimpleNamespace() for _ in optimizers]
            self._parts = _copy(model, optimizers, schedulers, blanks, memo)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"TrainState.create: cannot copy the model, optimizer or scheduler, because "
                f"{pickling.culprit((model, schedulers))} ({error}). Keep that outside them. Pass "
                "plain objects here; a wrapper or a sharded optimizer goes in wrap_with."
            ) from error
        markings.drop_what_cannot_be_stored(self._parts[0])
        warn_of_attributes(model, memo)

    def build(self) -> optim.Parts:
        """A new model, optimizers and schedulers, whose tensors are all empty."""
        parts = _copy(*self._parts, [object.__new__(kind) for kind in self.optimizer_classes], {})
        for optimizer in parts[1]:
            Optimizer.__setstate__(optimizer, {})
            torch_private.mark_scheduled(optimizer)
        return parts

    def groups(self) -> list[list[str]]:
        """The names of the parameters in each group of each optimizer."""
        model, optimizers, _ = self._parts
        names = {id(param): name for name, param in model.named_parameters()}
        return [[names[id(p)] for p in group["params"]] for group in optim.groups_of(optimizers)]

    @property
    def optimizer_names(self) -> str | None:
        return " and ".join(kind.__name__ for kind in self.optimizer_classes) or None

    def optimizer_of(self, name: str) -> type:
        """The class that updates a parameter."""
        param, owners = self._parts[0].get_parameter(name), enumerate(self._parts[1])
        found = (n for n, one in owners if any(p is param for p in optim.params_of(one)))
        return self.optimizer_classes[next(found, 0)]

    @functools.cached_property
    def has_modes(self) -> bool:
        return any(map(optim.has_modes, self.optimizer_classes))

    def frozen(self) -> set[str]:
        """The names of the parameters that no update writes to."""
        return {name for name, p in self._parts[0].named_parameters() if not p.requires_grad}

    def is_original(self, tensor: Tensor) -> bool:
        """Whether this is a parameter of the very model that the user passed in."""
        return self._originals.get(id(tensor)) is tensor or pickling.sent_as(tensor) in self._sent

    @property
    def kept(self) -> Kept:
        """Where this thread keeps its working copy between direct calls."""
        return vars(self._local).get("kept") or vars(self._local).setdefault("kept", Kept())

    def __getstate__(self) -> dict[str, Any]:
        left_out = {"_local": None, "_originals": None}
        marks = markings.noted(self._parts[0])
        return vars(self) | left_out | {"_sent": set(self._originals), "markings": marks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        markings.restore(state.pop("markings", ()))
        if "optimizer_class" in state:  # It was stored when a state had at most one of each.
            model, *others = state["_parts"]
            state["_parts"] = model, *map(optim.listed, others)
            state["optimizer_classes"] = optim.listed(state.pop("optimizer_class"))
        vars(self).update(state, _local=threading.local(), _originals={})

    def __deepcopy__(self, memo: Any) -> "Template":
        return self


def _copy(
    model: nn.Module,
    optimizers: list[Any],
    schedulers: list[Any],
    blanks: list[Any],
    memo: dict[int, Any],
) -> optim.Parts:
    """Copy them all at once. Each optimizer's attributes go into one of the `blanks`.

    An optimizer's own way of being copied keeps only its groups and state, and so loses hooks
    and the attributes of a subclass.
    """
    tensors = tensors_of(model).values()
    empty = {id(one): torch.empty(0, dtype=one.dtype, device="cpu") for one in tensors}
    copied = copy_model(model, empty, memo)
    memo.update(zip(map(id, optimizers), blanks, strict=True))
    for optimizer, blank in zip(optimizers, blanks, strict=True):
        left_out = "step", "state", "state_dict"  # A scheduler, and on_ranks, set the methods.
        attributes = {k: v for k, v in vars(optimizer).items() if k not in left_out}
        vars(blank).update(copy.deepcopy(attributes, memo), state=type(optimizer.state)(dict))
    return copied, blanks, [copy.deepcopy(scheduler, memo) for scheduler in schedulers]
