"""`run_distributed`."""

import functools
import numbers
import os

import attrs
import torch

from ddpfn.core import context
from ddpfn.launch import child, join
from ddpfn.launch.ending import Ending
from ddpfn.launch.options import choose
from ddpfn.launch.spawn import Unsendable, launch
from ddpfn.run import endings, preflight, world
from ddpfn.run.progress import Reporter
from ddpfn.run.result import Result
from ddpfn.step import StepFn, as_step
from ddpfn.util import arguments, pickling, rng

_WHERE = "run_distributed"
# 30 years. torch counts deadlines in nanoseconds, which overflow from about eight times this.
_FOR_EVER = 1e9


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
    composed = as_step(step, _WHERE)
    size = arguments.whole(_WHERE, "world_size", world_size)
    timeout = _FOR_EVER if timeout is None else timeout
    if not (isinstance(timeout, numbers.Real) and float(min(timeout, _FOR_EVER)) > 0):
        raise ValueError(
            f"{_WHERE}: timeout must be a number of seconds above 0, or None, got {timeout!r}."
        )
    timeout = float(min(timeout, _FOR_EVER))
    progress = None if progress is None else arguments.flag(_WHERE, "progress", progress)
    preflight.check(composed, size, _WHERE)
    if not arguments.flag(_WHERE, "return_state", return_state):
        preflight.check_work_is_kept(composed, _WHERE)
    if child.inside or context.current().run.active:
        raise RuntimeError(
            f"{_WHERE} was called inside a rank. If a module that the step comes from calls it "
            'when imported, put that call under `if __name__ == "__main__":`. To evaluate during '
            "training, use with_validation."
        )
    existing = join.size()
    if existing not in (None, size):
        raise ValueError(
            f"{_WHERE}: world_size is {size}, but this process is one of {existing} that a "
            'launcher started. Make them agree, as with int(os.environ.get("WORLD_SIZE", 2)).'
        )
    if existing is None and not hasattr(os, "fork"):
        raise NotImplementedError(
            f"{_WHERE} cannot start processes on Windows. Use ddpfn.testing.simulate, or WSL."
        )
    if existing is None:
        join.warn_of_copies(size)
    options = choose(size, existing is not None, device, backend, timeout)
    saves = composed.settings.checkpoints is not None
    options = attrs.evolve(options, handles_sigterm=saves)
    with Reporter(composed.settings, progress) as reporter, Ending(saves) as ending:
        job = functools.partial(
            world.run_rank, composed, rng.save(), return_state, reporter.listens
        )
        try:
            if options.joined:
                outcome = join.join(job, options, reporter, ending)
            else:
                outcome = launch(job, options, reporter, reporter.write, ending)
        except Unsendable as error:
            raise TypeError(
                f"{_WHERE}: the step cannot be sent to other processes, because "
                f"{pickling.culprit(composed)} ({error}). Create that object inside the function "
                "that uses it."
            ) from error.__cause__
        return endings.concluded(outcome, ending, composed)
