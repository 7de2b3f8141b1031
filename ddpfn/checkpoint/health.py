"""Whether weights are finite, so that pruning can spare the last checkpoint whose weights are."""

import enum
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from ddpfn.checkpoint import folder, frozen
from ddpfn.checkpoint.codec import Codec, Stored
from ddpfn.checkpoint.files import opened
from ddpfn.state import state, walks
from ddpfn.util import subclasses, torch_private, tree, unread


class Health(enum.IntEnum):
    """From best to worst. Some models have an infinite weight on purpose, as a mask."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


def of_state(value: Any) -> Health:
    """For this rank's shards."""
    states = walks.states_in(value)
    params: Any = [one.params for one in states] if states else value
    return _of(leaf for _, leaf in tree.leaves(params))


def of_checkpoint(checkpoint: Path) -> Health:
    """A damaged one is no better than the worst."""
    try:
        folder.verify(checkpoint)
    except folder.Damaged:
        return Health.NAN
    data, from_files = opened(checkpoint)

    def get(file: str, key: str) -> Any:
        return Stored(file, key) if file == frozen.FILE else from_files(file, key)

    saved = Codec(None).decode(data["state"], get)
    return _of(leaf for _, leaf in tree.leaves(_params_in(saved) or saved))


def _params_in(node: Any) -> list[Any]:
    """A `TrainState` is decoded as a dict of its fields."""
    if isinstance(node, dict) and node.keys() == set(state.FIELDS):
        return [node["params"]]
    return [params for _, child in tree.children(node) or () for params in _params_in(child)]


def _of(leaves: Iterable[Any]) -> Health:
    health = Health.FINITE
    for tensor in (unread.read(leaf) for leaf in leaves if isinstance(leaf, Tensor)):
        for part in subclasses.parts(torch_private.shard_of(tensor)):
            # A sum is quicker and needs no memory, but may overflow where no value has.
            is_doubtful = part.itemsize > 1 and not part.is_sparse and not part.sum().isfinite()
            if is_doubtful and not part.isfinite().all():
                if part.isnan().any():
                    return Health.NAN
                health = Health.INFINITE
    return health
