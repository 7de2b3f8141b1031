"""Set up a real rank's device and groups, and run the loop on them."""

import contextlib
import datetime
import os
from typing import Any

import attrs
import torch
import torch.distributed as dist

from ddpfn.comm import shared_memory
from ddpfn.comm.distributed import DistributedGroup, hang_up, polite_threads
from ddpfn.comm.group import Group
from ddpfn.core import context
from ddpfn.core.step import Step
from ddpfn.launch.watchdog import Watchdog
from ddpfn.run.loop import Host, Loop
from ddpfn.run.plan import Mesh
from ddpfn.run.result import Result
from ddpfn.util import cores, torch_private


@attrs.frozen
class Options:
    size: int
    #: Without an index, each rank has a device of its own.
    device: torch.device
    backend: str
    timeout: float
    #: Whether a launcher has started the ranks.
    joined: bool

    @property
    def limit(self) -> datetime.timedelta:
        """For torch's own waits, connecting among them, which a very short limit would fail."""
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
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f'run_distributed: {device} is not supported. Pass device="cpu".')
    own = device.index is None
    if device.type == "cuda" and (found := torch.cuda.device_count()) < (
        needed := here if own else device.index + 1
    ):
        raise ValueError(
            f"run_distributed: {needed} CUDA devices are needed, and there are {found}. Lower the "
            'world size, share one with device="cuda:0", or pass device="cpu".'
        )
    allowed = ["shm", "gloo"] if device.type == "cpu" else ["nccl", "gloo"][not own and here > 1 :]
    if backend is not None and backend not in allowed:
        raise ValueError(
            f"run_distributed: backend must be {' or '.join(map(repr, allowed))} on {device}, "
            f"got {backend!r}."
        )
    return Options(size, device, backend or allowed[0], timeout, joined)


def _group(host: Any, device: Any, options: Options, stack: contextlib.ExitStack) -> Group:
    if host.size() == 1:
        return Group()
    base = DistributedGroup(host, device, options.timeout)
    if options.backend != "shm":
        return base
    group = shared_memory.upgrade(
        base, spin=options.size * torch.get_num_threads() <= cores.available()
    )
    stack.callback(group.close)
    return group


def own_gloo(ranks: list[list[int]], options: Options, stack: contextlib.ExitStack) -> Any:
    """A gloo group for this rank's list, apart from the traffic of the user's own groups."""
    with polite_threads():
        mine, _ = dist.new_subgroups_by_enumeration(ranks, options.limit, "gloo")
    stack.callback(dist.destroy_process_group, mine)
    # A script may catch the error and live on, while the others wait for this rank.
    stack.push(lambda failed, *_: hang_up(mine) if failed else None)
    return mine


def _on_mesh(mesh: Mesh, run: context.Run, options: Options, stack: contextlib.ExitStack) -> None:
    with polite_threads():
        made = mesh.make()
    if isinstance(made, dist.ProcessGroup):
        run.process_group = made
    elif hasattr(made, "get_group") and (mesh.dim is not None or made.ndim == 1):
        run.process_group = made.get_group(mesh.dim)
        names = made.mesh_dim_names
        name = names[mesh.dim] if names and isinstance(mesh.dim, int) else mesh.dim
        run.data_mesh = made if made.ndim == 1 else made[name] if names else None
    else:
        raise TypeError(
            "with_mesh: the function must return a process group, or a DeviceMesh with the name "
            f"of its data dimension given to with_mesh, but returned {made!r}."
        )
    if (shard := mesh.shard) is not None:
        run.parallelize = lambda model: shard(model, made)
    lists = run.world.gather_objects(
        "with_mesh", tuple(dist.get_process_group_ranks(run.process_group))
    )
    if len(set(map(len, lists))) > 1:
        raise ValueError(
            f"with_mesh: the data groups must be of one size, got {sorted(set(lists))}."
        )
    host = own_gloo([list(ranks) for ranks in sorted(set(lists))], options, stack)
    run.group = _group(host, run.process_group, options, stack)


def run_rank(
    step: Step,
    options: Options,
    device: torch.device,
    messages: Any,
    watchdog: Watchdog,
    host: Host,
    stack: contextlib.ExitStack,
) -> Result | None:
    """`messages` is a gloo group of all ranks. `stack` closes what is opened here."""
    world = _group(messages, dist.group.WORLD, options, stack)
    run = context.Run(True, world, device=device, separate=options.joined)
    run.wait_for_all = watchdog.wait_for_all
    stack.enter_context(torch_private.gloo_timeouts(options.limit))
    if mesh := step.get("with_mesh"):
        _on_mesh(mesh, run, options, stack)
    watchdog.groups = [run.group, run.world]

    def loop(one: context.Run) -> Result | None:
        watchdog.stepping = one.world
        return Loop(step, one, host).run()

    virtual = step.get("with_virtual_ranks")
    return virtual.spread(run, loop) if virtual else loop(run)
