"""Copy a model round other tensors, with what a plain deep copy would lose or share."""

import copy
import types
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.util import closures, subclasses, torch_private, tree

#: Where a memo lists the ids of the attributes that could not be copied. No object has this id.
_SHARED = 0


def tensors_of(model: nn.Module, tied: bool = False) -> dict[str, Tensor]:
    """Parameters and buffers by name. With `tied`, a tensor is listed under each of its names."""
    both = model.named_parameters, model.named_buffers
    return {name: t for named in both for name, t in named(remove_duplicate=not tied)}


def copy_model(model: nn.Module, data: dict[int, Tensor], memo: dict[int, Any]) -> nn.Module:
    """A deep copy, whose parameters and buffers keep their classes and attributes.

    Args:
        model: The original.
        data: By the id of a parameter or buffer, the tensor that is to become its copy.
        memo: That of `copy.deepcopy`. It is filled, for copying what refers to the model.
    """
    # A parameter's own deep copy drops its attributes, and that of a Tensor subclass is no leaf.
    tensors = tensors_of(model).values()
    memo.update({id(one): stand_in(one, data[id(one)]) for one in tensors if id(one) in data})
    for owner in (*model.modules(), *tensors):
        for _, value in tree.leaves(vars(owner)):
            if isinstance(value, Tensor) and not value.is_leaf:  # As weight_norm leaves.
                memo.setdefault(id(value), value.detach().clone())
    copied = copy.deepcopy(model, memo)
    stand_ins = [memo[id(one)] for one in tensors if id(one) in data]
    for one in stand_ins:
        if not torch_private.is_composite(one):  # Its attributes are the values that it was given.
            vars(one).update({key: _copy_or_share(value, memo) for key, value in vars(one).items()})
    for owner in (*copied.modules(), *stand_ins):
        table = vars(owner)
        for key, value in table.items():
            if any(_is_closure(leaf) for _, leaf in tree.leaves(value)):
                table[key] = tree.map_leaves(lambda leaf: _recapture(leaf, memo), value)
    return copied


def on_meta(model: nn.Module) -> nn.Module:
    """A copy whose tensors have their shapes and no values."""
    tensors = tensors_of(model).values()
    data = {id(one): subclasses.on_meta(one) for one in tensors}
    return copy_model(model, data, {})


def stand_in(original: Tensor, data: Tensor) -> Tensor:
    """`data`, which it may change, with the class and attributes of a parameter or a buffer."""
    if isinstance(original, nn.Parameter):
        data = nn.Parameter(data, original.requires_grad)
    if torch_private.is_composite(original):  # Its class and its parts come with a state's values.
        own = subclasses.attributes(original).keys() - vars(original.detach()).keys()
        vars(data).update({key: getattr(original, key) for key in own})
        return data
    try:
        data.__class__ = type(original)
    except TypeError:
        warnings.warn(
            f"A tensor of the model loses its class, {type(original).__name__}, which has "
            "__slots__. If the model needs that class, remove them.",
            stacklevel=2,
        )
    vars(data).update(vars(original))
    return data


def _copy_or_share(value: Any, memo: dict[int, Any]) -> Any:
    """torch copies a model whose parameter holds a lock or a file, so that must be no error."""
    size = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > size:  # These copies may be half made.
            memo.popitem()
        memo.setdefault(_SHARED, set()).add(id(value))
        return value


def warn_of_attributes(model: nn.Module, memo: dict[int, Any]) -> None:
    """Of those that `copy_model`, which filled `memo`, has left tied, has untied or has lost."""
    told = set()  # A library may give every parameter the same attribute.
    for name, tensor in tensors_of(model).items():
        for key, value in vars(tensor).items():
            if id(value) in memo.get(_SHARED, ()):
                problem = (
                    "cannot be copied, so your model and all its copies share it. If a step "
                    "changes it, keep that part in an attribute of its own."
                )
            elif _is_view_of_trained(value, tensor):
                problem = (
                    "is a view of that parameter, but will be a copy, which no update changes. If "
                    "the model reads it, take the view in forward."
                )
            else:
                continue
            if (key, problem) not in told:
                told.add((key, problem))
                text = f"TrainState.create: the attribute {key!r} of {name!r} {problem}"
                warnings.warn(text, stacklevel=4)
    trained: Any = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    if other := next((name for name, p in trained if p.grad_dtype not in (None, p.dtype)), None):
        warnings.warn(
            f"TrainState.create: the grad_dtype of {other!r} is not kept, so its gradient will "
            "have the parameter's dtype. For float32 gradients, keep the model in float32 and "
            "use with_autocast().",
            stacklevel=4,
        )


def _is_view_of_trained(value: Any, param: Tensor) -> bool:
    plain = type(value) is Tensor and type(param) is nn.Parameter and param.requires_grad
    dense = plain and value.layout == param.layout == torch.strided
    memory = dense and torch_private.memory_of(param)
    return bool(memory) and memory == torch_private.memory_of(value)


def _is_closure(value: Any) -> bool:
    return isinstance(value, types.FunctionType) and bool(value.__closure__)


def _recapture(fn: Any, memo: dict[int, Any]) -> Any:
    """deepcopy keeps a function as it is, so `lambda x: self.fc(x)` would run the old model."""
    if not _is_closure(fn):
        return fn

    def follow(cell: types.CellType) -> types.CellType:
        if closures.is_empty(cell) or id(cell.cell_contents) not in memo:
            return cell
        return types.CellType(memo[id(cell.cell_contents)])

    cells = tuple(map(follow, fn.__closure__ or ()))
    new = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
    new.__kwdefaults__ = fn.__kwdefaults__
    vars(new).update(vars(fn))
    return new
