"""`run_distributed`."""

import functools
import numbers
import sys

import attrs
import torch

from ddpfn.core import context
from ddpfn.core.step import StepFn, as_step
from ddpfn.launch import child, join, process
from ddpfn.launch.spawn import Unsendable, launch
from ddpfn.run import plan, world
from ddpfn.run.progress import Reporter
from ddpfn.run.result import Result
from ddpfn.util import checks, pickling, rng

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
) -> Result:
    """Run a step through its data on `world_size` processes.

    Under torchrun, or where a process group exists, it joins that world instead of starting one.
    A rank's exception is raised here, with the rank, the step and its traceback as notes.

    Args:
        step: A step with data, from `with_sharded_sampler` or `with_batches`.
        world_size: The number of ranks.
        device: `"cpu"`, `"cuda"` for a GPU each, or `"cuda:0"` to share one. By default the GPUs
            if there are any; too few of them is an error.
        timeout: The seconds that a rank waits for the others, or None for no limit. Start-up has
            at least 30 minutes.
        progress: Whether to show progress. By default it is shown, except under pytest.
        backend: `"shm"` (shared memory where possible, else gloo), `"gloo"` or `"nccl"`. By
            default the quickest for the device.
    """
    composed = as_step(step, _WHERE)
    size = checks.whole(_WHERE, "world_size", world_size)
    timeout = _FOR_EVER if timeout is None else timeout
    if not (isinstance(timeout, numbers.Real) and float(min(timeout, _FOR_EVER)) > 0):
        raise ValueError(
            f"{_WHERE}: timeout must be a number of seconds above 0, or None, got {timeout!r}."
        )
    timeout = float(min(timeout, _FOR_EVER))
    progress = None if progress is None else checks.flag(_WHERE, "progress", progress)
    plan.check(composed, size, _WHERE)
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
    if existing is None and sys.platform != "linux":
        raise NotImplementedError(
            f"{_WHERE} starts processes only on Linux. Use torchrun, or ddpfn.testing.simulate."
        )
    options = process.choose(size, existing is not None, device, backend, timeout)
    options = attrs.evolve(options, handles_sigterm=composed.settings.checkpoints is not None)
    job = functools.partial(world.run_rank, composed, rng.save())
    with Reporter(composed.settings, progress) as reporter:
        if options.joined:
            return join.join(job, options, reporter)
        try:
            return launch(job, options, reporter, reporter.write)
        except Unsendable as error:
            raise TypeError(
                f"{_WHERE}: the step cannot be sent to other processes, because "
                f"{pickling.culprit(composed)} ({error}). Create that object inside the function "
                "that uses it."
            ) from error.__cause__
