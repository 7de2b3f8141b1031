"""The settings that the runner reads, and what can be checked about them before launch."""

from collections.abc import Callable
from typing import Any

import attrs
import torch

from ddpfn.core.state import states_in, template_of
from ddpfn.core.step import Step
from ddpfn.util import tree


@attrs.frozen(eq=False)
class Mesh:
    """The arguments of `with_mesh`."""

    make: Callable[[], Any]
    dim: str | int | None
    shard: Callable[[Any, Any], Any] | None


@attrs.frozen(eq=False)
class Logging:
    """The arguments of `with_logging`. The sinks stay in the caller's process."""

    sinks: tuple[Callable[[dict[str, Any]], Any], ...]
    every: int

    def __reduce__(self) -> Any:
        return Logging, ((), self.every)


def check_data(step: Step, where: str) -> None:
    if step.get("data") is None:
        raise ValueError(
            f"{where}: {step!r} has no data. Add with_sharded_sampler(dataset, batch_size) or "
            "with_batches(make). If you did, and then applied a transform of your own by hand, "
            "apply it in ddpfn.compose, which carries settings across it."
        )


def check_evaluation(step: Step, where: str) -> None:
    check_data(step, where)
    for name, setting in step.settings.items():
        if name != "data" and setting.for_run:
            raise ValueError(
                f"{where}: the step runs inside the training run, on its state, so it cannot have "
                f"{setting.text}. Give it only its data, and how to compute."
            )


def check_leaves(state: Any) -> None:
    with tree.explaining_loops(state, "state"):
        leaves = list(tree.leaves(state, "state"))
    for path, leaf in leaves:
        if isinstance(leaf, torch.nn.Module | torch.optim.Optimizer):
            raise TypeError(
                f"with_state: {path} is a {type(leaf).__name__}, which a step could only change "
                "in place. Use TrainState.create(model, optimizer), or a dict of its tensors."
            )


def check_state(state: Any, step: Step) -> None:
    """A scheduler that nothing steps, or nothing to step, would pass without a sign."""
    check_leaves(state)
    templates = [template_of(one) for one in states_in(state)]
    plateau = any(template.needs_metric for template in templates)
    if schedule := step.get("with_schedule"):
        if not any(template.schedulers for template in templates):
            raise ValueError("with_schedule: no scheduler was given to TrainState.create.")
        unfed = schedule.on is None
    else:
        hooks = any(name.startswith("with_hook") for name in step.settings)
        unfed = step.built_in and bool(step.trains) and not hooks
    if plateau and unfed:
        raise ValueError('ReduceLROnPlateau needs a metric. Name one: with_schedule("val_loss").')


def check(step: Step, world_size: int, where: str) -> None:
    check_data(step, where)
    if step.built_in and step.get("with_state") is None:
        raise ValueError(f"{where}: {step!r} has no state. Add with_state(state).")
    if not callable(state := step.get("with_state")):
        check_state(state, step)
    if step.get("with_sync_batchnorm") and step.get("with_no_sync", 1) > 1:
        raise ValueError(
            f"{where}: with_sync_batchnorm() needs all rows of a batch at once, but with_no_sync "
            "runs them in slices. Remove one of them."
        )
    if virtual := step.get("with_virtual_ranks"):
        if world_size > virtual.n:
            raise ValueError(
                f"{where}: with_virtual_ranks({virtual.n}) has no work for {world_size} ranks. "
                f"Use a world size of {virtual.n} or less."
            )
        for name in ("wrap_with", "with_mesh"):
            if step.get(name):
                raise ValueError(
                    f"{where}: {name} communicates between real ranks in an order of its own, so "
                    "with_virtual_ranks cannot keep its promise. Remove one of them."
                )
