"""Transforms that change how a step is computed, but not what."""

from collections.abc import Callable
from typing import Any

import torch

from ddpfn.core import context, metrics
from ddpfn.core.context import Setting
from ddpfn.core.step import Setter, StepFn, Transform, name_of, unpack
from ddpfn.gradients.adapter import Wrap
from ddpfn.util import checks


def with_no_sync(micro_batches: int) -> Transform:
    """Accumulate gradients over slices of each batch, and reduce them once.

    Slices are weighted by the count that their loss reports, so uneven ones still give the
    whole batch's gradient, up to rounding. BatchNorm and dropout break that equality.

    Args:
        micro_batches: How many slices to cut from each rank's share.

    Examples:
        >>> _, metrics = with_no_sync(2)(ddpfn.train_step(loss_fn))(state, batch)
        >>> metrics["loss"].count
        5
    """
    count = checks.whole("with_no_sync", "micro_batches", micro_batches)
    return Setter(Setting("with_no_sync", count, f"with_no_sync({count})"))


def wrap_with(wrapper: Callable[..., Any], **kwargs: Any) -> Transform:
    """Let `wrapper(module, **kwargs)` reduce the gradients instead of ddpfn.

    The wrapper needs no base class; docs/wrappers.md says what it must do. A direct call outside
    a run has nothing to reduce, and builds no wrapper.
    """
    if isinstance(wrapper, torch.nn.Module):
        raise TypeError("wrap_with: pass the wrapper's class or a function, not an instance.")
    checks.function("wrap_with", "wrapper", wrapper)
    return Setter(Setting("wrap_with", Wrap(wrapper, kwargs), f"wrap_with({name_of(wrapper)})"))


def with_allreduce_metrics() -> Transform:
    """Make the step return global metrics on every rank, for transforms that act on them.

    It costs one collective a step, however many metrics there are. A run's `Result` is global
    with or without it.
    """

    def wrap(fn: StepFn) -> StepFn:
        def step(state: Any, batch: Any) -> tuple[Any, metrics.Metrics]:
            here = context.current()
            state, values = unpack(fn(state, batch))
            assert here.call is not None
            values = metrics.settle(values, lambda: here.count(batch), "step", here.call.merged)
            if here.run.group.size > 1:
                mine = metrics.own(values, here.call.merged, here.run.group.rank)
                parts = here.run.group.gather_objects("with_allreduce_metrics", mine, "metrics")
                values = metrics.merge_ranks(parts, here.run.replicated)
                here.call.merged += values.items()
            return state, values

        return step

    return Setter(Setting("with_allreduce_metrics", True, "with_allreduce_metrics()"), wrap)


def with_donation() -> Transform:
    """Let a run update its state in place, which saves a copy of it at each step.

    Using a state after its update is then an error. The state given to `with_state`, and the
    argument of a direct call, are never touched. A step built only from ddpfn's parts needs no
    `with_donation`: it is updated in place anyway.
    """
    return Setter(Setting("with_donation", True, "with_donation()"))


def with_sync_batchnorm() -> Transform:
    """Give BatchNorm layers the statistics of the global batch, on the CPU too.

    It cannot be combined with `with_no_sync`, under which the whole batch is never in memory.
    """
    return Setter(Setting("with_sync_batchnorm", True, "with_sync_batchnorm()"))


def with_skip_nonfinite() -> Transform:
    """Skip an update whose global gradient has a NaN or an infinity, on every rank.

    Parameters, buffers, optimizer, scheduler and `state.step` stay as they were. The step's other
    metrics are left out, and `"skipped"` counts it.
    """

    def wrap(fn: StepFn) -> StepFn:
        def step(state: Any, batch: Any) -> tuple[Any, metrics.Metrics]:
            here = context.current()
            state, values = unpack(fn(state, batch))
            assert here.call is not None
            if "skipped" in values:
                raise ValueError("with_skip_nonfinite: it reports 'skipped'. Rename that metric.")
            skipped, here.call.skipped = here.call.skipped, False
            if skipped:
                # Means stay as empty ones, so that code which reads the loss goes on working.
                settled = metrics.settle(values, lambda: 0, "step").items()
                values = {k: metrics.Mean(0.0, 0) for k, v in settled if type(v) is metrics.Mean}
            count = metrics.Sum(int(skipped))
            here.call.merged.append(("skipped", count))
            return state, {**values, "skipped": count}

        return step

    return Setter(Setting("with_skip_nonfinite", True, "with_skip_nonfinite()"), wrap)


def with_autocast(dtype: torch.dtype = torch.bfloat16) -> Transform:
    """Run the loss function under `torch.autocast`.

    With `torch.float16` the loss is scaled, and the scale is kept in `state.loss_scale`. A batch
    that overflows is run again at half the scale, so no update is lost.
    """
    checks.one_of("with_autocast", "dtype", dtype, torch.bfloat16, torch.float16)
    return Setter(Setting("with_autocast", dtype, f"with_autocast({dtype})"))


def with_compile(**options: Any) -> Transform:
    """Run the loss function through `torch.compile(loss_fn, **options)`."""
    return Setter(Setting("with_compile", options, "with_compile()"))
