"""What a launch is asked for, and what the function that it runs is given."""

import contextlib
import datetime
import os
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist

from ddpfn.comm.distributed import hang_up, polite_threads
from ddpfn.launch.watchdog import Watchdog

#: For each type of device, its backends, the default first.
_BACKENDS = {"cpu": ["shm", "gloo"], "cuda": ["nccl", "gloo"]}


class Preempted(BaseException):
    """Raised by a function that has seen SIGTERM and is ready to go."""


@attrs.frozen
class Options:
    size: int
    #: Without an index, each rank has a device of its own.
    device: torch.device
    backend: str
    timeout: float
    #: Whether a launcher has started the ranks.
    joined: bool
    #: The function watches for SIGTERM, which must then not end its process.
    handles_sigterm: bool = False

    @property
    def limit(self) -> datetime.timedelta:
        """The timeout for torch's own waits. They include connecting, which needs a few seconds."""
        return datetime.timedelta(seconds=max(self.timeout, 3))

    @property
    def torch_backend(self) -> str:
        return "cpu:gloo,cuda:nccl" if self.backend == "nccl" else "gloo"

    def claim_device(self, local_rank: int) -> torch.device:
        if self.device.type == "cpu":
            return torch.device("cpu")
        device = torch.device(
            "cuda", local_rank if self.device.index is None else self.device.index
        )
        torch.cuda.set_device(device)
        return device


def choose(size: int, joined: bool, device: Any, backend: str | None, timeout: float) -> Options:
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if joined else size
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu" and torch.accelerator.is_available():
            device = torch.accelerator.current_accelerator()
    device = torch.device(device)
    if device.type not in _BACKENDS:
        raise ValueError(f'run_distributed: {device} is not supported. Pass device="cpu".')
    own = device.index is None
    if device.type == "cuda" and (found := torch.cuda.device_count()) < (
        needed := here if own else device.index + 1
    ):
        raise ValueError(
            f"run_distributed: {needed} CUDA devices are needed, and there are {found}. Lower the "
            'world size, share one with device="cuda:0", or pass device="cpu".'
        )
    allowed = _BACKENDS[device.type]
    if not own and here > 1:  # NCCL refuses two ranks on one device.
        allowed = [name for name in allowed if name != "nccl"]
    if backend is not None and backend not in allowed:
        raise ValueError(
            f"run_distributed: backend must be {' or '.join(map(repr, allowed))} on {device}, "
            f"got {backend!r}."
        )
    return Options(size, device, backend or allowed[0], timeout, joined)


@attrs.frozen(eq=False)
class Process:
    """One rank, with its device claimed and torch's default process group made."""

    options: Options
    device: torch.device
    #: A gloo group of all ranks.
    messages: Any
    watchdog: Watchdog
    #: Sends a value to the caller's `on_message`.
    tell: Callable[[Any], object]
    terminated: Callable[[], bool]
    #: It closes what the function opens, once the other ranks can no longer be waiting for it.
    stack: contextlib.ExitStack


def own_gloo(ranks: list[list[int]], options: Options, stack: contextlib.ExitStack) -> Any:
    """A gloo group for this rank's list, apart from the traffic of the user's own groups."""
    with polite_threads():
        mine, _ = dist.new_subgroups_by_enumeration(ranks, options.limit, "gloo")
    stack.callback(dist.destroy_process_group, mine)
    # A script may catch the error and live on, while the others wait for this rank.
    stack.push(lambda failed, *_: hang_up(mine) if failed else None)
    return mine
