"""Make a real rank's groups, and run a program on them."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist

from ddpfn import virtual
from ddpfn.comm import shared_memory
from ddpfn.comm.distributed import DistributedGroup, polite_threads
from ddpfn.comm.group import Group
from ddpfn.comm.shelf import Shelf
from ddpfn.core.context import Context, OnMesh, Run
from ddpfn.core.settings import Mesh, Settings
from ddpfn.launch.process import Process, own_gloo
from ddpfn.run.endings import Outcome
from ddpfn.run.start import Host
from ddpfn.util import cores, pickling, torch_private

#: What each rank runs: the built-in loop on a step, or a function of the user's.
Program = Callable[[Run, Host], Outcome]


def run_rank(
    program: Program,
    settings: Settings,
    random: tuple[Any, ...],
    return_state: bool,
    heard: bool,
    process: Process,
) -> Outcome:
    """Of `settings`, it reads only how the ranks are laid out."""
    options, watchdog = process.options, process.watchdog
    world = _group(process.messages, dist.group.WORLD, process)
    process.stack.enter_context(torch_private.gloo_timeouts(options.limit))
    group, mesh = _on_mesh(settings.mesh, world, process) if settings.mesh else (world, None)
    watchdog.groups = [group, world]
    run = Run(
        True,
        group,
        world,
        process.device,
        options.joined,
        mesh,
        watchdog.wait_for_all,
        watchdog.board,
    )

    def shelf(size: int) -> Shelf | None:
        return None if settings.virtual else process.shelf(world, size)

    tell = process.tell if heard else None
    sends, shelves = not options.joined or options.size > 1, shelf if return_state else None
    host = Host(tell, random, process.stops, sends_result=sends, shelf=shelves)
    host = attrs.evolve(host, is_virtual=settings.virtual is not None)
    if not options.joined:  # The state then lies in a file that the ranks share.
        host = attrs.evolve(host, fresh=True, let_go=pickling.let_go)

    def loop(one: Run) -> Outcome:
        watchdog.stepping = one.world
        return program(one, host)

    return virtual.run_hosted(settings.virtual, run, loop) if settings.virtual else loop(run)


def _group(for_messages: Any, for_device: Any, process: Process) -> Group:
    options = process.options
    if for_messages.size() == 1:
        return Group()
    base = DistributedGroup(for_messages, for_device, options.timeout)
    if options.backend != "shm":
        base.connect(process.device)
        return base
    spin = options.size * torch.get_num_threads() <= cores.available()
    group = shared_memory.upgrade(base, spin)
    process.stack.callback(group.close)
    return group


def _on_mesh(mesh: Mesh, world: Group, process: Process) -> tuple[Group, OnMesh]:
    with polite_threads(), Context(run=Run(device=process.device)):
        made = mesh.make()
    if isinstance(made, dist.ProcessGroup):
        data_group, data_mesh = made, None
    elif hasattr(made, "get_group") and (mesh.dim is not None or made.ndim == 1):
        data_group, names = made.get_group(mesh.dim), made.mesh_dim_names
        name = names[mesh.dim] if names and isinstance(mesh.dim, int) else mesh.dim
        data_mesh = made if made.ndim == 1 else made[name] if names else None
    else:
        raise TypeError(
            "with_mesh: the function must return a process group, or a DeviceMesh with the name "
            f"of its data dimension given to with_mesh, but returned {made!r}."
        )
    mine = tuple(dist.get_process_group_ranks(data_group))
    lists = sorted(set(world.gather_objects("with_mesh", mine)))
    if len(set(map(len, lists))) > 1:
        raise ValueError(f"with_mesh: the data groups must be of one size, got {lists}.")
    messages = own_gloo(list(map(list, lists)), process.options, process.stack)
    shard = None if (users := mesh.shard) is None else lambda model: users(model, made)
    on_mesh = OnMesh(data_group, data_mesh, shard)
    return _group(messages, data_group, process), on_mesh
