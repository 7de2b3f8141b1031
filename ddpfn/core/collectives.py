"""The collectives that users call. Both are differentiable, under `torch.func` too."""

import functools
import numbers
import pickle
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from ddpfn.comm.group import Group, distinct, merging, where
from ddpfn.core import context
from ddpfn.util import tree
from ddpfn.util.watching import unwatched

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(fn: Callable[P, T]) -> Callable[P, T]:
    """Keep torch.compile out of `fn`, without importing the compiler for those who never use it."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return (torch.compiler.disable(fn) if torch.compiler.is_compiling() else fn)(
            *args, **kwargs
        )

    return call


@uncompiled
def rank() -> int:
    """This rank's place among those that share out the batch. It is 0 outside a run."""
    here = context.current()
    return here.run.group.rank if here.slice is None else here.slice.place()[0]


@uncompiled
def world_size() -> int:
    """How many ranks share out the batch. It is 1 outside a run."""
    here = context.current()
    return here.run.group.size if here.slice is None else here.slice.place()[1]


@uncompiled
def device() -> torch.device:
    """The device that this rank computes on. In a direct call it is the state's, else the CPU.

    A run moves the state, the batches and the modules that a step has captured. This is for the
    rest, such as a tensor of class weights, or a mesh.
    """
    return context.current().run.device


@uncompiled
def current_step() -> int:
    """The `step` of the state that the running loss function was called for.

    Use it for a warm-up or a schedule inside a loss or a model, where a counter of your own would
    also count slices and audits.

    Examples:
        >>> _, metrics = ddpfn.eval_step(lambda *_: {"at": ddpfn.Max(current_step())})(state, batch)
        >>> metrics["at"].compute()
        0
    """
    if (view := context.current().slice) is None:
        raise RuntimeError(
            "current_step: no loss function is being run by grad or eval_step. In a step or a "
            "hook, read state.step."
        )
    return view.step


def all_sum(tree: Any) -> Any:
    """Sum every tensor and number of a nested container over the ranks, in one collective.

    Its gradient is that of the sum over ranks of whatever each rank computes from the result.
    With `replicate=True` the batch counts once, so the result is rank 0's value.

    Examples:
        >>> all_sum({"rows": 3, "total": torch.tensor(1.5)})
        {'rows': 3, 'total': tensor(1.5000)}
    """
    return unwatched(_all_sum, tree)


def all_gather(tensor: Tensor) -> Tensor:
    """Join all ranks' rows in rank order. Ranks may have different numbers of rows, or none.

    Examples:
        >>> all_gather(torch.tensor([1, 2]))
        tensor([1, 2])
    """
    if not isinstance(tensor, Tensor) or tensor.ndim == 0:
        raise TypeError(
            f"all_gather: expected a tensor with rows, got {tensor!r}. "
            "Gather a scalar as tensor.reshape(1)."
        )
    return unwatched(gather, tensor, "all_gather")


@uncompiled
def gather(tensor: Tensor, name: str, detail: str = "") -> Tensor:
    """Ranks must agree on `detail` too."""
    here, muted = _enter()
    if here.slice is None and here.call.places is not None:  # No audit sees what it does with them.
        raise context.CollateWhole("The step gathers rows, which lengths= has put out of order.")
    if (answer := _answered(here, name, [tensor])) is not None:
        return answer[0]
    return _tapped(
        here, gather_over(here.run.group, tensor[:0] if muted else tensor, name + detail)
    )


def gather_over(group: Group, rows: Tensor, call: str) -> Tensor:
    """As `all_gather`, whatever the context says."""
    return rows if group.size == 1 else _Gather.apply(rows, group, call)[0]


def _enter() -> tuple[context.Context, bool]:
    """The context, and whether this rank's rows are another's too and so must add nothing."""
    here = context.current()
    if here.slice is None and here.call.usage is None:
        here.check_is_alone("A collective of ddpfn's")
    stands_in = here.slice is not None and here.slice.stands_in
    return here, stands_in or (here.call.replicated and here.run.group.rank > 0)


def _answered(here: context.Context, name: str, values: list[Any]) -> list[Any] | None:
    """The results, if they need no other rank: with one rank, or where slices are replayed."""
    if here.slice is None:
        return values if here.run.group.size == 1 else None
    answer = here.slice.intercept(name, values)
    if answer is None and here.run.group.size > 1:
        return None
    # New objects, so that a trace finds the same terms in the loss as it does on several ranks.
    return tree.map_tensors(lambda t: t if t.is_sparse else t.view_as(t), answer or values)


def _tapped(here: context.Context, result: Tensor) -> Tensor:
    if here.slice is not None and result.requires_grad:
        here.slice.taps.append(result)
    return result


def _summable(path: str, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.long() if leaf.dtype == torch.bool else leaf
    if leaf is None or isinstance(leaf, numbers.Number | np.ndarray | np.generic):
        return leaf
    raise TypeError(f"all_sum: {path} is a {type(leaf).__name__}, not a tensor or a number.")


@uncompiled
def _all_sum(values: Any) -> Any:
    here, muted = _enter()
    group = here.run.group
    found = {path: _summable(path, leaf) for path, leaf in tree.leaves(values, "tree")}
    # By path, since ranks may have built their dicts in different orders.
    paths = [path for path in sorted(found) if found[path] is not None]
    if (
        answer := _answered(here, f"all_sum({', '.join(paths)})", [found[p] for p in paths])
    ) is not None:
        found.update(zip(paths, answer, strict=True))
    else:
        tensors = {p: found[p] for p in paths if isinstance(found[p], Tensor)}
        others = [p for p in paths if p not in tensors]
        parts = [f"{p}: {t.dtype} {tuple(t.shape)}{where(t)}" for p, t in tensors.items()]
        parts += [f"{p}: number {np.shape(found[p])}" for p in others]
        call = f"all_sum({', '.join(parts)})"
        payload = pickle.dumps([0 if muted else found[p] for p in others]) if others else b""
        messages = group.exchange(call, payload, merging(_added) if others else distinct)
        [sums] = _added(list(map(pickle.loads, messages))) if others else [[]]
        found.update(zip(others, sums, strict=True))
        dense = [t.to_dense() if t.is_sparse else t for t in tensors.values()]
        group.record("all_sum", len(payload) + sum(t.numel() * t.itemsize for t in dense))
        totals = _Sum.apply(group, call, muted, *dense) if dense else ()
        for (path, like), total in zip(tensors.items(), totals, strict=True):
            total = _tapped(here, total)
            found[path] = total.to_sparse(like.sparse_dim()) if like.is_sparse else total
    results = iter(found.values())
    return tree.map_leaves(lambda _: next(results), values)


def _added(by_rank: list[list[Any]]) -> list[list[Any]]:
    return [list(map(sum, zip(*by_rank, strict=True)))]


def _again(group: Group, call: str, muted: bool, tensors: tuple[Tensor, ...]) -> Any:
    group.confirm(call)
    group.record("all_sum", sum(t.numel() * t.itemsize for t in tensors))
    return _Sum.apply(group, call, muted, *tensors)


class _Sum(torch.autograd.Function):
    """The caller has already checked that the ranks agree."""

    @staticmethod
    def forward(group: Group, call: str, muted: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        kinds: dict[Any, list[int]] = {}
        for index, tensor in enumerate(tensors):
            kinds.setdefault((tensor.dtype, tensor.device), []).append(index)
        totals = list(tensors)
        for indices in kinds.values():
            with group.owing_a_sum():
                flat = torch.cat([tensors[i].reshape(-1) for i in indices])
                if len(flat):
                    group.start_wide_sum(flat.zero_() if muted else flat)()
                parts = flat.split([tensors[i].numel() for i in indices])
                for index, part in zip(indices, parts, strict=True):
                    totals[index] = part.view(tensors[index].shape).clone()
        return tuple(totals)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.group, ctx.call, ctx.muted = inputs[:3]
        ctx.floats = [t.is_floating_point() or t.is_complex() for t in output]

    @staticmethod
    def _floats(ctx: Any, call: str, muted: bool, tensors: tuple[Tensor, ...]) -> list[Any]:
        kept = tuple(t for t, keep in zip(tensors, ctx.floats, strict=True) if keep)
        totals = iter(_again(ctx.group, f"the {call} of {ctx.call}", muted, kept))
        return [next(totals) if keep else None for keep in ctx.floats]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        totals = _Sum._floats(ctx, "backward", False, grads)
        if ctx.muted:
            totals = [None if total is None else total * 0 for total in totals]
        return None, None, None, *totals

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tuple(_Sum._floats(ctx, "jvp", ctx.muted, tangents[3:]))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(rows: Tensor, group: Group, call: str) -> tuple[Tensor, int]:
        group.record("all_gather", rows.numel() * rows.itemsize)
        return group.gather_rows(call, rows)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, int]) -> None:
        ctx.group, ctx.mine = inputs[1], slice(output[1], output[1] + len(inputs[0]))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        call = f"the backward of all_gather({grads[0].dtype} {tuple(grads[0].shape)})"
        return _again(ctx.group, call, False, grads[:1])[0][ctx.mine], None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _Gather.apply(tangents[0], ctx.group, "the jvp of all_gather")[0], None
