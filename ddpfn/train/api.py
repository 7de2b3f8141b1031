"""`grad`, `train_step` and `eval_step`."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ddpfn.core import context
from ddpfn.core.settings import LossFn, Update
from ddpfn.gradients import mistakes
from ddpfn.gradients.engine import Grads
from ddpfn.metrics import Metrics
from ddpfn.state.state import TrainState, in_mode
from ddpfn.state.walks import device_of, evolved, template_of
from ddpfn.step import BuiltIn, Step, name_of, on_update
from ddpfn.train.passes import run_pass
from ddpfn.train.worker import Worker, Wrt
from ddpfn.util import arguments, dtensor, rng, torch_private
from ddpfn.util.watching import unwatched

# As in torch.amp.GradScaler: the first scale, and the updates between doublings.
_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000
_LEAST_SCALE = 2.0**-8


def grad(
    loss_fn: LossFn, *, wrt: str | Iterable[str] | None = None
) -> Callable[[TrainState, Any], tuple[TrainState, Grads, Metrics]]:
    """Turn a loss function into `(state, batch) -> (state, grads, metrics)`.

    `grads` is the gradient on the global batch by parameter name, the same on every rank. A
    parameter that no rank used is absent. The returned state has the new buffers. The metrics
    are this rank's, with the loss as `"loss"`.

    Args:
        loss_fn: `(model, batch) -> loss` or `(loss, metrics)`, as written for one process. Each
            term of a scalar loss is divided by its own global count. `Mean(total, count)` and
            `Sum(total)` state the count outright. It is never given an empty batch.
        wrt: The name of a submodule or a parameter, or several. Only those are differentiated, so
            only those are in `grads`.

    Examples:
        >>> _, grads, metrics = grad(loss_fn)(state, batch)
        >>> list(grads), metrics["loss"].count
        (['weight', 'bias'], 5)
    """
    arguments.function("grad", "loss_fn", loss_fn)
    names = _names(wrt)

    def gradient(state: TrainState, batch: Any) -> tuple[TrainState, Grads, Metrics]:
        here = context.current()
        if here.loop is not None:
            (state, grads), metrics = here.loop.call(as_a_step, state, batch)
            return state, grads, metrics
        here.check_is_alone("grad")
        here.note("grad", "model")
        worker = Worker.of(state, here, "grad")
        state = in_mode(state, "train")
        here = here if here.run.active else here.on(device_of(state))
        # The loop draws nothing, so a built-in step has no random state to keep.
        random = None if here.call.is_built_in else rng.save()
        # Backward runs on this thread, so that activation checkpointing sees the context.
        modes = torch_private.set_autograd(recording=True, threads=False)
        try:
            if here.settings.loss_scaling:
                return unwatched(_scaled_pass, loss_fn, state, batch, here, worker, names)
            return unwatched(run_pass, loss_fn, state, batch, here, worker, 1.0, names)
        finally:
            torch_private.set_autograd(*modes)
            if random is not None:
                rng.restore(random)

    def with_grads(state: TrainState, batch: Any) -> tuple[Any, Metrics]:
        state, grads, metrics = gradient(state, batch)
        return (state, grads), metrics

    as_a_step = Step(with_grads, (f"grad({name_of(loss_fn)})",), trains=True)
    return gradient


def _names(wrt: Any) -> Wrt:
    if wrt is None:
        return None
    names = [wrt] if isinstance(wrt, str | torch.nn.Module | torch.Tensor) else wrt
    names = list(names) if isinstance(names, Iterable) else [names]
    odd = [f"a {type(name).__name__}" for name in names if not isinstance(name, str)]
    if odd or not names:
        got = odd[0] if odd else "none"
        raise TypeError(f'wrt takes names, such as "critic" or ["body", "head.weight"], got {got}.')
    return tuple(sorted(set(map(str, names))))


def _scaled_pass(
    loss_fn: LossFn, state: TrainState, batch: Any, here: context.Context, worker: Worker, wrt: Wrt
) -> tuple[TrainState, Grads, Metrics]:
    """As `run_pass`, at the state's loss scale, or at a lower one if that overflows."""
    scale, age = state.loss_scale or (_FIRST_SCALE, 0)
    while True:
        after, grads, metrics = run_pass(loss_fn, state, batch, here, worker, scale, wrt)
        if dtensor.all_finite(grads.values()):
            grown = (scale * 2, 0) if age + 1 >= _GROWTH_INTERVAL else (scale, age + 1)
            return evolved(after, loss_scale=grown), grads, metrics
        if scale <= _LEAST_SCALE:
            return after, grads, metrics
        # Where an overflow strikes depends on the split, so skipping the batch would too.
        scale, age = scale / 2, 0


def train_step(
    loss_fn: LossFn, *, max_grad_norm: float | None = None, wrt: str | Iterable[str] | None = None
) -> Step:
    """The usual step: `grad(loss_fn)`, then `apply_gradients`.

    Args:
        loss_fn: As for `grad`.
        max_grad_norm: Clip the global gradient to this 2-norm, as `clip_grad_norm_` does.
        wrt: As for `grad`. No other parameter moves.

    Examples:
        >>> new_state, metrics = train_step(loss_fn)(state, batch)
        >>> state.step, new_state.step
        (0, 1)
    """
    arguments.function("train_step", "loss_fn", loss_fn)
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"train_step: max_grad_norm must be above 0, got {max_grad_norm!r}.")
    gradient = grad(loss_fn, wrt=wrt)

    def step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        state, grads, metrics = gradient(state, batch)
        return state.apply_gradients(grads), metrics

    text = f"train_step({name_of(loss_fn)})"
    clip = () if max_grad_norm is None else (_clipping(max_grad_norm, text),)
    return Step(step, (text,), clip, clip, is_built_in=True, trains=True)


def _clipping(most: float, text: str) -> BuiltIn:
    def wrap(update: Update) -> Update:
        def clipped(state: TrainState, grads: Grads) -> tuple[Any, Any]:
            if grads:
                factor = (most / (dtensor.total_norm(grads.values()) + 1e-6)).clamp(max=1.0)
                # A wrap of the user's may still need them.
                if not context.current().call.is_built_in:
                    grads = {name: grad.clone() for name, grad in grads.items()}
                dtensor.scale_(grads.values(), factor)
            return update(state, grads)

        return clipped

    return on_update(wrap, text)


def eval_step(fn: LossFn) -> Step:
    """A step that runs `fn` in eval mode, without gradients, and returns the state unchanged.

    Args:
        fn: A loss function as for `grad`, or one that returns only a dict of metrics.

    Examples:
        >>> _, metrics = eval_step(lambda model, b: {"rows": ddpfn.Sum(len(b[0]))})(state, batch)
        >>> metrics["rows"].compute()
        5
    """
    arguments.function("eval_step", "fn", fn)

    def step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        here = context.current()
        here.note("model")
        with (
            contextlib.nullcontext() if here.call.is_built_in else rng.preserved(),
            torch.inference_mode(False),  # The working copy lasts, and may be trained next.
            torch.no_grad(),
        ):
            worker = Worker.of(state, here, "eval_step")
            if here.run.first_time(f"eval_step {id(getattr(fn, '__code__', None))}"):
                mistakes.check_evaluation(fn, template_of(state))
            return state, unwatched(
                run_pass, fn, in_mode(state, "eval"), batch, here, worker, None
            )[2]

    return Step(step, (f"eval_step({name_of(fn)})",), is_built_in=True, trains=False)
