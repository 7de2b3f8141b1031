"""Keep the ranks' copies of the state equal, and notice when they are not."""

import hashlib
import itertools
from collections.abc import Collection
from typing import Any

from torch import Tensor

from ddpfn.comm.group import Group, distinct, name_ranks
from ddpfn.state import optim, walks
from ddpfn.state.state import TrainState
from ddpfn.state.stepper import communicates_itself
from ddpfn.util import tree
from ddpfn.util.exceptions import Drift


def _differences(value: Any, world: Group, path: str) -> dict[str, list[int]]:
    """By the path of each leaf that differs, the ranks that have another than rank 0."""
    if world.size == 1:
        return {}
    sums = {at: tree.quick_checksum(leaf) for at, leaf in walks.replicated_leaves(value, path)}
    digest = hashlib.blake2b(repr(sorted(sums.items())).encode(), digest_size=8).digest()
    if len(set(world.exchange("comparing replicas", digest, distinct))) == 1:
        return {}
    ranks = world.gather_objects("comparing replicas in full", sums)
    odd = {
        at: [n for n, rank in enumerate(ranks) if rank.get(at, -1) != ranks[0].get(at, -1)]
        for at in dict.fromkeys(itertools.chain(*ranks))
    }
    return {at: found for at, found in odd.items() if found}


def _words(differences: dict[str, list[int]]) -> str:
    at, ranks = next(iter(differences.items()))
    return f"{at} on {name_ranks(ranks)} is not the same as on rank 0"


def difference(value: Any, world: Group, path: str = "state") -> str | None:
    """Which leaf differs between ranks. A collective."""
    return _words(found) if (found := _differences(value, world, path)) else None


def _dealing_optimizer(value: Any, path: str, differing: Collection[str]) -> str | None:
    """The name of an optimizer whose slots are all that differs, so that it has sent the rest."""
    if all(".opt_state[" in at for at in differing):
        for at, state in tree.leaves(value, path):
            for name in state.params if isinstance(state, TrainState) else ():
                slots = f"{at}.opt_state['slots'][{name!r}]"
                if any(one.startswith(slots) for one in differing):
                    template = walks.template_of(state)
                    kind = template.optimizer_of(name)
                    return None if kind in optim.KNOWN else kind.__name__
    return None


def check(value: Any, world: Group, step: int, path: str = "state") -> None:
    """A collective."""
    if not (found := _differences(value, world, path)):
        return
    if optimizer := _dealing_optimizer(value, path, found):
        raise Drift(f"{communicates_itself(optimizer)} After step {step}, {_words(found)}.")
    raise Drift(
        f"Replicas differ after step {step}: {_words(found)}. Every rank must make the same "
        "update: take gradients from ddpfn.grad, or pass them through ddpfn.all_sum, and keep one "
        "rank's rows and random numbers out of the state."
    )


def equalised(value: Any, world: Group) -> Any:
    """`value` with rank 0's tensors. Any other difference is an error. A collective."""
    if not (differing := _differences(value, world, "state")):
        return value
    leaves = dict(walks.replicated_leaves(value, "state"))
    if world.agree("comparing the starting states", sorted(leaves)):
        wanted = sorted(at for at in differing if isinstance(leaves[at], Tensor))
        firsts = {id(leaves[at]): _of_rank_0(leaves[at], world) for at in wanted}
        value = walks.map_tensors(lambda tensor: firsts.get(id(tensor), tensor), value)
    if problem := difference(value, world):
        raise Drift(
            f"Ranks must start from one state, but {problem}. Give each the same "
            "options and seed, and if you load a state, load it on every rank."
        )
    return value


def _of_rank_0(tensor: Tensor, world: Group) -> Tensor:
    if tensor.is_meta:  # Every rank reads or makes the same values.
        return tensor
    rows = tensor.detach()[None][: int(world.rank == 0)]
    theirs = world.gather_rows("copying rank 0's starting state", rows)[0][0]
    return tensor.detach().clone().copy_(theirs).requires_grad_(tensor.requires_grad)
