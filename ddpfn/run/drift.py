"""Keep the ranks' copies of the state equal, and notice when they are not."""

import hashlib
from typing import Any

from torch import Tensor

from ddpfn.comm.group import Group, name_ranks
from ddpfn.state import walks
from ddpfn.util import tree
from ddpfn.util.exceptions import Drift


def difference(value: Any, world: Group, path: str = "state") -> str | None:
    """Which leaf differs between ranks. A collective."""
    if world.size == 1:
        return None
    sums = {at: tree.fingerprint(leaf) for at, leaf in walks.replicated_leaves(value, path)}
    digest = hashlib.blake2b(repr(sorted(sums.items())).encode(), digest_size=8).digest()
    if len(set(world.exchange("comparing replicas", digest))) == 1:
        return None
    ranks = world.gather_objects("comparing replicas in full", sums)
    for at in (at for rank in ranks for at in rank):
        if odd := [n for n, rank in enumerate(ranks) if rank.get(at, -1) != ranks[0].get(at, -1)]:
            return f"{at} on {name_ranks(odd)} is not the same as on rank 0"
    return None


def check(value: Any, world: Group, step: int, path: str = "state") -> None:
    if problem := difference(value, world, path):
        raise Drift(
            f"Replicas differ after step {step}: {problem}. Every rank must make the same update: "
            "take gradients from ddpfn.grad, or pass them through ddpfn.all_sum, and keep one "
            "rank's rows and random numbers out of the state."
        )


def equalised(value: Any, world: Group) -> Any:
    """`value` with rank 0's tensors. Any other difference is an error."""
    if difference(value, world) is None:
        return value
    paths = sorted(at for at, _ in walks.replicated_leaves(value, "state"))
    if len(set(world.exchange("comparing the starting states", repr(paths).encode()))) == 1:

        def first(tensor: Tensor) -> Tensor:
            if tensor.is_meta:  # Every rank reads or makes the same values.
                return tensor
            rows = tensor.detach()[None][: int(world.rank == 0)]
            theirs = world.gather_rows("copying rank 0's starting state", rows)[0][0]
            return tensor.detach().clone().copy_(theirs).requires_grad_(tensor.requires_grad)

        value = walks.map_tensors(first, value)
    if problem := difference(value, world):
        raise Drift(f"with_state: ranks must start from one state, but {problem}.")
    return value
