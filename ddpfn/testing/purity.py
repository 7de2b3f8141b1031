"""`assert_pure`."""

import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddpfn import metrics
from ddpfn.core import context
from ddpfn.metrics import unpack
from ddpfn.state.state import TrainState
from ddpfn.state.walks import fields_of
from ddpfn.step import Step, StepFn
from ddpfn.util import pickling, rng, subclasses, tree

_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
_GENERATORS = ("torch's", "the accelerator's", "Python's", "NumPy's")


def assert_pure(step: StepFn, state: Any, batch: Any) -> None:
    """Check that a step changes nothing, leaves the random state alone, and repeats its result.

    It calls the step twice. Tensors that the step wrote to get their values back.

    Raises:
        AssertionError: Naming what was changed, in the arguments or in what the step refers to.

    Examples:
        >>> assert_pure(ddpfn.train_step(loss_fn), state, batch)
    """
    __tracebackhide__ = True
    first, second = (_observed_call(step, state, batch) for _ in range(2))
    for path in [*first, *second]:
        if first.get(path, -1) != second.get(path, -1):
            raise AssertionError(
                f"The step gave another {path} when called again with the same arguments. It "
                "depends on something else, such as a counter, the clock or its own generator. "
                "Keep that in the state, in extras."
            )


def _observed_call(step: StepFn, state: Any, batch: Any) -> dict[str, Any]:
    __tracebackhide__ = True

    def watched() -> dict[str, Any]:
        return dict([*_walk(state, "state"), *_walk(batch, "batch"), *_captured(step, {})])

    before = watched()
    marks = {path: tree.checksum(leaf) for path, leaf in before.items()}
    copies = {path: _copy(leaf) for path, leaf in before.items()}
    random = rng.save()
    with rng.preserved(), context.Context(run=context.Run(is_a_test=True)):
        new, values = unpack(step(state, batch))
        drawn = [_marks(a) != _marks(b) for a, b in zip(random, rng.save(), strict=True)]
    after = {path: tree.checksum(leaf) for path, leaf in watched().items()}
    if changed := [path for path in marks | after if marks.get(path, -1) != after.get(path, -1)]:
        for path in before.keys() & changed:
            _restore(before[path], copies[path])
        raise AssertionError(
            f"The step mutated {', '.join(changed[:5])}{', ...' * (len(changed) > 5)}. Make new "
            "tensors and containers, and return them in the state, with state.replace(...)."
        )
    if any(drawn):
        raise AssertionError(
            f"The step used the caller's random state ({_GENERATORS[drawn.index(True)]} global "
            "generator). Draw random numbers inside the loss function, or call the step through "
            "ddpfn.compose(step), which seeds them."
        )
    settled = metrics.as_metrics(values, lambda: context.Context().count(batch), "step")
    held = {key: _held(metric) for key, metric in settled.items()}
    results = [*_walk(new, "state"), *_walk(held, "metrics")]
    return {path: tree.checksum(leaf) for path, leaf in results}


def _held(metric: Any) -> Any:
    dormant = metrics.Dormant.of(metric)
    return dormant.fields if isinstance(dormant, metrics.Dormant) else metric.compute()


def _marks(value: Any) -> list[Any]:
    return [tree.checksum(leaf) for _, leaf in tree.leaves(value)]


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return subclasses.copy(leaf, None)
    return copy.copy(leaf) if isinstance(leaf, np.ndarray) else None


def _restore(leaf: Any, saved: Any) -> None:
    if isinstance(leaf, Tensor) and leaf.shape == saved.shape:
        with torch.no_grad():
            leaf.copy_(saved)
    elif isinstance(leaf, np.ndarray):
        leaf[...] = saved


def _walk(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    for at, leaf in tree.leaves(value, path):
        if isinstance(leaf, TrainState):
            for name, field in fields_of(leaf).items():
                yield from _walk(field, f"{at}.{name}")
        elif isinstance(leaf, nn.Module):
            for name, tensor in (*leaf.named_parameters(), *leaf.named_buffers()):
                yield from _walk(tensor, f"{at}.{name}")
        else:
            yield at, leaf
            if isinstance(leaf, Tensor) and leaf.is_leaf and leaf.grad is not None:
                yield f"{at}.grad", leaf.grad


def _captured(fn: Any, seen: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """The tensors that a function refers to, itself or through the functions that it names."""
    if id(fn) in seen:
        return
    seen[id(fn)] = fn
    if isinstance(fn, Step):
        yield from _captured(fn.fn, seen)
        return
    for name, part in pickling.parts(fn):
        for path, leaf in _walk(part, f"{name} "):
            if isinstance(leaf, Tensor):
                yield path.strip(), leaf
            elif isinstance(leaf, _FUNCTIONS) and not str(leaf.__module__).startswith("torch"):
                yield from _captured(leaf, seen)
