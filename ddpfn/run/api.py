"""`on_ranks`, and `run_distributed`, which is the built-in loop on the same ranks."""

import functools
import numbers
import os
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import torch

from ddpfn.core import context
from ddpfn.core.context import NO_SETTINGS
from ddpfn.core.settings import Settings
from ddpfn.launch import child, join
from ddpfn.launch.ending import Ending
from ddpfn.launch.options import Options, choose
from ddpfn.launch.spawn import Unsendable, launch
from ddpfn.run import endings, loop, own_loop, preflight, world
from ddpfn.run.progress import Reporter, is_shown
from ddpfn.run.result import Result
from ddpfn.step import Step, StepFn, as_step
from ddpfn.util import arguments, pickling, rng

T = TypeVar("T")
# 30 years. torch counts deadlines in nanoseconds, which overflow from about eight times this.
_FOR_EVER = 1e9


def on_ranks(
    fn: Callable[[], T],
    world_size: int,
    *,
    device: str | torch.device | None = None,
    timeout: float | None = 600,
    progress: bool | None = None,
    backend: str | None = None,
) -> T:
    """Call `fn()` on `world_size` processes, for a loop of your own, and return rank 0's value.

    Inside it, calling a step is one update on the global batch, of which each rank passes its own
    rows. Every rank must make the same calls. The ranks are launched, or joined, and report their
    errors as those of `run_distributed` do, which also describes the options.

    Args:
        fn: It starts in your random state. The states and tensors that it returns arrive whole and
            on the CPU.
        world_size: The number of ranks.
        progress: Whether to say when a loss needs a plan that costs more.
    """
    preflight.check_function(fn, "on_ranks")
    options = _options("on_ranks", world_size, device, timeout, backend)
    program = functools.partial(own_loop.run_function, fn, is_shown("on_ranks", progress))
    with Reporter(NO_SETTINGS, shown=False) as reporter, Ending(saves=False) as ending:
        outcome = _on_processes(program, NO_SETTINGS, options, reporter, ending, fn)
        return endings.value_of(outcome, ending, fn)


def run_distributed(
    step: StepFn,
    world_size: int,
    *,
    device: str | torch.device | None = None,
    timeout: float | None = 600,
    progress: bool | None = None,
    backend: str | None = None,
    return_state: bool = True,
) -> Result:
    """Run a step through its data on `world_size` processes.

    Under torchrun, or where a process group exists, it joins that world instead of starting one.
    A rank's exception is raised here, with the rank, the step and its traceback as notes. An
    error that leaves a sound state has the run so far as its attribute `result`.

    Args:
        step: A step with data, from `with_sharded_sampler` or `with_batches`.
        world_size: The number of ranks.
        device: `"cpu"`, a type such as `"cuda"` or `"xpu"` for a device each, or `"cuda:0"` to
            share one. By default the machine's accelerators, if it has any; too few is an error.
        timeout: The seconds that a rank waits for the others, or None for no limit. Start-up has
            at least 30 minutes.
        progress: Whether to show progress. By default it is shown, except under pytest.
        backend: `"gloo"` for any device, `"shm"` (shared memory where possible, else gloo) for the
            CPU, or a device's own, such as `"nccl"`. By default the quickest for the device.
        return_state: Whether to gather the last and best states. A model that is too large for
            the host's memory leaves them in its checkpoints.
    """
    where = "run_distributed"
    composed, shown = as_step(step, where), is_shown(where, progress)
    preflight.check(composed, arguments.whole(where, "world_size", world_size), where)
    if not arguments.flag(where, "return_state", return_state):
        preflight.check_work_is_kept(composed, where)
    settings, program = composed.settings, functools.partial(loop.train, composed)
    saves = settings.checkpoints is not None
    options = _options(where, world_size, device, timeout, backend)
    options = attrs.evolve(options, handles_sigterm=saves)
    with Reporter(settings, shown) as reporter, Ending(saves) as ending:
        outcome = _on_processes(
            program, settings, options, reporter, ending, composed, return_state
        )
        return endings.concluded(outcome, ending, composed)


def _options(where: str, world_size: int, device: Any, timeout: Any, backend: Any) -> Options:
    size = arguments.whole(where, "world_size", world_size)
    seconds = _FOR_EVER if timeout is None else timeout
    if not (isinstance(seconds, numbers.Real) and float(seconds) > 0):
        raise ValueError(
            f"{where}: timeout must be a number of seconds above 0, or None, got {timeout!r}."
        )
    if child.inside or context.current().run.active:
        raise RuntimeError(
            f"{where} was called inside a rank. If a module that the step comes from calls it "
            'when imported, put that call under `if __name__ == "__main__":`. To evaluate during '
            "training, use with_validation."
        )
    existing = join.size()
    if existing not in (None, size):
        raise ValueError(
            f"{where}: world_size is {size}, but this process is one of {existing} that a "
            'launcher started. Make them agree, as with int(os.environ.get("WORLD_SIZE", 2)).'
        )
    if existing is None and not hasattr(os, "fork"):
        raise NotImplementedError(
            f"{where} cannot start processes on Windows. Use ddpfn.testing.simulate, or WSL."
        )
    if existing is None:
        join.warn_of_copies(where, size)
    return choose(
        where, size, existing is not None, device, backend, min(float(seconds), _FOR_EVER)
    )


def _on_processes(
    program: world.Program,
    settings: Settings,
    options: Options,
    reporter: Reporter,
    ending: Ending,
    given: Any,
    return_state: bool = True,
) -> endings.Outcome:
    """`given` is the step or the function that `program` runs."""
    job = functools.partial(
        world.run_rank, program, settings, rng.save(), return_state, reporter.listens
    )
    if options.joined:
        return join.join(job, options, reporter, ending)
    try:
        return launch(job, options, reporter, reporter.write, ending)
    except Unsendable as error:
        raise TypeError(
            f"{options.where}: the {'step' if isinstance(given, Step) else 'function'} cannot be "
            f"sent to other processes, because {pickling.culprit(given)} ({error}). Create that "
            "object inside the function that uses it."
        ) from error.__cause__
