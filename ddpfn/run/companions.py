"""Objects with a `state_dict` that a step or a hook has captured, such as a teacher or an EMA.

They are part of the run, as in one process: saved, resumed, compared between ranks, and loaded into
the caller's objects at the end. Only the entries that have changed are, so a frozen teacher costs
no room.
"""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from ddpfn.comm.group import Group, name_ranks
from ddpfn.run import originals
from ddpfn.run.code import Code
from ddpfn.state.snapshot import Samples
from ddpfn.util import captured, dtensor, memo, subclasses, torch_private, tree, unread
from ddpfn.util.exceptions import Drift

#: By the name of a companion, some entries of its state.
Entries = dict[str, dict[Any, Any]]
#: A larger tensor is known by torch's count of writes, and by this many of its values.
_COMPARED = 1 << 16
#: A companion of no more bytes is copied before each step and hook, so that an error can undo it.
_SMALL = 1 << 20


class Companions:
    def __init__(self, code: Code, state: Any) -> None:
        in_step = {id(one) for _, one in code.holds(captured.Stateful, only_step=True)}
        self._objects: dict[str, Any] = {}
        for variable, one in code.holds(captured.Stateful):
            # The user's own model is one only if the step uses it, as a teacher.
            is_original = originals.is_original(one, state)
            is_unused = is_original and not (isinstance(one, nn.Module) and id(one) in in_step)
            # A stream's place is the data's to keep.
            if not (is_unused or isinstance(one, DataLoader | IterableDataset)):
                name = f"{variable or type(one).__name__} ({type(one).__name__})"
                while name in self._objects:
                    name += "'"
                with contextlib.suppress(Exception):  # Not every state can be had at any time.
                    if not any(map(dtensor.is_sharded, _tensors(_entries(one)))):
                        self._objects[name] = one
        self._in_step = [name for name, one in self._objects.items() if id(one) in in_step]
        self._first = {name: _marks(one) for name, one in self._objects.items()}
        self._versions = {name: _versions(one) for name, one in self._objects.items()}
        self._changed: dict[str, set[Any]] = collections.defaultdict(set)
        self._before: dict[str, Any] = {}

    def __bool__(self) -> bool:
        return bool(self._objects)

    @property
    def objects(self) -> list[Any]:
        return list(self._objects.values())

    @property
    def ids(self) -> set[int]:
        """Of what they keep. A module's plain attributes are no part of that."""
        parts = (_entries(o).values() if isinstance(o, nn.Module) else [o] for o in self.objects)
        return {id(part) for some in parts for part in some}

    def changes(self) -> Entries:
        """The entries that have ever been other than at the start."""
        found = {}
        for name, one in self._objects.items():
            first, versions = self._first[name], self._versions[name]
            changed = self._changed[name]
            changed |= {key for key, mark in _marks(one).items() if mark != first.get(key)}
            counted = (
                key for key, now in _versions(one).items() if _has_grown(versions.get(key), now)
            )
            changed.update(counted)
            if entries := {key: value for key, value in _entries(one).items() if key in changed}:
                found[name] = tree.map_tensors(lambda tensor: tensor.detach(), entries)
        return found

    def load(self, saved: Entries) -> list[str]:
        """Returns the names of those that nothing has captured any more."""
        lost = []
        for name, entries in saved.items():
            # A mended script may have renamed the variable.
            alike = [n for n in self._objects if n not in saved and _class_in(n) == _class_in(name)]
            if name not in self._objects and len(alike) != 1:
                lost.append(name)
                continue
            name = name if name in self._objects else alike[0]
            try:
                _load(self._objects[name], tree.map_tensors(unread.read, entries))
            except Exception as error:
                error.add_note(f"It came from loading what the run has changed in {name}.")
                raise
            self._changed[name].update(entries)
        return lost

    def check_start(self, world: Group) -> None:
        """Under a launcher each rank has built its own. A collective."""
        modules = (n for n in self._in_step if isinstance(self._objects[n], nn.Module))
        ranks = world.gather_objects("the captured modules", {n: self._first[n] for n in modules})
        for name, marks in ranks[0].items():
            if odd := [rank for rank, one in enumerate(ranks) if one.get(name, marks) != marks]:
                raise Drift(
                    f"The step has captured {name}, which has other values on {name_ranks(odd)} "
                    "than on rank 0. Seed torch before you build it, or load it from a file."
                )

    def check(self, world: Group, step: int) -> None:
        """A collective. One that only a hook has captured may be left to rank 0."""
        mine = {name: tree.map_leaves(_mark, one) for name, one in self.changes().items()}
        ranks = world.gather_objects("comparing the captured objects", mine)
        for name in dict.fromkeys(name for one in ranks for name in one):
            first = ranks[0].get(name)
            allowed = [first] if name in self._in_step else [first, None]
            if odd := [rank for rank, one in enumerate(ranks) if one.get(name) not in allowed]:
                raise Drift(
                    f"Replicas differ after step {step}: the run has changed {name}, and on "
                    f"{name_ranks(odd)} it is not the same as on rank 0. Change it alike on every "
                    "rank: from the state, or from totals that ddpfn.all_sum has made. To keep "
                    "rank 0's, add ddpfn.with_local_statistics()."
                )

    def remember(self, in_step: bool) -> None:
        """For `go_back`, before a step or the hooks."""
        self._before = {}
        for name in self._in_step if in_step else self._objects:
            entries = _entries(self._objects[name])
            tensors = _tensors(entries)
            if sum(t.numel() * t.itemsize for t in tensors) <= _SMALL:
                self._before[name] = tree.map_leaves(_copied, entries)
            else:
                self._before[name] = _outline(entries), Samples(tensors)

    def go_back(self) -> bool:
        """Undo what a failed step or hook has done to them, if that can be done."""
        for name, before in self._before.items():
            entries = _entries(one := self._objects[name])
            if isinstance(before, dict):
                if tree.map_leaves(_mark, before) != tree.map_leaves(_mark, entries):
                    _load(one, tree.map_leaves(_copied, before))
            elif before[0] != _outline(entries) or not before[1].match(_tensors(entries)):
                return False
        return True

    def forget(self) -> None:
        self._before = {}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For a test, which hands nothing back."""
        before = {n: tree.map_leaves(_copied, _entries(one)) for n, one in self._objects.items()}
        try:
            yield
        finally:
            for name in self.changes():
                _load(self._objects[name], before[name])


class Turns:
    """Ranks that are threads share the objects, and each would change them again.

    So between two collectives each rank starts from the same values, and the first rank's are kept.
    """

    def __init__(self, objects: list[Any]) -> None:
        self._objects, self._start = objects, self._noted(objects)
        self._first: list[memo.Change] = []

    @staticmethod
    def _noted(objects: list[Any]) -> memo.Memo:
        return memo.Memo((("", one) for one in objects), weights=True)

    def end_turn(self, is_first: bool, is_last: bool) -> None:
        changes = [one for one in self._start.changes() if one.is_state]
        for change in changes:
            change.put(change.before)
        self._first = changes if is_first else self._first
        if is_last and self._first:
            for change in self._first:
                change.put(change.now)
            self._start, self._first = self._noted(self._objects), []


def _class_in(name: str) -> str:
    return name.rstrip("'").rpartition(" ")[2]


def _entries(one: Any) -> dict[Any, Any]:
    """A module's own `state_dict` leaves out some buffers, and may run hooks of the user's."""
    if isinstance(one, nn.Module):
        return {**dict(one.named_parameters()), **dict(one.named_buffers())}
    return dict(state) if isinstance(state := one.state_dict(), Mapping) else {"": state}


def _load(one: Any, entries: dict[Any, Any]) -> None:
    if not isinstance(one, nn.Module):
        state = one.state_dict()
        one.load_state_dict({**state, **entries} if isinstance(state, Mapping) else entries[""])
        return
    live = _entries(one)
    for key, value in entries.items():
        if key not in live:  # A buffer that was None at first.
            owner, _, name = key.rpartition(".")
            torch_private.buffer_table(one.get_submodule(owner))[name] = value.clone()
        else:
            subclasses.point(live[key], unread.copy(value, live[key].device).detach())


def _tensors(value: Any) -> list[Tensor]:
    return [leaf.detach() for _, leaf in tree.leaves(value) if isinstance(leaf, Tensor)]


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return subclasses.copy(leaf, None)
    return leaf if callable(leaf) else copy.deepcopy(leaf)


def _outline(entries: dict[Any, Any]) -> list[Any]:
    """What shows a change without a wait for the device, other than one through `.data`."""
    leaves = (leaf for _, leaf in tree.leaves(entries))
    return [
        _version(leaf) if isinstance(leaf, Tensor) else tree.fingerprint(leaf) for leaf in leaves
    ]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


def _versions(one: Any) -> dict[Any, tuple[int, int]]:
    """For a module's large tensors, each one's identity and count of writes."""
    entries = _entries(one).items() if isinstance(one, nn.Module) else ()
    return {key: (id(t), _version(t)) for key, t in entries if t.numel() > _COMPARED}


def _has_grown(before: tuple[int, int] | None, now: tuple[int, int]) -> bool:
    return before is not None and before[0] == now[0] and before[1] < now[1]


def _marks(one: Any) -> dict[Any, Any]:
    return {key: tree.map_leaves(_mark, value) for key, value in _entries(one).items()}


def _mark(leaf: Any) -> int | None:
    return tree.glimpse(leaf, _COMPARED)
