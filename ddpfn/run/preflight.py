"""What can be checked about a step's settings before launch."""

from typing import Any

import torch

from ddpfn.checkpoint.record import Record
from ddpfn.core.settings import Scope
from ddpfn.data.source import Source
from ddpfn.state.walks import states_in, template_of
from ddpfn.step import Step
from ddpfn.util import tree

#: The key of the transforms that supply data, of which a step has one.
DATA = "data"


def data_of(step: Step, where: str) -> Source:
    if step.settings.data is None:
        raise ValueError(
            f"{where}: {step!r} has no data. Add with_sharded_sampler(dataset, batch_size) or "
            "with_batches(make). If you did, and then applied a transform of your own by hand, "
            "apply it in ddpfn.compose, which carries settings across it."
        )
    return step.settings.data


def data_as_saved(step: Step, record: Record) -> Source:
    source = data_of(step, "run")
    return source.with_a_table() if record.always_a_table else source


def check_evaluation(step: Step, where: str) -> Source:
    for transform in step.transforms:
        if transform.scope is Scope.RUN and transform.key != DATA:
            raise ValueError(
                f"{where}: the step runs inside the training run, on its state, so it cannot have "
                f"{transform.text}. Give it only its data, and how to compute."
            )
    return data_of(step, where)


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
    if schedule := step.settings.schedule:
        if not any(template.schedulers for template in templates):
            raise ValueError("with_schedule: no scheduler was given to TrainState.create.")
        unfed = schedule.on is None
    else:
        hooks = any(hook.users_fn for hook in step.settings.hooks)
        unfed = step.is_built_in and bool(step.trains) and not hooks
    if plateau and unfed:
        raise ValueError('ReduceLROnPlateau needs a metric. Name one: with_schedule("val_loss").')


def check(step: Step, world_size: int, where: str) -> None:
    data_of(step, where)
    settings, inside = step.settings, step.innermost_settings()
    if step.trains is not None and settings.state is None:
        raise ValueError(f"{where}: {step!r} has no state. Add with_state(state).")
    if not callable(settings.state):
        check_state(settings.state, step)
    if inside.sync_batchnorm and inside.slicing.cuts:
        raise ValueError(
            f"{where}: with_sync_batchnorm() needs all rows of a batch at once, but with_no_sync "
            "runs them in slices. Remove one of them."
        )
    if settings.outputs and settings.checkpoints:
        raise ValueError(
            f"{where}: after a resume, with_outputs would repeat or lose rows. Remove "
            "with_checkpoints, and to go on, pass the rest of the dataset as a Subset."
        )
    if virtual := settings.virtual:
        if world_size > virtual.n:
            raise ValueError(
                f"{where}: with_virtual_ranks({virtual.n}) has no work for {world_size} ranks. "
                f"Use a world size of {virtual.n} or less."
            )
        for name, used in (("wrap_with", settings.wrap), ("with_mesh", settings.mesh)):
            if used:
                raise ValueError(
                    f"{where}: {name} communicates between real ranks in an order of its own, so "
                    "with_virtual_ranks cannot keep its promise. Remove one of them."
                )


def check_work_is_kept(step: Step, where: str) -> None:
    settings = step.settings
    kept = settings.checkpoints or any(hook.users_fn for hook in settings.hooks)
    if not kept and step.trains is not False and settings.state is not None:
        raise ValueError(
            f"{where}: with return_state=False the trained state would be lost. Add "
            "with_checkpoints(folder, every=...)."
        )
