"""Give each rank that a launcher has started a device of its own, or say why it cannot have one."""

import collections
import json
import os
import socket
from typing import Any

import torch
import torch.distributed as dist

from ddpfn.comm.group import name_ranks
from ddpfn.launch.options import Options
from ddpfn.util import devices


def take(store: Any, rank: int, options: Options) -> tuple[torch.device, Options]:
    """Claim this rank's device, and settle the backend. A collective."""
    if options.kind == "cpu":
        return devices.CPU, options
    mine = _view(options.module), _wish(options), options.module.device_count()
    store.set(f"seat/{rank}", json.dumps(mine))
    table = map(json.loads, store.multi_get([f"seat/{n}" for n in range(options.size)]))
    seen: collections.Counter[str] = collections.Counter()
    seats: dict[tuple[str, int], list[int]] = {}
    for number, (view, wish, count) in enumerate(table):
        # A scheduler that shows each rank only its own device still numbers the ranks of a host.
        index = seen[view] if wish is None or (count == 1 and options.index is None) else wish
        seen[view] += 1
        options.check_there_are(index + 1, count)
        seats.setdefault((view, index), []).append(number)
    crowd = max(seats.values(), key=len)
    if len(crowd) > 1 and options.index is None:
        raise ValueError(
            f"{options.where}: {name_ranks(crowd)} would all take the same {options.kind} device. "
            f'Give each a LOCAL_RANK of its own, or share one with device="{options.kind}:0".'
        )
    index = next(index for (_, index), ranks in seats.items() if rank in ranks)
    return options.claim_device(index), options.with_backend(shared=len(crowd) > 1)


def _view(module: Any) -> str:
    """Equal for the processes to which an index means the same device."""
    properties = getattr(module, "get_device_properties", lambda _: None)(0)
    shown = sorted(pair for pair in os.environ.items() if "VISIBLE_DEVICES" in pair[0])
    return f"{socket.gethostname()} {getattr(properties, 'uuid', shown)}"


def _wish(options: Options) -> int | None:
    if options.index is not None:
        return options.index
    # A launcher that made the group may have chosen a device too.
    if dist.is_initialized() and (current := devices.current_index(options.module)):
        return current
    return int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
