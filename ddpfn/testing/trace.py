"""Record one process's run, and hold other runs to it."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np
import torch
from torch import Tensor

from ddpfn.core import context
from ddpfn.metrics import unpack
from ddpfn.run import drift
from ddpfn.state import state as states
from ddpfn.state import walks
from ddpfn.step import Step
from ddpfn.util import dtensor, subclasses, torch_private, tree
from ddpfn.util.still import Still

_RTOL = {torch.bfloat16: 5e-2, torch.float16: 1e-2, torch.float32: 2e-4, torch.float64: 1e-9}
# A tensor far smaller than its neighbours may be all rounding, as a bias before a norm layer is.
_FLOOR = 0.05
Tensors = dict[str, Tensor]


class Mismatch(AssertionError):
    def __init__(self, step: int, kind: str, text: str, factor: float | None = None) -> None:
        super().__init__(step, kind, text, factor)
        #: What differed: "replicas", "update" or "metrics".
        self.step, self.kind, self.text = step, kind, text
        #: The constant by which the whole update is off, if there is one.
        self.factor = factor


@attrs.define
class Frame:
    """One step of the reference run."""

    before: Any
    batch: Any
    loaded: int | None
    idle: int
    #: The gradients of each `apply_gradients`.
    grads: list[Tensors] = attrs.Factory(list)
    after: Any = None
    #: It notes whether the step drew random numbers, and the dtypes that it computed in.
    still: Still = attrs.Factory(Still)


def wide(value: Any) -> Tensor:
    tensor = dtensor.whole(value) if isinstance(value, Tensor) else torch.tensor(np.asarray(value))
    if torch_private.is_composite(tensor):  # Its class may know next to no operators.
        with contextlib.suppress(TypeError, RuntimeError):
            tensor = tensor.dequantize()
        if torch_private.is_composite(tensor):
            return torch.cat([wide(part).reshape(-1) for part in subclasses.parts(tensor)])
    tensor = tensor.detach().to_dense().cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def flat(tensors: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> Tensor:
    parts = [wide(tensors[name]) if name in tensors else wide(t) * 0 for name, t in like.items()]
    return torch.cat([torch.zeros(0), *(part.reshape(-1) for part in parts)])


def _is_numeric(value: Any) -> bool:
    arrays = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    return arrays or isinstance(value, Tensor | int | float)


def numbers(value: Any) -> Tensors:
    leaves = walks.replicated_leaves(walks.map_tensors(dtensor.whole, value), "state")
    return {path: wide(leaf) for path, leaf in leaves if _is_numeric(leaf)}


def changes(before: Any, after: Any) -> Tensors:
    old, new = numbers(before), numbers(after)
    return {p: t - old[p] if p in old and old[p].shape == t.shape else t for p, t in new.items()}


def _distance(a: Tensor, b: Tensor) -> float:
    same = (a == b) | (a.isnan() & b.isnan())
    return float(torch.where(same, 0, a - b).norm().nan_to_num(math.inf))


def _norm(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).norm())


@attrs.frozen
class Tolerance:
    rtol: float
    #: The relative rounding of a stored value, which no change to it can be measured below.
    eps: float

    @classmethod
    def of(cls, rtol: float | None, state: Any, used: set[torch.dtype]) -> Self:
        held = [
            (one.params if isinstance(one, states.TrainState) else one)
            for _, one in tree.leaves(state)
        ]
        dtypes = {leaf.dtype for _, leaf in tree.leaves(held) if isinstance(leaf, Tensor)}
        stored = next((dtype for dtype in _RTOL if dtype in dtypes), torch.float32)
        computed = next((dtype for dtype in _RTOL if dtype in used and dtype.itemsize < 4), stored)
        return cls(_RTOL[computed] if rtol is None else rtol, torch.finfo(stored).eps)

    def first_difference(self, got: Tensors, wanted: Tensors, sizes: Tensors | None) -> str | None:
        """`sizes` holds the values, where `got` and `wanted` are changes to them."""
        floats = [_norm(t) for t in wanted.values() if sizes is None or t.ndim]
        floor = _FLOOR * max(floats, default=0)
        for name in wanted | got:
            a, b = (side.get(name) for side in (got, wanted))
            a, b = (wide(x) if x is not None else wide(y) * 0 for x, y in ((a, b), (b, a)))
            if a.shape != b.shape:
                return f"{name} has shape {tuple(a.shape)}, not {tuple(b.shape)}"
            rounding = 2 * self.eps * _norm(sizes[name]) if sizes and name in sizes else 0
            if (error := _distance(a, b)) > self.rtol * max(_norm(b), floor) + rounding:
                relative = f" ({error / _norm(b):.2%} of {'its change' if sizes else 'its norm'})"
                return f"{name} is off by {error:.3g}{relative if _norm(b) else ''}"
        return None

    def factor(self, got: Tensors, wanted: Tensors) -> float | None:
        shaped = {
            n: t for n, t in wanted.items() if n in got and t.shape == got[n].shape and t.ndim
        }
        a, b = flat(got, shaped), flat(shaped, shaped)
        ratio = float(a @ b / (b @ b))
        close = len(b) > 1 and _distance(a, ratio * b) <= 10 * self.rtol * _norm(a)
        return ratio if close and abs(ratio - 1) > self.rtol else None

    def metric(self, got: Any, wanted: Any) -> str | None:
        if not (_is_numeric(got) and _is_numeric(wanted)):
            same = tree.checksum(got) == tree.checksum(wanted)
            return None if same else f"is {got!r}, not {wanted!r}"
        a, b = wide(got), wide(wanted)
        if a.shape != b.shape:
            return f"has shape {tuple(a.shape)}, not {tuple(b.shape)}"
        # A mean of terms that cancel is rounded as its terms are, which are taken to be near 1.
        if (error := _distance(a, b)) <= self.rtol * max(_norm(b), 0.01) * (
            type(wanted) is not int
        ):
            return None
        return f"is off by {error:.3g}" if b.ndim else f"is {float(a):.6g}, not {float(b):.6g}"


def observed(
    step: Step, state: Any, batch: Any, spy: Any, still: Still | None = None
) -> tuple[Any, Any]:
    """Call `step` inside a running one, with `spy` given each update's gradients.

    Random draws are held still, so that dropout neither hides a fault nor passes for one.
    """
    here = context.current()
    with (
        context.Context(attrs.evolve(here.settings, spy=spy), here.run, here.call),
        still or Still(),
    ):
        # Recorded states must stay whole, even under with_donation.
        new, values = unpack(step.fn(walks.exposed(state), batch))
    return walks.exposed(new), values


def traced(step: Step, frames: list[Frame], tolerance: Tolerance | None) -> Step:
    """`step`, recording into `frames`, or with a tolerance, compared with them.

    After each comparison the run goes on from the reference's values. Rounding then cannot build
    up, or be blown up by Adam where a gradient is near zero.
    """

    def record(state: Any, batch: Any) -> tuple[Any, Any]:
        here = context.current()
        frame = Frame(state, batch, here.call.loaded, here.call.idle)

        def keep(grads: Tensors) -> Tensors:
            frame.grads.append({name: grad.detach().clone() for name, grad in grads.items()})
            return grads

        frame.after, values = observed(step, state, batch, keep, frame.still)
        if here.run.group.rank == 0:
            frames.append(frame)
        return frame.after, values

    def follow(state: Any, batch: Any) -> tuple[Any, Any]:
        assert tolerance is not None
        world = context.current().run.world
        number, frame = world.step, frames[min(world.step, len(frames)) - 1]
        remaining = iter(frame.grads)

        def compare(got: Tensors, wanted: Tensors, sizes: Tensors | None) -> None:
            if problem := tolerance.first_difference(got, wanted, sizes):
                raise Mismatch(number, "update", problem, tolerance.factor(got, wanted))

        def check(grads: Tensors) -> Tensors:
            if problem := drift.difference(dict(grads), world, "grads"):
                raise Mismatch(number, "replicas", problem)
            wanted = next(remaining, {})
            compare(_named(grads), _named(wanted), None)
            return {n: dtensor.shard_like(grads.get(n), g).clone() for n, g in wanted.items()}

        new, values = observed(step, state, batch, check)
        if problem := drift.difference(new, world):
            raise Mismatch(number, "replicas", problem)
        whole = walks.with_all_slots(new, context.current().run.group)
        wanted = changes(frame.before, frame.after)
        compare(changes(frame.before, whole), wanted, numbers(frame.after))
        return frame.after, values

    return attrs.evolve(step, fn=record if tolerance is None else follow, is_built_in=False)


def _named(grads: Tensors) -> Tensors:
    return {f"the gradient of {name!r}": wide(grad) for name, grad in grads.items()}
