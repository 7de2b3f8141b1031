"""What `TrainState.create` refuses, since a state could not train it as one process does."""

import inspect
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ddpfn.core import context
from ddpfn.state import optim
from ddpfn.util import dtensor, torch_private, tree

_WHERE = "TrainState.create:"


def check(model: Any, optimizers: list[Any], schedulers: list[Any]) -> None:
    _check_model(model)
    for optimizer in optimizers:
        is_scheduled = any(getattr(one, "optimizer", None) is optimizer for one in schedulers)
        _check_optimizer(optimizer, model, is_scheduled)
    _check_apart(optimizers, model)
    for scheduler in schedulers:
        _check_scheduler(scheduler, optimizers)
    if len({isinstance(one, ReduceLROnPlateau) for one in schedulers}) > 1:
        raise ValueError(
            f"{_WHERE} ReduceLROnPlateau steps at each value of a metric, and the other scheduler "
            "may be meant to step at each update or each epoch. Give schedulers of one kind."
        )
    if len(set(map(id, schedulers))) < len(schedulers):
        raise ValueError(f"{_WHERE} a scheduler is listed twice, and would step twice.")


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{_WHERE} model must be a torch.nn.Module, got {type(model).__name__}.")
    if hasattr(model, "no_sync") and hasattr(model, "module"):
        raise TypeError(
            f"{_WHERE} {type(model).__name__} is a wrapper. Pass its .module, and add "
            f"wrap_with({type(model).__name__})."
        )
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"{_WHERE} {name!r} has no values yet. Initialise the model first.")
        if dtensor.is_sharded(param):
            raise ValueError(
                f"{_WHERE} {name!r} is already sharded. Pass the whole model, and shard it in "
                "wrap_with or with_mesh."
            )
        if torch_private.has_hooks(param):
            raise ValueError(
                f"{_WHERE} {name!r} has a gradient hook, which would see only one rank's part. "
                "Remove it, and edit the dict that ddpfn.grad returns."
            )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise ValueError(
                f"{_WHERE} {name or 'the model'!r} has max_norm, so each rank would rewrite the "
                "rows that it looks up. Renormalise the weight after apply_gradients instead."
            )


def _check_optimizer(optimizer: Any, model: nn.Module, is_scheduled: bool) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{_WHERE} optimizer must be an instance of torch.optim.Optimizer, got {optimizer!r}."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            f"{_WHERE} LBFGS evaluates the loss many times inside its step, so it cannot take one "
            "gradient from apply_gradients. Use another optimizer."
        )
    if inner := [n for n, v in tree.leaves(vars(optimizer)) if isinstance(v, Optimizer)]:
        raise ValueError(
            f"{_WHERE} the {type(optimizer).__name__} holds another optimizer, at {inner[0]}, "
            "whose state a TrainState cannot keep. Pass the inner one, or a list if there are "
            "several, and write any rule of the outer one in the step, with its data in extras."
        )
    if any(getattr(leaf, "is_meta", False) for _, leaf in tree.leaves([*optimizer.state.values()])):
        raise ValueError(
            f"{_WHERE} the {type(optimizer).__name__} has made its state on the meta device, where "
            "it has no values. Use an optimizer that makes its state at its first step."
        )
    step = vars(optimizer).get("step")
    # In a loop of the user's, a rate that is changed and not passed on is an error.
    is_scheduled = is_scheduled or context.current().loop is not None
    if not is_scheduled and torch_private.is_schedulers_step(step, type(optimizer)):
        warnings.warn(
            f"{_WHERE} the optimizer has had a scheduler, but none is given, so its rate will stay "
            f"at {optimizer.param_groups[0].get('lr')}. Pass the scheduler too, which then steps "
            "at each update, or with with_schedule() at each epoch. In a loop of your own, step it "
            "yourself, and use state.with_hyperparameters(like=optimizer).",
            stacklevel=5,
        )
    if step is not None and not torch_private.is_schedulers_step(step, type(optimizer)):
        warnings.warn(
            f"{_WHERE} the `step` that was set on this {type(optimizer).__name__} will not be "
            "called. Put that code in a subclass, in a step hook, or in with_update.",
            stacklevel=5,
        )
    own = {id(param) for param in model.parameters()}
    foreign = [param for param in optim.params_of(optimizer) if id(param) not in own]
    if foreign:
        raise ValueError(
            f"{_WHERE} the optimizer has {len(foreign)} parameters that are not this model's (the "
            f"first has shape {tuple(foreign[0].shape)}). Build it from model.parameters(), and "
            "make anything else that learns a part of the model."
        )


def _check_apart(optimizers: list[Any], model: nn.Module) -> None:
    owners: dict[int, int] = {}
    for number, optimizer in enumerate(optimizers):
        for param in optim.params_of(optimizer):
            if (first := owners.setdefault(id(param), number)) != number:
                name = next(name for name, one in model.named_parameters() if one is param)
                raise ValueError(
                    f"{_WHERE} {name!r} is in two optimizers, {type(optimizers[first]).__name__} "
                    f"and {type(optimizer).__name__}, so an update would move it twice. Give each "
                    "parameter to one. A tied weight is one parameter under two names."
                )


def _check_scheduler(scheduler: Any, optimizers: list[Any]) -> None:
    if not optimizers:
        raise ValueError(f"{_WHERE} a scheduler needs its optimizer. Pass both.")
    if not any(getattr(scheduler, "optimizer", None) is one for one in optimizers):
        raise ValueError(f"{_WHERE} the scheduler belongs to another optimizer than those given.")
    if isinstance(scheduler, ReduceLROnPlateau):
        return
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError as error:
        raise TypeError(
            f"{_WHERE} the step of {type(scheduler).__name__} cannot be called without "
            f"arguments ({error}). Leave the scheduler out, list its rates beforehand, and set "
            'each with state.with_hyperparameters(lr=...). See "A rate set by hand" in '
            "docs/recipes.md."
        ) from None
