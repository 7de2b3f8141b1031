"""Watch the torch calls with which a loss function makes its scalars.

`Trace` only appends to a list while the loss runs, so torch.compile can follow it. terms.py reads
the list afterwards.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ddpfn.util import frames, torch_private

_ARITHMETIC = {
    "add": "add __add__ __radd__ add_ __iadd__",
    "sub": "sub subtract __sub__ sub_ __isub__",
    "rsub": "rsub __rsub__",
    "mul": "mul multiply __mul__ __rmul__ mul_ __imul__",
    "div": "div divide true_divide __truediv__ __div__ div_ __itruediv__ __idiv__",
    "neg": "neg negative __neg__ neg_",
    "same": "to float double long type type_as clone cpu contiguous view reshape squeeze unsqueeze",
    "detach": "detach",
    "floor": "clamp clamp_min clip max maximum clamp_ clamp_min_",
    # Linear on each side of a threshold.
    "bend": "clamp_max clamp_max_ min minimum relu relu_ abs __abs__ abs_ nan_to_num where",
    # Linear nowhere.
    "curve": "sqrt rsqrt square pow __pow__ exp log log1p log2 log10 reciprocal __rtruediv__ "
    "__rdiv__ sigmoid tanh pow_ sqrt_ log_ exp_",
    "other": "copy_",
}
#: The losses of torch.nn, each with the names of its arguments.
_LOSSES = {
    name: tuple(inspect.signature(fn).parameters)
    for name, fn in vars(F).items()
    if inspect.isfunction(fn) and "reduction" in inspect.signature(fn).parameters
}
#: What each watched function does, by its name.
_OPS = {
    **dict.fromkeys(dist.distributed_c10d.__all__, "distributed"),
    **dict.fromkeys(_LOSSES, "loss"),
    **{name: op for op, names in _ARITHMETIC.items() for name in names.split()},
    **dict.fromkeys(("sum", "nansum", "count_nonzero"), "sum"),
    **dict.fromkeys(("mean", "nanmean"), "mean"),
    **dict.fromkeys(("__getitem__", "masked_select"), "select"),
    **dict.fromkeys(("item", "__float__", "__int__", "gt", "lt", "__gt__", "__lt__"), "read"),
    "stack": "stack",
}
# Each entry repeats its name as a plain string. torch.compile can use `func.__name__` as a key, but
# cannot call string methods on it.
_WATCHED = {name: (op, name) for name, op in _OPS.items()}


class Event(NamedTuple):
    op: str
    out: Any
    #: The scalar tensors and the numbers that it was made from.
    operands: tuple[Any, ...] = ()
    #: A copy of the value that it overwrote, if it worked in place.
    before: Tensor | None = None
    #: For a reduction: its function and its place in the user's code, which compiled code lacks.
    site: tuple[str, int | None] = ("", None)
    shape: tuple[int, ...] = ()
    #: What a mean divides by, if that is not the number of its elements.
    counted: Tensor | None = None
    #: Whether autograd was recording. It is not, in the forward of a custom autograd function.
    recorded: bool = True


class Glance(TorchFunctionMode):
    """In place of a `Trace`: the names of the functions that a loss calls outside its model."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}))


class Trace(TorchFunctionMode):
    def __init__(self, on_distributed: Callable[[], object]) -> None:
        """`on_distributed` is called before the user's code makes a collective of torch's."""
        super().__init__()
        self.events: list[Event] = []
        #: The names of all that it has called, and the sites that reduce a first dimension.
        self.functions: set[str] = set()
        self.across_rows: set[tuple[str, int]] = set()
        self._on_distributed = on_distributed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watched = _WATCHED.get(called := getattr(func, "__name__", ""))
        if not torch.compiler.is_compiling():
            self.functions.add(called)
        if watched is None or not (args or watched[0] == "loss"):
            return func(*args, **kwargs)
        op, name = watched
        if op in _ARITHMETIC:
            return self._arithmetic(op, name, func, args, kwargs)
        if op == "distributed":
            if not torch.compiler.is_compiling() and _is_users_collective(func):
                self._on_distributed()
            return func(*args, **kwargs)
        out, first = func(*args, **kwargs), [*args, *kwargs.values()][0]
        if op == "read":
            if _is_scalar(first):
                numbers = [one for one in args[1:] if type(one) in (int, float)]
                self.events.append(Event(op, out, (first, *numbers)))
        elif op == "select":
            if _has_mask(args[1:]):
                self.events.append(Event(op, None, shape=tuple(out.shape)))
        elif op == "stack":
            if all(_is_scalar(part) for part in first):
                self.events.append(Event(op, out, tuple(first)))
        elif isinstance(out, Tensor) and out.ndim == 0:
            self._reduction(op, name, out, args, kwargs)
        elif op != "loss" and not torch.compiler.is_compiling() and _reduces_rows(args, kwargs):
            self.across_rows.add((name, _place_in_code()))
        return out

    def _arithmetic(self, op: str, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        operands = tuple(args[: 1 if op in ("same", "detach", "neg", "curve", "other") else 2])
        if op == "floor" and len(operands) == 1:
            operands += (kwargs.get("min"),)
        if op == "bend" or (op == "floor" and (operands[1] is None or len(args) + len(kwargs) > 2)):
            op, operands = "bend", (*args, *[one for one in kwargs.values() if _is_scalar(one)])
            operands = tuple([one for one in operands if isinstance(one, Tensor)])
        if not all(_is_scalar(one) or isinstance(one, (int, float)) for one in operands):
            return func(*args, **kwargs)
        in_place = name.startswith("__i") or (name.endswith("_") and not name.startswith("__"))
        before = args[0].clone() if in_place else None
        plain = op == "div" and not (in_place or kwargs) and all(_is_scalar(one) for one in args)
        if plain and (torch.compiler.is_compiling() or not args[1].is_cpu):
            # Backward visits a term that counts nothing, if it is compiled or if its count is on a
            # device. One 0 / 0 would then reach all the gradients.
            out = quotient(*args)
        else:
            out = func(*args, **kwargs)
        options = len(args) + len(kwargs) > len(operands) and op not in ("same", "bend", "curve")
        if _is_scalar(out) and (in_place or out is not args[0]):
            event = Event(
                "other" if options else op, out, operands, before, recorded=torch.is_grad_enabled()
            )
            self.events.append(event)
        return out

    def _reduction(self, op: str, name: str, out: Tensor, args: Any, kwargs: Any) -> None:
        source, count = [*args, *kwargs.values()][0], None
        shape = tuple(source.shape)
        if op == "loss":
            given = {**dict(zip(_LOSSES[name], args, strict=False)), **kwargs}
            op = "mean" if given.get("reduction", "mean") in ("mean", "batchmean") else "sum"
            shape = shape[1:] if name == "ctc_loss" else shape  # Time comes first there.
            count = _count_of_loss(name, given) if op == "mean" else None
            shape = shape if count is None else tuple(given["target"].shape)
            name = op + " " + name  # A call that changes its reduction needs another rule.
        elif name == "nanmean":
            count = (~source.isnan()).sum()
        site = name, None if torch.compiler.is_compiling() else _place_in_code()
        # A small vector may be a stack of losses. A large tensor must not be kept alive.
        small = source.ndim <= 1 and not torch.compiler.is_compiling() and source.numel() < 4096
        operands, recorded = (source,) if small else (), torch.is_grad_enabled()
        self.events.append(Event(op, out, operands, None, site, shape, count, recorded))


def quotient(total: Tensor, count: Tensor) -> Tensor:
    """`total / count`, through which no gradient flows where the count is zero."""
    empty = count == 0
    return torch.where(empty, (total / count).detach(), total / torch.where(empty, 1, count))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim <= 1 and value.numel() == 1


def _reduces_rows(args: Any, kwargs: Any) -> bool:
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    return dim in (0, None) or (type(dim) in (list, tuple) and 0 in dim)


def _has_mask(index: Any) -> bool:
    if isinstance(index, tuple):
        return any(_has_mask(part) for part in index)
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _count_of_loss(name: str, given: dict[str, Any]) -> Tensor | None:
    """The divisor of those losses of torch.nn whose mean is not over their elements."""
    weight, target = given.get("weight"), given.get("target")
    if name in ("mse_loss", "l1_loss"):
        return None if weight is None else weight.sum()
    if "ignore_index" not in _LOSSES[name] or target is None or target.is_floating_point():
        return None
    ignored = given.get("ignore_index")
    kept = target != (-100 if ignored is None else ignored)
    return kept.sum() if weight is None else (weight[(target * kept).long()] * kept).sum()


def _outer_frames() -> Any:
    """From the caller of the watched function out to the loss function, less torch's frames."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    while frame is not None and frame.f_code is not traced.__code__:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> int:
    """A number for a line and a column. It is the same in every process, as `hash(str)` is not."""
    if frames.is_library(code.co_filename):
        return 0
    found = next(itertools.islice(code.co_positions(), offset // 2, None))
    return hash(tuple(part or 0 for part in found))


def _place_in_code() -> int:
    places = (_position(frame.f_code, frame.f_lasti) for frame in _outer_frames())
    return hash(tuple(filter(None, places)))


def _is_users_collective(func: Any) -> bool:
    """FSDP, DTensor and ddpfn's own collectives call torch.distributed inside a loss too."""
    if getattr(func, "__module__", None) != dist.all_reduce.__module__:
        return False
    for frame in _outer_frames():
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if frames.is_ours(file) or ".fsdp" in module or ".tensor" in module:
            return False
        if not frames.is_library(file):
            break
    return True


def traced(fn: Any, model: Any, batch: Any, trace: Trace | Glance) -> Any:
    with trace:
        return fn(model, batch)


def skip_plain_layers(module: nn.Module, depth: int = 0) -> None:
    """torch's own layers make no scalars, and watching their calls would slow a small model.

    A `Glance` also skips the model and its children, whatever they are.
    """
    is_called = type(module).forward is not nn.Module.forward  # A list of layers is not.
    is_plain = is_called and all(map(_is_plain, module.modules()))
    if is_plain or (is_called and depth < 2):
        kinds = (Trace, Glance) if is_plain else (Glance,)
        torch_private.intercept_calls(module, functools.partial(torch_private.outside_mode, kinds))
    for child in () if is_plain else module.children():
        skip_plain_layers(child, depth + is_called)


def _is_plain(module: nn.Module) -> bool:
    kind = type(module)
    torchs = kind.__module__.startswith(nn.modules.__name__) and "Loss" not in kind.__name__
    return torchs and "forward" not in vars(module) and not torch_private.has_module_hooks(module)
