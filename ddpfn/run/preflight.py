"""What can be checked about a step's settings before launch."""

import inspect
from typing import Any

import torch

from ddpfn.checkpoint.record import Record
from ddpfn.core.settings import Scope, Settings
from ddpfn.data.source import Source
from ddpfn.state.walks import states_in, template_of
from ddpfn.step import Step, name_of
from ddpfn.util import arguments, tree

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


def no_batches(step: Step, epoch: int, done: int) -> ValueError:
    text = next(one.text for one in step.transforms if one.key == DATA)
    return ValueError(
        f"{text} has no batches in epoch {epoch}{f' after the {done} that are done' * (done > 0)}. "
        "Check that the data is not empty or used up, and is the same in each run."
    )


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


def check_batchnorm(step: Step, where: str) -> None:
    inside = step.innermost_settings()
    if inside.sync_batchnorm and inside.slicing.cuts:
        raise ValueError(
            f"{where}: with_sync_batchnorm() needs all rows of a batch at once, but with_no_sync "
            "runs them in slices. Remove one of them."
        )


def check_needs_no_processes(settings: Settings) -> None:
    for name, used in (("wrap_with", settings.wrap), ("with_mesh", settings.mesh)):
        if used:
            raise ValueError(
                f"simulate: {name} needs a process group, and torch's public API has none for "
                "threads. Use real processes: run_distributed, on_ranks, or assert_equivalent with "
                "processes=True."
            )


def takes_no_arguments(fn: Any) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def check_function(fn: Any, where: str) -> None:
    arguments.function(where, "fn", fn)
    if not takes_no_arguments(fn):
        raise TypeError(
            f"{where}: {name_of(fn)} must take no arguments. Inside it, ddpfn.rank() gives the "
            "rank, and functools.partial can supply the rest. To run a step, use run_distributed."
        )


def check_for_own_loop(step: Step) -> None:
    """Its data is for `batches`, and its state is for a run, so neither has to do with a call."""
    for transform in step.transforms:
        if transform.scope is Scope.RUN and transform.key not in (DATA, "state"):
            raise ValueError(
                f"on_ranks: {transform.text} needs the built-in loop, and would do nothing in "
                "yours. Use run_distributed, or remove it and do its work in your loop, as "
                "docs/own-loop.md shows."
            )
    check_batchnorm(step, "on_ranks")


def check(step: Step, world_size: int, where: str) -> None:
    data_of(step, where)
    settings = step.settings
    if step.trains is not None and settings.state is None:
        raise ValueError(f"{where}: {step!r} has no state. Add with_state(state).")
    if not callable(settings.state):
        check_state(settings.state, step)
    check_batchnorm(step, where)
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
