"""What the function that a launch runs is given."""

import contextlib
from collections.abc import Callable
from typing import Any

import attrs
import torch
import torch.distributed as dist

from ddpfn.comm.distributed import hang_up, polite_threads
from ddpfn.comm.group import Group
from ddpfn.comm.shelf import Shelf
from ddpfn.launch.ending import Stops
from ddpfn.launch.options import Options
from ddpfn.launch.watchdog import Watchdog


class Preempted(BaseException):
    """Raised by a function that has seen SIGTERM and is ready to go."""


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
    stops: Stops
    #: It closes what the function opens, once the other ranks can no longer be waiting for it.
    stack: contextlib.ExitStack
    #: From all ranks and a size, where to put the large tensors of the result. A collective.
    shelf: Callable[[Group, int], Shelf | None]


def own_gloo(ranks: list[list[int]], options: Options, stack: contextlib.ExitStack) -> Any:
    """A gloo group for this rank's list, apart from the traffic of the user's own groups."""
    with polite_threads():
        mine, _ = dist.new_subgroups_by_enumeration(ranks, options.limit, "gloo")
    stack.callback(dist.destroy_process_group, mine)
    # A script may catch the error and live on, while the others wait for this rank.
    stack.push(lambda failed, *_: hang_up(mine) if failed else None)
    return mine
