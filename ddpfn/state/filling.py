"""Give values to a model that was built on the meta device, from files or from a function."""

import functools
import os
import warnings
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.state.copying import on_meta, stand_in, tensors_of
from ddpfn.state.pretrained import as_in_the_model
from ddpfn.state.weight_files import StoredWeight, weights_at
from ddpfn.util import arguments, rng, torch_private, tree, unread

_WHERE = "TrainState.create"
_LOAD_IT_YOURSELF = (
    "Load the model yourself, as with from_pretrained, and leave out weights=. If it must start on "
    "the meta device, save that model once and give the new folder."
)
Init = Callable[[nn.Module], object]


def filled(
    model: nn.Module, weights: str | os.PathLike[str] | None, init: Init | None, seed: int
) -> dict[str, Tensor]:
    """By name, an unread tensor for each of the model's that `weights` or `init` provides."""
    tensors = tensors_of(model)
    found = {} if weights is None else _from_files(model, arguments.path(_WHERE, weights))
    lacking = [] if weights is None else _lacking(model, found)
    blank = [name for name, tensor in tensors.items() if tensor.is_meta and name not in found]
    if init is not None:
        arguments.function(_WHERE, "init", init)
        if not any(tensor.is_meta for tensor in tensors.values()):
            raise ValueError(
                f"{_WHERE}: init fills tensors on the meta device, and this model has none. Call "
                "model.apply(init) yourself."
            )
        maker = _Maker(model, init, seed)
        maker.try_out(blank)
        found |= {n: unread.tensor(tensors[n], functools.partial(maker.make, n)) for n in blank}
    elif blank:
        where = "" if weights is None else f", and is not in {weights}"
        raise ValueError(
            f"{_WHERE}: {blank[0]!r} has no values yet, since it is on the meta device{where}. "
            "Pass weights=, the path of safetensors that hold it, or init=, a function as for "
            "model.apply."
        )
    for path, module in model.named_modules():
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta and value.is_leaf:
                raise ValueError(
                    f"{_WHERE}: {f'{path}.{key}'.lstrip('.')!r} is on the meta device, and cannot "
                    "be filled, as it is neither a parameter nor a buffer. Register it as a buffer."
                )
    if lacking:
        origin = "init" if tensors[lacking[0]].is_meta else "the model as you built it"
        warnings.warn(
            f"{_WHERE}: {weights} lacks {_some(lacking)}, whose values come from {origin}.",
            stacklevel=3,
        )
    return found


def _from_files(model: nn.Module, path: Path) -> dict[str, Tensor]:
    first_names = {id(tensor): name for name, tensor in tensors_of(model).items()}
    # A wrapper, as for activation checkpointing, saves its layer's tensors under the plain names.
    saved = {key: t for key, t in model.state_dict(keep_vars=True).items() if id(t) in first_names}
    named = tensors_of(model, tied=True) | saved
    stored = as_in_the_model(model, named, weights_at(path))
    found: dict[str, Tensor] = {}
    for key in filter(stored.__contains__, named):
        _check_fits(key, stored[key], named[key])
        name, tensor = first_names[id(named[key])], unread.tensor(named[key], stored[key].read)
        if name in found and not tree.same_bits(unread.read(found[name]), unread.read(tensor)):
            raise ValueError(
                f"{_WHERE}: the model ties {key!r} to {name!r}, but {path} has other values for "
                "each. Build the model without that tie."
            )
        found[name] = tensor
    unused = sorted(stored.keys() - named.keys())
    if not found:
        raise ValueError(
            f"{_WHERE}: no name in {path} is one of the model's. The files have {_some(unused)}, "
            f"and the model {_some(list(named))}. {_LOAD_IT_YOURSELF}"
        )
    if unused and (lacking := _lacking(model, found)):
        raise ValueError(
            f"{_WHERE}: {path} has {_some(unused)}, which the model lacks, and lacks "
            f"{_some(lacking)}. They may be the same weights in another form. {_LOAD_IT_YOURSELF}"
        )
    return found


def _check_fits(key: str, stored: StoredWeight, tensor: Tensor) -> None:
    if stored.shape != tuple(tensor.shape):
        raise ValueError(
            f"{_WHERE}: {key!r} has shape {stored.shape} in {stored.file}, and "
            f"{tuple(tensor.shape)} in the model."
        )
    if torch_private.is_composite(tensor):
        raise ValueError(
            f"{_WHERE}: {key!r} is a {type(tensor).__name__} in the model, which a file cannot "
            "fill. Load the weights yourself, then quantise the model, and leave out weights=."
        )
    wants_floats = tensor.is_floating_point() and tensor.itemsize > 1
    if wants_floats and isinstance(tensor, nn.Parameter) and not stored.is_float:
        raise ValueError(
            f"{_WHERE}: {key!r} is quantised in {stored.file}, and {tensor.dtype} in the model. "
            + _LOAD_IT_YOURSELF
        )


def _lacking(model: nn.Module, found: Container[str]) -> list[str]:
    """The tensors that a file of this model would have, other than those `found`."""
    saved = set(map(id, (*model.parameters(), *model.state_dict(keep_vars=True).values())))
    return [name for name, t in tensors_of(model).items() if id(t) in saved and name not in found]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" * (len(names) > 4)
    return ", ".join(map(repr, names[:4])) + more


class _Maker:
    """Makes one tensor as `model.apply(init)` would, while only its own layer has memory.

    Each layer has a seed of its own, so the values depend on no device, world size or order.
    """

    def __init__(self, model: nn.Module, init: Init, seed: int) -> None:
        self._model, self._init, self._seed = on_meta(model), init, seed

    def try_out(self, names: list[str]) -> None:
        """Fail before launch. One tensor of each kind is made, since all might take minutes."""
        kinds = {(type(self._owner(name)), name.rpartition(".")[2]): name for name in names}
        for name in kinds.values():
            self.make(name)

    def _owner(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def make(self, name: str) -> Tensor:
        made = self._initialised(name, 0)
        # Other dtypes have no NaN to show what was left unwritten.
        same = made if made.is_floating_point() or made.is_meta else self._initialised(name, 1)
        if made.is_meta or not torch.equal(made, same):
            raise ValueError(
                f"{_WHERE}: init gives no values to {name!r}, of a "
                f"{type(self._owner(name)).__name__}. It must set each parameter and buffer that "
                "is on the meta device, as reset_parameters() does."
            )
        return made

    def _initialised(self, name: str, unwritten: int) -> Tensor:
        owner, modules = self._owner(name), list(self._model.modules())
        tables = [table for module in modules for table in _tables(module)]
        before = [dict(table) for table in tables]
        own = [t for _, t in tree.leaves(_tables(owner)) if t is not None]
        real = {id(t): stand_in(t, torch.empty_like(t.detach(), device="cpu")) for t in own}
        for tensor in real.values():
            tensor.detach().fill_(torch.nan if tensor.is_floating_point() else unwritten)
        for table in tables:
            table.update({key: real[id(t)] for key, t in table.items() if id(t) in real})
        try:
            with rng.seeded("init", self._seed, name.rpartition(".")[0]), torch.no_grad():
                self._apply(self._model, set(map(id, real.values())))
            return getattr(owner, name.rpartition(".")[2]).detach()
        finally:
            for table, old in zip(tables, before, strict=True):
                table.update(old)

    def _apply(self, module: nn.Module, real: set[int]) -> bool:
        """As `module.apply`, but only for the modules that hold one of the `real` tensors."""
        inside = [self._apply(child, real) for child in module.children()]
        holds = any(inside) or any(
            id(t) in real for table in _tables(module) for t in table.values()
        )
        if holds:
            self._init(module)
        return holds


def _tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    return torch_private.parameter_table(module), torch_private.buffer_table(module)
