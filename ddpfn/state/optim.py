"""Move the changing part of optimizers and their schedulers in and out of a plain dict.

The dict has `slots` (each parameter's state, by name), `groups` (hyperparameters), `shared`
(state under no parameter), `attributes` (a subclass's own) and `schedulers` (their attributes).
For an optimizer with `train()` and `eval()` it may have `mode`; without one it is in training.

Several optimizers have one such dict. Their groups are listed in turn, and each key of `shared` and
`attributes` begins with its optimizer's number.
"""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ddpfn.util import arguments, torch_private, tree, unread

OptState = dict[str, Any]
#: A model, its optimizers and their schedulers.
Parts = tuple[torch.nn.Module, list[Any], list[Any]]
#: The optimizers that update each number by itself, so that a parameter can be cut anywhere.
ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in (
        "SGD",
        "Adam",
        "AdamW",
        "Adamax",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Adadelta",
        "Adagrad",
    )
)
#: Those and the others of torch's whose step runs no code of the user's and draws nothing.
KNOWN = (*ELEMENTWISE, torch.optim.Muon)
#: The slots that hold one number for a whole parameter.
COUNTERS = ("step", "mu_product")
_DATA = (numbers.Number, str, Tensor, type(None))


def _data(owner: Any) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(owner).items()
        if key not in ("defaults", "state", "param_groups")
        and not key.startswith(torch_private.OPTIMIZER_BOOKKEEPING)
        and all(_is_data(leaf) for _, leaf in tree.leaves(value))
    }


def _but_the_model(owner: Any, values: dict[str, Any]) -> dict[str, Any]:
    """A scheduler may hold the model or a layer, whose buffers and hooks are not its to restore."""
    if isinstance(owner, torch.nn.Module) and next(owner.parameters(), None) is not None:
        return {k: v for k, v in values.items() if k not in torch_private.MODULE_BOOKKEEPING}
    return values


def _is_data(leaf: Any) -> bool:
    """What holds a parameter is a way to reach the model, and must stay the working copy's own."""
    return isinstance(leaf, _DATA) and not isinstance(leaf, torch.nn.Parameter)


def listed(given: Any) -> list[Any]:
    """From none, one, or a list of them."""
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def groups_of(optimizers: list[Any]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def params_of(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def has_modes(kind: type) -> bool:
    """Whether it evaluates other weights than it trains, as schedulefree's optimizers do."""
    return hasattr(kind, "eval") and hasattr(kind, "train")


def chain_of(schedulers: list[Any]) -> list[Any]:
    """Schedulers, and the schedulers and callable objects inside them, which have state too."""
    found = list(schedulers)
    for outer in found:
        for _, leaf in tree.leaves(vars(outer)):
            inner = hasattr(leaf, "optimizer") and hasattr(leaf, "step")
            if callable(leaf) and not (inspect.isroutine(leaf) or isinstance(leaf, type)):
                inner = inner or (hasattr(leaf, "__dict__") and bool(_data(leaf)))
            if inner and not any(leaf is known for known in found):
                found.append(leaf)
    return found


def hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def with_options(
    groups: list[dict[str, Any]], options: Mapping[str, Any], only: int | None
) -> list[dict[str, Any]]:
    """Copies of the groups' hyperparameters, with `options` set in all of them or in one."""
    where, groups = "with_hyperparameters", list(map(dict, groups))
    if only is not None:
        only = arguments.whole(where, "group", only, least=0, most=len(groups) - 1)
    chosen = groups if only is None else [groups[only]]
    for name, value in options.items():
        if not (having := [group for group in chosen if name in group]):
            known = dict.fromkeys(key for group in chosen for key in group)
            raise ValueError(f"{where}: the optimizer has no {name!r}. It has {', '.join(known)}.")
        for group in having:
            group[name] = _like(group[name], value, name)
    return groups


def options_of(like: Any, old: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Copies of the options of the user's own optimizers, in place of the `old` ones."""
    optimizers = listed(like)
    if not all(isinstance(one, torch.optim.Optimizer) for one in optimizers):
        raise TypeError(f"with_hyperparameters: like= takes your optimizer, got {like!r}.")
    if len(groups := groups_of(optimizers)) != len(old):
        raise ValueError(
            f"with_hyperparameters: the state has {len(old)} groups, and like= has {len(groups)}. "
            "Pass all the optimizers that it was made from, in their order."
        )
    for optimizer in optimizers:
        torch_private.mark_stepped(optimizer)
    pairs = zip(old, groups, strict=True)
    return [
        own | {key: _like(own[key], group[key], key) for key in own.keys() & group.keys()}
        for own, group in pairs
    ]


def _like(old: Any, new: Any, name: str) -> Any:
    """A compiled or captured optimizer needs a tensor to stay one, and a checkpoint plain data."""
    if isinstance(old, Tensor):
        return torch.as_tensor(new).detach().to(old, copy=True)
    if type(old) in (int, float) and new is not old:
        number = arguments.finite("with_hyperparameters", name, new)
        return new if type(new) is int else number
    return new


def _prefixes(optimizers: list[Any]) -> list[str]:
    return [""] if len(optimizers) == 1 else [f"{n}." for n in range(len(optimizers))]


def _under(prefix: str, table: Mapping[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in table.items() if key.startswith(prefix)}


def read(
    optimizers: list[Any], holders: list[Any], chain: list[Any], names: Mapping[int, str]
) -> OptState:
    """A holder keeps the slots: an optimizer itself, or the part of a sharded one on this rank."""
    slots, shared, attributes = {}, {}, {}
    for prefix, optimizer, holder in zip(_prefixes(optimizers), optimizers, holders, strict=True):
        state = holder.state.items()
        slots.update({names[id(p)]: dict(own) for p, own in state if id(p) in names and own})
        shared.update({prefix + key: value for key, value in state if isinstance(key, str)})
        attributes.update({prefix + key: value for key, value in _data(optimizer).items()})
    return {
        "slots": slots,
        "groups": list(map(hyperparameters, groups_of(optimizers))),
        "shared": shared,
        "attributes": attributes,
        "schedulers": [_but_the_model(one, _data(one)) for one in chain],
    }


def write(
    saved: OptState,
    optimizers: list[Any],
    holders: list[Any],
    chain: list[Any],
    names: Mapping[int, str],
) -> None:
    for prefix, optimizer, holder in zip(_prefixes(optimizers), optimizers, holders, strict=True):
        holder.state.clear()
        holder.state.update(_under(prefix, saved["shared"]))
        for param in params_of(holder):
            if names[id(param)] in saved["slots"]:
                holder.state[param] = dict(saved["slots"][names[id(param)]])
        vars(optimizer).update(_under(prefix, saved["attributes"]))
    for group, values in zip(groups_of(optimizers), saved["groups"], strict=True):
        group.update(values)
    write_schedulers(saved, chain)


def write_schedulers(saved: OptState, chain: list[Any]) -> None:
    for scheduler, values in zip(chain, saved["schedulers"], strict=True):
        vars(scheduler).update(_but_the_model(scheduler, values))


def switched(
    saved: OptState, params: Mapping[str, Tensor], parts: Parts, mode: str
) -> tuple[dict[str, Tensor], OptState]:
    """Copies of both, after the optimizer's `train()` or `eval()`. `parts` are a template's."""
    model, optimizers, schedulers = parts
    names = {id(param): name for name, param in model.named_parameters()}
    # A parameter that was frozen in mid-run still has its slots, and is switched too.
    moving = saved["slots"].keys() | {n for n, p in model.named_parameters() if p.requires_grad}
    new = {
        name: params[name].clone() if name in moving else params[name] for name in names.values()
    }
    for group in groups_of(optimizers):
        group["params"] = [new[names[id(param)]] for param in group["params"]]
    names, chain = {id(tensor): name for name, tensor in new.items()}, chain_of(schedulers)
    write(copied(saved, new, None), optimizers, optimizers, chain, names)
    for optimizer in optimizers:
        if has_modes(type(optimizer)):
            getattr(optimizer, mode)()
    saved = read(optimizers, optimizers, chain, names)
    return new, saved if mode == "train" else saved | {"mode": mode}


def laid_out_like(param: Tensor, tensor: Any) -> Any:
    """Fused optimizers walk memory in order, and go silently wrong where strides differ."""
    if type(tensor) is not Tensor or tensor.is_sparse or tensor.shape != param.shape:
        return tensor
    if tensor.stride() == param.stride():
        return tensor
    if unread.is_unread(tensor):
        return unread.tensor(param, unread.reader(tensor), tensor.dtype)
    return torch.empty_like(param, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def copied(
    saved: OptState,
    params: Mapping[str, Tensor],
    device: torch.device | None,
    copy: Callable[[Tensor, torch.device | None], Tensor] = unread.copy,
) -> OptState:
    """A copy that shares no tensor with `saved`, with its slots on `device`."""
    # torch keeps `step` on the CPU, except for fused and capturable optimizers.
    steps_move = any(group.get("fused") or group.get("capturable") for group in saved["groups"])

    def slot(param: Tensor, key: str, value: Any) -> Any:
        # Not recursive: a closure that names itself would keep `copy` until a garbage collection.
        def one(tensor: Tensor) -> Tensor:
            to = device if steps_move or key != "step" else None
            return laid_out_like(param, copy(tensor, to))

        return one(value) if isinstance(value, Tensor) else tree.map_tensors(one, value)

    new = _copy({**saved, "slots": {}})
    for name, slots in saved["slots"].items():
        new["slots"][name] = {key: slot(params[name], key, value) for key, value in slots.items()}
    return new


def _copy(node: Any) -> Any:
    """A general walk would take longer than the update of a small model."""
    if type(node) is dict:
        return {k: v if type(v) in tree.FIXED else _copy(v) for k, v in node.items()}
    if type(node) in (list, tuple):
        return type(node)([v if type(v) in tree.FIXED else _copy(v) for v in node])
    return tree.map_tensors(lambda tensor: unread.copy(tensor, None).detach(), node)
