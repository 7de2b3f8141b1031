"""`grad`, `train_step` and `eval_step`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from ddpfn.core import context
from ddpfn.core.metrics import Metrics
from ddpfn.core.replica import Replica, replica_for
from ddpfn.core.state import TrainState, adopted, evolved, template_of
from ddpfn.core.step import Step, name_of
from ddpfn.gradients import mistakes
from ddpfn.gradients.accumulate import Pass
from ddpfn.gradients.buffers import Statistics
from ddpfn.gradients.leftovers import Leftovers
from ddpfn.gradients.native import Engine, Grads
from ddpfn.gradients.wrapped import WrappedEngine
from ddpfn.util import checks, dtensor, rng

LossFn = Callable[[Any, Any], Any]
# As in torch.amp.GradScaler: the first scale, and the updates between doublings.
_FIRST_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000
_LEAST_SCALE = 2.0**-8


def grad(loss_fn: LossFn) -> Callable[[TrainState, Any], tuple[TrainState, Grads, Metrics]]:
    """Turn a loss function into `(state, batch) -> (state, grads, metrics)`.

    `grads` is the gradient on the global batch by parameter name, the same on every rank. A
    parameter that no rank used is absent. The returned state has the new buffers. The metrics
    are this rank's, with the loss as `"loss"`.

    Args:
        loss_fn: `(model, batch) -> loss` or `(loss, metrics)`. A scalar tensor is taken as a mean
            over the rows, `Mean(total, count)` is divided by the global count, and `Sum(total)`
            is not divided. It is never given an empty batch.

    Examples:
        >>> _, grads, metrics = grad(loss_fn)(state, batch)
        >>> list(grads), metrics["loss"].count
        (['weight', 'bias'], 5)
    """
    checks.function("grad", "loss_fn", loss_fn)

    def gradient(state: TrainState, batch: Any) -> tuple[TrainState, Grads, Metrics]:
        here = context.current()
        here.run.used.add("grad")
        state, replica, engine = _prepare(state, here, "grad")
        fn = _compiled(loss_fn, here, replica)
        half = here.get("with_autocast") == torch.float16
        scale, calm = state.loss_scale or (_FIRST_SCALE, 0) if half else (1.0, 0)
        # Leaving a device's backward thread out keeps the scope visible to recomputation.
        with _isolated(here), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            while True:
                attempt = Pass(fn, state, batch, here, replica, engine, train=True)
                buffers, grads = attempt.run(scale)
                checked = half or here.get("with_skip_nonfinite")
                finite = not checked or dtensor.all_finite(grads.values())
                if finite or not half or scale <= _LEAST_SCALE:
                    break
                # Where an overflow strikes depends on the split, so skipping the batch would too.
                scale, calm = scale / 2, 0
        if half and finite:
            grown = (scale * 2, 0) if calm + 1 >= _GROWTH_INTERVAL else (scale, calm + 1)
            state = evolved(state, loss_scale=grown)
        if buffers is not state.buffers and (finite or not here.get("with_skip_nonfinite")):
            state = evolved(state, buffers=buffers)
        return state, grads, attempt.metrics

    return gradient


def train_step(loss_fn: LossFn, *, max_grad_norm: float | None = None) -> Step:
    """The usual step: `grad(loss_fn)`, then `apply_gradients`.

    Args:
        loss_fn: As for `grad`.
        max_grad_norm: Clip the global gradient to this 2-norm, as `clip_grad_norm_` does.

    Examples:
        >>> new_state, metrics = train_step(loss_fn)(state, batch)
        >>> state.step, new_state.step
        (0, 1)
    """
    checks.function("train_step", "loss_fn", loss_fn)
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise ValueError(f"train_step: max_grad_norm must be above 0, got {max_grad_norm!r}.")
    gradient = grad(loss_fn)

    def step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        state, grads, metrics = gradient(state, batch)
        if max_grad_norm is not None and grads:
            factor = (max_grad_norm / (dtensor.total_norm(grads.values()) + 1e-6)).clamp(max=1.0)
            dtensor.scale_(grads.values(), factor)
        return state.apply_gradients(grads), metrics

    return Step(step, (f"train_step({name_of(loss_fn)})",), built_in=True, trains=True)


def eval_step(fn: LossFn) -> Step:
    """A step that runs `fn` in eval mode, without gradients, and returns the state unchanged.

    Args:
        fn: A loss function as for `grad`, or one that returns only a dict of metrics.

    Examples:
        >>> _, metrics = eval_step(lambda model, b: {"rows": ddpfn.Sum(len(b[0]))})(state, batch)
        >>> metrics["rows"].compute()
        5
    """
    checks.function("eval_step", "fn", fn)

    def step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        here = context.current()
        bound, replica, engine = _prepare(state, here, "eval_step")
        if here.run.first_time(f"eval_step {id(getattr(fn, '__code__', None))}"):
            mistakes.check_evaluation(fn, template_of(state))
        once = Pass(_compiled(fn, here, replica), bound, batch, here, replica, engine, train=False)
        with _isolated(here), torch.no_grad():
            once.run()
        return state, once.metrics

    return Step(step, (f"eval_step({name_of(fn)})",), built_in=True, trains=False)


def _isolated(here: context.Scope) -> contextlib.AbstractContextManager[Any]:
    """Keep the caller's random state, unless the caller is the loop and draws nothing."""
    return contextlib.nullcontext() if here.run.exclusive else rng.preserved()


def _compiled(fn: LossFn, here: context.Scope, replica: Replica) -> LossFn:
    options = here.get("with_compile")
    if options is None:
        return fn
    key = f"compiled {getattr(fn, '__qualname__', '')}"
    if replica.engines.get(key, ())[:2] != (fn, options):
        replica.engines[key] = (fn, options, torch.compile(fn, **options))
    return replica.engines[key][2]


def _prepare(state: Any, here: context.Scope, where: str) -> tuple[TrainState, Replica, Engine]:
    if not isinstance(state, TrainState):
        raise TypeError(
            f"{where}: the state must be a TrainState, got {type(state).__name__}. Build it with "
            "TrainState.create(model, optimizer), and give it to a run with with_state(state)."
        )
    if here.slice is not None:
        raise RuntimeError(
            f"{where}: call it in the step, not inside a loss function. There, use "
            "torch.autograd.grad, or state.to_module() for another model."
        )
    run = here.run
    run.used.add("model")
    replica = replica_for(template_of(state), run)
    engines = replica.engines
    if not engines:
        replica.bind_params(state.params)
        replica.bind_buffers(state.buffers)
        layout = [(n, p.shape, p.stride(), p.dtype) for n, p in replica.trainable.items()]
        replica.description = f"{template_of(state).name} #{len(run.replicas)}"
        replica.description += f" (layout {rng.mix(layout):x})"
        if run.parallelize is not None:
            replica.detach_from_state()
            replica.rewire(functools.partial(run.parallelize, replica.model), "with_mesh")
        engines.update(statistics=Statistics(replica), own=Engine(replica, run))
        engines.update(leftovers=Leftovers(replica))
    wrap = here.get("wrap_with") if run.active else None
    if where == "grad":
        if wrap is not None and "wrapped" not in engines:
            replica.bind_params(adopted(state, replica).params)
            replica.bind_buffers(state.buffers)
            engines["wrapped"] = WrappedEngine(replica, run, wrap)
        if "wrapped" in engines and engines["wrapped"].wrap is not wrap:
            raise ValueError(
                "wrap_with: a model has one wrapper for a whole run, but this one is also trained "
                "under another, or none. Put one wrap_with round the whole step."
            )
    engine = engines.get("wrapped")
    if engine is None or not (where == "grad" or engine.sharded):
        engine = engines["own"]
    return adopted(state, replica), replica, engine
