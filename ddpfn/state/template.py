"""The part of a `TrainState` that never changes: its model and optimizer, without their tensors."""

import copy
import functools
import inspect
import threading
import types
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ddpfn.core.context import Kept
from ddpfn.state import markings, optim
from ddpfn.state.copying import copy_model, tensors_of, warn_of_attributes
from ddpfn.util import dtensor, pickling, torch_private, tree


class Template:
    """Builds working copies, so that the user's own objects are never run or changed."""

    #: The names of the parameters that are composite tensors, as a quantised weight is.
    composite: frozenset[str] = frozenset()

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, scheduler: Any) -> None:
        _check(model, optimizer, scheduler)
        self.name = type(model).__name__
        self.optimizer_class = None if optimizer is None else type(optimizer)
        self.schedulers = [type(one).__name__ for one in optim.schedulers(scheduler)]
        self.needs_metric = isinstance(scheduler, ReduceLROnPlateau)
        named = model.named_parameters()
        self.composite = frozenset(name for name, p in named if torch_private.is_composite(p))
        self._local = threading.local()
        self._originals = weakref.WeakValueDictionary({id(p): p for p in model.parameters()})
        #: In a rank, the ids that the originals had in the caller.
        self._sent: set[int] = set()
        memo: dict[int, Any] = {}
        try:
            self._parts = _copy(model, optimizer, scheduler, types.SimpleNamespace(), memo)
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"TrainState.create: cannot copy the model, optimizer or scheduler, because "
                f"{pickling.culprit((model, scheduler))} ({error}). Keep that outside them. Pass "
                "plain objects here; a wrapper or a sharded optimizer goes in wrap_with."
            ) from error
        markings.drop_what_cannot_be_stored(self._parts[0])
        warn_of_attributes(model, memo)

    def build(self) -> tuple[nn.Module, Any, Any]:
        """A new model, optimizer and scheduler, whose tensors are all empty."""
        kind = self.optimizer_class
        model, optimizer, scheduler = _copy(*self._parts, kind and object.__new__(kind), {})
        if optimizer is not None:
            Optimizer.__setstate__(optimizer, {})
            torch_private.mark_scheduled(optimizer)
        return model, optimizer, scheduler

    def groups(self) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        model, optimizer, _ = self._parts
        names = {id(param): name for name, param in model.named_parameters()}
        groups = getattr(optimizer, "param_groups", ())
        return [[names[id(param)] for param in group["params"]] for group in groups]

    @functools.cached_property
    def has_modes(self) -> bool:
        """Whether the optimizer evaluates other weights than it trains, as schedulefree's do."""
        return hasattr(self.optimizer_class, "eval") and hasattr(self.optimizer_class, "train")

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
        vars(self).update(state, _local=threading.local(), _originals={})

    def __deepcopy__(self, memo: Any) -> "Template":
        return self


def _copy(
    model: nn.Module, optimizer: Any, scheduler: Any, blank: Any, memo: dict[int, Any]
) -> tuple[Any, Any, Any]:
    """Copy all three at once. The optimizer's attributes go into `blank`.

    An optimizer's own way of being copied keeps only its groups and state, and so loses hooks
    and the attributes of a subclass.
    """
    tensors = tensors_of(model).values()
    empty = {id(one): torch.empty(0, dtype=one.dtype, device="cpu") for one in tensors}
    copied = copy_model(model, empty, memo)
    if optimizer is None:
        return copied, None, None
    memo[id(optimizer)] = blank
    attributes = {k: v for k, v in vars(optimizer).items() if k not in ("step", "state")}
    vars(blank).update(copy.deepcopy(attributes, memo), state=type(optimizer.state)(dict))
    return copied, blank, copy.deepcopy(scheduler, memo)


def _check(model: Any, optimizer: Any, scheduler: Any) -> None:
    where = "TrainState.create:"
    if not isinstance(model, nn.Module):
        raise TypeError(f"{where} model must be a torch.nn.Module, got {type(model).__name__}.")
    if hasattr(model, "no_sync") and hasattr(model, "module"):
        raise TypeError(
            f"{where} {type(model).__name__} is a wrapper. Pass its .module, and add "
            f"wrap_with({type(model).__name__})."
        )
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{where} {name!r} has no values yet. Initialise the model first.")
        if dtensor.is_sharded(param):
            raise ValueError(
                f"{where} {name!r} is already sharded. Pass the whole model, and shard it in "
                "wrap_with or with_mesh."
            )
        if torch_private.has_hooks(param):
            raise ValueError(
                f"{where} {name!r} has a gradient hook, which would see only one rank's part. "
                "Remove it, and edit the dict that ddpfn.grad returns."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{where} {name or 'the model'!r} has max_norm, so each rank would rewrite the "
                "rows that it looks up. Renormalise the weight after apply_gradients instead."
            )
    if optimizer is None:
        if scheduler is not None:
            raise ValueError(f"{where} a scheduler needs its optimizer. Pass both.")
        return
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{where} optimizer must be an instance of torch.optim.Optimizer, got {optimizer!r}."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            f"{where} LBFGS evaluates the loss many times inside its step, so it cannot take one "
            "gradient from apply_gradients. Use another optimizer."
        )
    if inner := [n for n, v in tree.leaves(vars(optimizer)) if isinstance(v, Optimizer)]:
        raise ValueError(
            f"{where} the {type(optimizer).__name__} holds another optimizer, at {inner[0]}, whose "
            "state a TrainState cannot keep. Pass the inner one, and write the outer one's rule "
            "in the step, with its data in extras."
        )
    if any(getattr(leaf, "is_meta", False) for _, leaf in tree.leaves([*optimizer.state.values()])):
        raise ValueError(
            f"{where} the {type(optimizer).__name__} has made its state on the meta device, where "
            "it has no values. Use an optimizer that makes its state at its first step."
        )
    step = vars(optimizer).get("step")
    if scheduler is None and torch_private.is_schedulers_step(step, type(optimizer)):
        warnings.warn(
            f"{where} the optimizer has had a scheduler, but none is given, so its rate will stay "
            f"at {optimizer.param_groups[0].get('lr')}. Pass the scheduler too.",
            stacklevel=4,
        )
    if step is not None and not torch_private.is_schedulers_step(step, type(optimizer)):
        warnings.warn(
            f"{where} the `step` that was set on this {type(optimizer).__name__} will not be "
            "called. Put that code in a subclass, in a step hook, or in with_update.",
            stacklevel=4,
        )
    own = {id(param) for param in model.parameters()}
    foreign = [p for group in optimizer.param_groups for p in group["params"] if id(p) not in own]
    if foreign:
        raise ValueError(
            f"{where} the optimizer has {len(foreign)} parameters that are not this model's (the "
            f"first has shape {tuple(foreign[0].shape)}). Build it from model.parameters(), and "
            "make anything else that learns a part of the model."
        )
    if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
        raise ValueError(f"{where} the scheduler belongs to another optimizer than the one given.")
    if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
        try:
            inspect.signature(scheduler.step).bind()
        except TypeError as error:
            raise TypeError(
                f"{where} the step of {type(scheduler).__name__} cannot be called without "
                f"arguments ({error}). Leave the scheduler out, list its rates beforehand, and set "
                'each with state.with_hyperparameters(lr=...). See "A rate set by hand" in '
                "docs/recipes.md."
            ) from None
