"""Keep a mostly frozen model's base out of its checkpoints, which then cost only what is trained.

A checkpoint names each unchanged frozen tensor by a label that holds its checksum. A resume takes
those tensors from the starting state. They are also stored once, beside the checkpoints, for
`load_weights`.
"""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from ddpfn.checkpoint import folder
from ddpfn.checkpoint.codec import Codec, Stored
from ddpfn.checkpoint.files import Files, opened
from ddpfn.comm.group import Group
from ddpfn.state import walks
from ddpfn.util import dtensor, rng, tree, unread

#: What a checkpoint gives as the file of such a tensor.
FILE = "frozen"


def label(name: str, tensor: Tensor) -> str:
    return f"{name} {tree.digest(unread.read(tensor)):x}"


def name_in(label: str) -> str:
    return label.rpartition(" ")[0]


def by_label(
    value: Any, names: Collection[str], world: Group, known: dict[Any, str]
) -> dict[str, Tensor]:
    """The parameters of these names in the states of `value`. The ranks share the reading.

    A label takes a copy to the host, so `known` keeps each by a checksum that does not.
    """
    states = [state for _, state in sorted(walks.states_by_path(value).items())]
    found = [(n, tensor) for state in states for n, tensor in state.params.items() if n in names]
    mine = {}
    for number, (name, tensor) in enumerate(found):
        whole = dtensor.whole(tensor)
        if number % world.size == world.rank:
            whole = unread.read(whole)
            key = name, whole.dtype, whole.shape, tree.quick_checksum(whole)
            mine[number] = known[key] = known.get(key) or label(name, whole)
    parts = world.gather_objects("labelling the frozen weights", mine)
    return {text: found[number][1] for part in parts for number, text in part.items()}


class Base:
    """The frozen weights of a run's starting state, if they are most of its weights."""

    def __init__(self, start: Any, world: Group) -> None:
        self._world, self._names = world, set[str]()
        self._known: dict[Any, str] = {}
        balance = 0
        for state in walks.states_in(start):
            self._names |= (frozen := walks.template_of(state).frozen())
            sizes = ((name, t.numel() * t.itemsize) for name, t in state.params.items())
            balance += sum(size if name in frozen else -size for name, size in sizes)
        self._names = self._names if balance > 0 else set()
        self._tensors = by_label(start, self._names, world, self._known) if self._names else {}
        self.labels = sorted(self._tensors)
        self.folder = f"frozen-{rng.mix(self.labels):014x}"

    def lookup(self, start: Any, labels: list[str]) -> dict[str, Tensor]:
        """The starting state's tensors, for a checkpoint that needs these `labels`."""
        thawed = set(map(name_in, labels)) - self._names
        return self._tensors | (by_label(start, thawed, self._world, {}) if thawed else {})

    def unchanged(self, value: Any) -> dict[int, Stored]:
        """By id, the tensors of `value` that a checkpoint need only name. A collective."""
        found: dict[int, Stored] = {}
        labels = set(self.labels)
        for _, state in sorted(walks.states_by_path(value).items()) if labels else ():
            now = by_label(state, self._names, self._world, self._known).items()
            found |= {id(tensor): Stored(FILE, text) for text, tensor in now if text in labels}
        return found

    def store(self, root: Path, finish: Callable[[Files, dict[str, bytes], Path], None]) -> None:
        """A collective."""
        files = Files(folder.draft(root), self._world.rank, self._world.size)
        files.deal(self._tensors, self._world)
        texts = {}
        if self._world.rank == 0:
            data = json.dumps(Codec(self._tensors).encode(self._tensors, files.place, FILE))
            texts = {"state.json": data.encode(), "history.jsonl": b""}
        finish(files, texts, root / self.folder)

    def let_go(self) -> None:
        self._tensors = {}


def stored(checkpoint: Path, data: Any, codec: Codec) -> dict[str, Tensor]:
    """By label, the tensors that were stored for a checkpoint, unread."""
    place = checkpoint.resolve().with_name(Path(data[FILE]["folder"]).name)
    folder.verify(place)
    return codec.decode(*opened(place))
