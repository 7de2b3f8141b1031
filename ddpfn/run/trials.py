"""Call a step on one rank and a few rows, to see what it computes, and leave no trace."""

import contextlib
import enum
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from ddpfn import metrics
from ddpfn.checks.scratch import captured_weights, whole_weights
from ddpfn.checks.writes import Writes
from ddpfn.core.context import Call, Context, Run, Usage
from ddpfn.core.settings import LossFn, Update
from ddpfn.gradients.sample import sample
from ddpfn.run.code import Code
from ddpfn.state import walks
from ddpfn.state.replica import Replica
from ddpfn.state.state import TrainState
from ddpfn.step import Step, enter
from ddpfn.util import memo, rng, tree
from ddpfn.util.watching import Watching


class Until(enum.Enum):
    """How much of the step is run. The less, the fewer of its side effects are repeated."""

    #: Its first loss, without a gradient.
    LOSS = enum.auto()
    #: Its first update, which is not made.
    UPDATE = enum.auto()
    #: All of it, without making any update.
    END = enum.auto()


class _Done(BaseException):
    pass


#: From the working copy that a loss is about to be called on, a context for that call.
AroundLoss = Callable[[Replica], contextlib.AbstractContextManager[Any]]


def computed(
    step: Step,
    state: Any,
    batch: Any,
    rows: int,
    device: torch.device,
    until: Until,
    around_loss: AroundLoss,
    mode: Watching,
) -> list[Tensor]:
    """Samples of the losses, of the gradients that updates are given, and of the rest of the state.

    `state` must have no shards, and `mode` must refuse collectives.
    """
    found: list[Tensor] = []
    run = Run(active=True, device=device)

    def watching(fn: LossFn) -> LossFn:
        def watched(model: nn.Module, batch: Any) -> Any:
            [replica] = [one for one in run.kept.all(Replica) if one.model is model]
            wants_grad = torch.is_grad_enabled() and until is not Until.LOSS
            with around_loss(replica), torch.set_grad_enabled(wants_grad):
                result = fn(model, batch)
            found.extend(_loss_in(result))
            if until is Until.LOSS:
                raise _Done
            return result

        return watched

    def skipping(_: Update) -> Update:
        def skipped(state: TrainState, grads: Any) -> Any:
            found.extend([*map(sample, grads.values()), *_numbers_in(state)])
            if until is Until.UPDATE:
                raise _Done
            return state, {}

        return skipped

    settings = attrs.evolve(
        step.settings,
        loss_wraps=(*step.settings.loss_wraps, watching),
        update_wraps=(skipping, *step.settings.update_wraps),
        plain=True,
        audit=False,
    )
    # A step may change its containers, and its batch, in place.
    state = tree.map_leaves(_with_own_containers, state)
    batch = tree.map_tensors(Tensor.clone, batch)
    call = Call(batch, rows, clock=walks.clock(state), usage=Usage(), owner=step.fn)
    try:
        with _leaving_no_trace(step, state, mode), contextlib.suppress(_Done):
            after, _ = enter(
                attrs.evolve(step, is_built_in=False), Context(settings, run, call), state
            )
            found += _numbers_in(after)
    finally:
        for replica in run.kept.all(Replica):
            replica.let_go()
        run.kept.clear()  # It refers back to the wraps above, which would keep the state alive.
    return found


def unsharded(state: Any) -> Any:
    """With weights of full size, which are the real ones only if they are small. A collective."""
    return walks.map_states(
        lambda one: walks.evolved(one, params=whole_weights(walks.params_of(one))), state
    )


def _with_own_containers(leaf: Any) -> Any:
    if not isinstance(leaf, TrainState):
        return leaf
    saved = leaf.opt_state and {
        **leaf.opt_state,
        "groups": list(map(dict, leaf.opt_state["groups"])),
    }
    tables = {
        "params": dict(walks.params_of(leaf)),
        "buffers": dict(leaf.buffers),
        "opt_state": saved,
    }
    return walks.evolved(leaf, **tables, extras=tree.map_leaves(_with_own_containers, leaf.extras))


@contextlib.contextmanager
def _leaving_no_trace(step: Step, state: Any, mode: Watching) -> Iterator[None]:
    if name := Code.of(step).iterator():
        raise RuntimeError(f"A call of the step would use up items of {name}.")
    code, writes = Code.of(step).in_step, Writes()
    held = {at: leaf for at, leaf in tree.leaves(walks.opened(state)) if isinstance(leaf, Tensor)}
    writes.watch(held | captured_weights(*code))
    writes.before_call()
    mode.before_write = writes.before_write
    with contextlib.ExitStack() as stack:
        stack.enter_context(rng.preserved())
        stack.enter_context(memo.restored(*code))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(writes.undo)
        stack.enter_context(mode)
        yield


def _loss_in(result: Any) -> list[Tensor]:
    loss = result[0] if isinstance(result, tuple) and result else result
    if isinstance(loss, metrics.Mean | metrics.Sum):
        loss = loss.compute()
    return [sample(torch.as_tensor(loss))] if metrics.is_scalar(loss) else []


def _numbers_in(state: Any) -> list[Tensor]:
    """All but what only an update changes."""

    def rest(one: TrainState) -> Any:
        return (
            one.buffers,
            one.opt_state and one.opt_state["groups"],
            walks.map_states(rest, one.extras),
        )

    leaves = (leaf for _, leaf in tree.leaves(walks.map_states(rest, state)))
    return [sample(torch.as_tensor(x)) for x in leaves if isinstance(x, Tensor | int | float)]
