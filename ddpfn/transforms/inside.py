"""Transforms of the loss function and of the update, and the built-in ones written with them."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from ddpfn import metrics
from ddpfn.comm.distributed import DistributedGroup
from ddpfn.core import context
from ddpfn.core.settings import LossFn, Update
from ddpfn.metrics import Mean, Sum
from ddpfn.state import walks
from ddpfn.state.state import TrainState
from ddpfn.step import StepFn, Transform, adding_update_metrics, name_of, on_loss, on_update
from ddpfn.util import arguments, dtensor, torch_private, tree


def with_loss(wrap: Callable[[LossFn], LossFn]) -> Transform:
    """Put `wrap` round the loss function of each `grad` and `eval_step` in the step.

    It may be used many times. The first in `compose` is innermost.

    Args:
        wrap: From one `loss_fn(model, batch)` to another, which runs on each slice of a share.

    Examples:
        >>> def doubled(loss_fn):
        ...     return lambda model, batch: 2 * loss_fn(model, batch)
        >>> ddpfn.compose(ddpfn.train_step(loss_fn), with_loss(doubled))
        compose(train_step(loss_fn), with_loss(doubled))
    """
    arguments.function("with_loss", "wrap", wrap)
    return on_loss(wrap, f"with_loss({name_of(wrap)})")


def with_update(wrap: Callable[[Update], Update]) -> Transform:
    """Put `wrap` round each `apply_gradients` in the step.

    It may be used many times. The first in `compose` is innermost, and so nearest to the optimizer.

    Args:
        wrap: From one `update(state, grads) -> (state, metrics)` to another. `grads` is the global
            gradient, so the metrics are global too. They join the step's.

    Examples:
        >>> def measure_norm(update):
        ...     def measured(state, grads):
        ...         norm = torch.nn.utils.get_total_norm(grads.values())
        ...         state, metrics = update(state, grads)
        ...         return state, {**metrics, "grad_norm": norm}
        ...
        ...     return measured
        >>> list(with_update(measure_norm)(ddpfn.train_step(loss_fn))(state, batch)[1])
        ['loss', 'grad_norm']
    """
    arguments.function("with_update", "wrap", wrap)
    return attrs.evolve(on_update(wrap, f"with_update({name_of(wrap)})"), runs_users_code=True)


def with_autocast(dtype: torch.dtype = torch.bfloat16) -> Transform:
    """Run the loss function under `torch.autocast`.

    With `torch.float16` the loss is scaled, and the scale is kept in `state.loss_scale`. A batch
    that overflows is run again at half the scale, so no update is lost.
    """
    arguments.one_of("with_autocast", "dtype", dtype, torch.bfloat16, torch.float16)

    def casting(loss_fn: LossFn) -> LossFn:
        def cast(model: torch.nn.Module, batch: Any) -> Any:
            param = next(model.parameters(), None)
            device = context.current().run.device if param is None else param.device
            with torch.autocast(device.type, dtype):
                return loss_fn(model, batch)

        return cast

    plain = on_loss(casting, f"with_autocast({dtype})", "autocast")
    scaled = dtype == torch.float16
    return attrs.evolve(plain, change=lambda s: attrs.evolve(plain.change(s), loss_scaling=scaled))


def with_compile(**options: Any) -> Transform:
    """Run the loss function through `torch.compile(loss_fn, **options)`."""

    def compiling(loss_fn: LossFn) -> LossFn:
        compiled, here = torch.compile(loss_fn, **options), context.current()
        if isinstance(here.run.group, DistributedGroup) and not here.settings.wrap:
            # One graph's backward gives all gradients at its end, too late to overlap their sum.
            size = here.run.group.bucket_bytes(here.run.device)
            compiled = torch_private.compiling_by_bucket(size)(compiled)

        def chosen(model: torch.nn.Module, batch: Any) -> Any:
            # Under the plan Whole, each module that is split is compiled by itself.
            view = context.current().slice
            return (loss_fn if view and view.is_whole else compiled)(model, batch)

        return chosen

    plain = on_loss(compiling, "with_compile()", "compile")
    compile = functools.partial(torch.compile, **options)
    return attrs.evolve(plain, change=lambda s: attrs.evolve(plain.change(s), compile=compile))


def with_skip_nonfinite() -> Transform:
    """Skip an update whose global gradient has a NaN or an infinity, on every rank.

    Parameters, buffers, optimizer, scheduler and `state.step` stay as they were. The step's other
    metrics are left out, and `"skipped"` counts it.
    """
    skipping = on_update(_skipping, "with_skip_nonfinite()", "skip")
    return attrs.evolve(skipping, wrap=lambda step: _undoing_skips(adding_update_metrics(step)))


def _skipping(update: Update) -> Update:
    def checked(state: Any, grads: Any) -> tuple[Any, Any]:
        finite = dtensor.all_finite(grads.values())
        state, values = update(state, grads) if finite else (state, {})
        return state, {**values, "skipped": Sum(int(not finite))}

    return checked


def _undoing_skips(step: StepFn) -> StepFn:
    """The forward of a skipped batch has already changed the buffers and made its metrics."""

    def undone(state: Any, batch: Any) -> tuple[Any, Any]:
        # An update never overwrites buffers, so these stay whole even if the state is donated.
        before = {at: (one.step, one.buffers) for at, one in walks.states_by_path(state).items()}
        state, values = step(state, batch)
        ledger = context.current().call.ledger
        if "skipped" not in values:
            return state, {**values, **ledger.marked({"skipped": Sum(0)})}
        if not ledger.is_global(skipped := values["skipped"]):
            raise ValueError("with_skip_nonfinite: it reports 'skipped'. Rename that metric.")
        if not skipped.compute():
            return state, values

        def restored(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, TrainState) or path not in before:
                return leaf
            sound = leaf.step != before[path][0] and dtensor.all_finite(leaf.buffers.values())
            return leaf if sound else walks.evolved(leaf, buffers=before[path][1])

        # Means stay as empty ones, so that code which reads the loss goes on working.
        settled = metrics.as_metrics(values, lambda: 0, "step")
        means = {key: Mean(0.0, 0) for key, value in settled.items() if type(value) is Mean}
        return tree.map_by_path(restored, state, "state"), {**means, "skipped": skipped}

    return undone
