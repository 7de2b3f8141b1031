"""Transforms that change how a step is computed, but not what."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from ddpfn import metrics
from ddpfn.core import context
from ddpfn.core.settings import Scope, Slicing, Wrap
from ddpfn.step import BuiltIn, StepFn, Transform, name_of
from ddpfn.util import arguments


def with_no_sync(micro_batches: int | None = None, *, max_tokens: int | None = None) -> Transform:
    """Accumulate gradients over slices of each rank's share, and reduce them once.

    This is gradient accumulation, and it slices an evaluation too. Each term of the loss is
    weighted by its count, so uneven slices still give the whole batch's gradient, up to rounding.
    BatchNorm in training mode cannot, and stops the run. Where a `collate_fn` pads, rows of like
    length go into one slice, which is collated by itself.

    Args:
        micro_batches: How many slices to cut from each rank's share.
        max_tokens: In place of that: as few slices as keep their rows times their longest row
            within this. A longer row is a slice by itself.

    Examples:
        >>> _, metrics = with_no_sync(2)(ddpfn.train_step(loss_fn))(state, batch)
        >>> metrics["loss"].count
        5
    """
    if (micro_batches is None) == (max_tokens is None):
        raise TypeError(
            "with_no_sync: give either a number of slices, as in with_no_sync(4), or their size, "
            f"as in with_no_sync(max_tokens=4096){', and not both' * (max_tokens is not None)}."
        )
    if max_tokens is None:
        slicing = Slicing(arguments.whole("with_no_sync", "micro_batches", micro_batches))
    else:
        slicing = Slicing(max_tokens=arguments.whole("with_no_sync", "max_tokens", max_tokens))
    return BuiltIn(
        f"with_no_sync({slicing.count if max_tokens is None else f'max_tokens={max_tokens}'})",
        lambda settings: attrs.evolve(settings, slicing=slicing),
        key="micro-batches",
        needs="model",
    )


def wrap_with(wrapper: Callable[..., Any], **kwargs: Any) -> Transform:
    """Let `wrapper(module, **kwargs)` reduce the gradients instead of ddpfn.

    The wrapper needs no base class; docs/wrappers.md says what it must do. A direct call outside
    a run has nothing to reduce, and builds no wrapper.
    """
    if isinstance(wrapper, torch.nn.Module):
        raise TypeError("wrap_with: pass the wrapper's class or a function, not an instance.")
    arguments.function("wrap_with", "wrapper", wrapper)
    wrap = Wrap(wrapper, kwargs)
    return BuiltIn(
        f"wrap_with({name_of(wrapper)})",
        lambda settings: attrs.evolve(settings, wrap=wrap),
        key="wrapper",
        scope=Scope.WHOLE_STEP,
        needs="grad",
    )


def with_allreduce_metrics() -> Transform:
    """Make the step return global metrics on every rank, for transforms that act on them.

    It costs one collective a step, however many metrics there are. A run's `Result` is global
    with or without it.
    """

    def wrap(fn: StepFn) -> StepFn:
        def step(state: Any, batch: Any) -> tuple[Any, metrics.Metrics]:
            here = context.current()
            call, group = here.call, here.run.group
            state, values = metrics.unpack(fn(state, batch))
            values = metrics.as_metrics(values, lambda: here.count(batch), "step", call.ledger)
            return state, metrics.over_ranks(
                values, call.ledger, group, call.replicated, call.places
            )

        return step

    return BuiltIn("with_allreduce_metrics()", key="allreduce", wrap=wrap)


def with_donation() -> Transform:
    """Promise not to use a state after its update, so that a run need not copy it.

    Breaking the promise is an error. The state given to `with_state`, and the argument of a direct
    call, are never touched. Most steps need no `with_donation`: a run copies only what they keep.
    """
    return BuiltIn(
        "with_donation()",
        lambda settings: attrs.evolve(settings, donation=True),
        key="donation",
        scope=Scope.WHOLE_STEP,
    )


def with_local_statistics() -> Transform:
    """Accept what DDP does: whatever looks across rows sees only its own slice of the batch.

    That is BatchNorm, a buffer that a forward writes to, a `collate_fn`, and a loss or a metric
    across rows. The result then depends on the split, and nothing says so. Terms that can be
    counted still are.
    """
    return BuiltIn(
        "with_local_statistics()",
        lambda settings: attrs.evolve(settings, local_statistics=True),
        key="local statistics",
        scope=Scope.WHOLE_STEP,
    )


def with_sync_batchnorm() -> Transform:
    """Give BatchNorm layers the global batch's statistics, even under `with_local_statistics`.

    Without that transform they get them anyway. It cannot be combined with `with_no_sync`, under
    which the whole batch is never in memory.
    """
    return BuiltIn(
        "with_sync_batchnorm()",
        lambda settings: attrs.evolve(settings, sync_batchnorm=True),
        key="batchnorm",
        needs="model",
    )


def with_audit(enabled: bool) -> Transform:
    """Switch the audit of the loss, and of what a run changes, on or off. It is on by default.

    At a few steps, a run computes some rows whole and in parts, and changes its plan or stops if
    they differ. Without it the loss is called less often, and each term is weighted by what a trace
    of the loss suggests, unchecked.
    """
    on = arguments.flag("with_audit", "enabled", enabled)
    return BuiltIn(
        f"with_audit({on})",
        lambda settings: attrs.evolve(settings, audit=on),
        "audit",
        Scope.WHOLE_STEP,
    )
