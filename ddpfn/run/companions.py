"""Objects with a `state_dict` that a step or a hook has captured, such as a teacher or an EMA.

They are part of the run, as in one process: saved, resumed, compared between ranks, and loaded into
the caller's objects at the end. Only the entries that have changed are, so a frozen teacher costs
no room.
"""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from ddpfn.comm.group import Group, name_ranks
from ddpfn.core.settings import Settings
from ddpfn.run import entries, originals
from ddpfn.run.code import Code
from ddpfn.state.snapshot import Samples
from ddpfn.util import captured, dtensor, pickling, subclasses, tree, unread
from ddpfn.util.exceptions import Drift

#: By the name of a companion, some entries of its state.
Entries = dict[str, dict[Any, Any]]
#: So that an error can undo a change, a companion is copied beforehand. These are the bytes that
#: that may take at every step, and before hooks, for each step since the last copy.
_SMALL, _BEFORE_HOOKS = 1 << 20, 16 << 20


class Companions:
    def __init__(self, code: Code, state: Any) -> None:
        used = {id(one) for _, one in code.used_in_step(captured.Stateful)}
        own = [one for one in originals.held_by(code, state) if isinstance(one, nn.Module)]
        # The user's own model is one only if the step uses it, as a teacher.
        self._left_out = entries.memory([entries.read(one) for one in own if id(one) not in used])
        self._objects = _named(_found(code, state, used, self._left_out))
        self._in_step = [name for name, one in self._objects.items() if id(one) in used]
        first = {name: self._read(name) for name in self._objects}
        users = entries.memory(list(map(entries.read, own)))
        #: Those that must be equal on all ranks. A loss may hold its own model just for its config.
        self._strict = [n for n in self._in_step if users.isdisjoint(entries.memory(first[n]))]
        self._first = {name: entries.marks(one) for name, one in first.items()}
        #: The marks of the tensors that a resume has loaded.
        self._loaded: dict[str, Any] = collections.defaultdict(dict)
        self._sizes = {name: entries.size(one) for name, one in first.items()}
        self._versions = {name: _versions(one) for name, one in self._objects.items()}
        self._changed: dict[str, set[Any]] = collections.defaultdict(set)
        self._before: dict[str, Any] = {}
        self._copied_at: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self._objects)

    @property
    def objects(self) -> list[Any]:
        return list(self._objects.values())

    @property
    def memory(self) -> set[int]:
        """The addresses of the tensors that they keep, and of the user's own model."""
        return entries.memory(list(map(self._read, self._objects))) | self._left_out

    def _read(self, name: str) -> dict[Any, Any]:
        found = entries.read(self._objects[name])
        if not self._left_out:
            return found
        held = {key: entries.memory(value) for key, value in found.items()}
        return {key: found[key] for key, one in held.items() if not (one and one <= self._left_out)}

    def marks(self) -> dict[str, Any]:
        return {name: entries.marks(self._read(name)) for name in self._objects}

    def changes(self) -> Entries:
        """The entries that have ever been other than at the start."""
        found = {}
        for name, one in self._objects.items():
            now, first, changed = self._read(name), self._first[name], self._changed[name]
            changed |= {key for key, mark in entries.marks(now).items() if mark != first.get(key)}
            for key, (identity, count) in _versions(one).items():
                before = self._versions[name].get(key, (None, 0))
                changed |= {key} if before[0] == identity and before[1] < count else set()
            if some := {key: value for key, value in now.items() if key in changed}:
                found[name] = tree.map_tensors(lambda tensor: tensor.detach(), some)
                self._sizes[name] = entries.size(now)
        return found

    def to_hand_back(self) -> Entries:
        """What the caller's own objects lack, where the ranks have copies of them."""
        changes = tree.map_tensors(subclasses.on_host, self.changes())
        return {name: one for name, one in changes.items() if pickling.pickles(one)}

    def load(self, saved: Entries) -> list[str]:
        """Returns the names of those that nothing has captured any more."""
        lost = []
        for name, some in saved.items():
            # A mended script may have renamed the variable.
            alike = [n for n in self._objects if n not in saved and _class_in(n) == _class_in(name)]
            if name not in self._objects and not alike:
                lost.append(name)
                continue
            if name not in self._objects and (len(alike) > 1 or "#" in name):
                raise ValueError(
                    f"with_checkpoints: the saved run had captured {name}, and this one has "
                    f"{' and '.join(alike)}, so it is not clear which it is. Capture the same "
                    "objects under the same names as before, or use another folder."
                )
            name = name if name in self._objects else alike[0]
            try:
                entries.load(self._objects[name], tree.map_tensors(unread.read, some))
            except Exception as error:
                error.add_note(f"It came from loading what the run has changed in {name}.")
                raise
            self._changed[name].update(some)
            self._loaded[name] = entries.marks(self._read(name), only_tensors=True)
        return lost

    def check_start(self, world: Group) -> None:
        """Under a launcher each rank has built its own. A collective."""
        modules = (n for n in self._strict if isinstance(self._objects[n], nn.Module))
        ranks = world.gather_objects("the captured modules", {n: self._first[n] for n in modules})
        for name, marks in ranks[0].items():
            if odd := [rank for rank, one in enumerate(ranks) if one.get(name, marks) != marks]:
                raise Drift(
                    f"The step has captured {name}, which has other values on {name_ranks(odd)} "
                    "than on rank 0. Seed torch before you build it, or load it from a file."
                )

    def check(self, world: Group, step: int, settings: Settings) -> None:
        """A collective. One that only hooks use may be left to rank 0, and may hold a clock."""
        if not (self and settings.audit) or settings.local_statistics:
            return
        mine = {n: entries.marks(one, n not in self._strict) for n, one in self.changes().items()}
        mine = {
            name: {k: m for k, m in marks.items() if m and m != self._loaded[name].get(k)}
            for name, marks in mine.items()
        }
        ranks = world.gather_objects("comparing the captured objects", mine)
        for name in dict.fromkeys(name for one in ranks for name in one):
            first = ranks[0].get(name, {})
            allowed = [first] if name in self._strict else [first, {}]
            if odd := [rank for rank, one in enumerate(ranks) if one.get(name, {}) not in allowed]:
                raise Drift(
                    f"Replicas differ after step {step}: the run has changed {name}, and on "
                    f"{name_ranks(odd)} it is not the same as on rank 0. Change it alike on every "
                    "rank: from the state, or from totals that ddpfn.all_sum has made. To keep "
                    "rank 0's, add ddpfn.with_local_statistics()."
                )

    def remember(self, hooks_at: int | None) -> None:
        """For `go_back`: before a step, or before the user's hooks of step `hooks_at`."""
        self._before = {}
        for name in self._in_step if hooks_at is None else self._objects:
            now, size = self._read(name), self._sizes[name]
            if size <= _SMALL:
                self._before[name] = entries.copied(now, to_host=False)
            elif hooks_at is not None and self._is_worth_a_copy(name, now, hooks_at):
                self._before[name], self._copied_at[name] = (
                    entries.copied(now, to_host=True),
                    hooks_at,
                )
            else:
                self._before[name] = entries.outline(now), Samples(entries.tensors(now))

    def _is_worth_a_copy(self, name: str, now: dict[Any, Any], step: int) -> bool:
        if name not in self._copied_at:
            return True
        # On the host, a copy takes no longer than the hook that changes it.
        is_cheap = bool(self._changed[name]) and all(t.is_cpu for t in entries.tensors(now))
        return is_cheap or self._sizes[name] <= _BEFORE_HOOKS * (step - self._copied_at[name])

    def go_back(self) -> bool:
        """Undo what a failed step or hook has done to them, if that can be done."""
        for name, before in self._before.items():
            now = self._read(name)
            if isinstance(before, dict):
                old, new = (tree.map_leaves(tree.fingerprint, one) for one in (before, now))
                if changed := {key: before[key] for key in before if old[key] != new.get(key)}:
                    entries.load(self._objects[name], entries.copied(changed, to_host=False))
            elif before[0] != entries.outline(now) or not before[1].match(entries.tensors(now)):
                return False
        return True

    def forget(self) -> None:
        self._before = {}

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For a test, which hands nothing back."""
        before = {name: entries.copied(self._read(name), to_host=True) for name in self._objects}
        try:
            yield
        finally:
            for name in self.changes():
                entries.load(self._objects[name], before[name])


def _found(code: Code, state: Any, used: set[int], covered: set[int]) -> list[tuple[str, Any]]:
    """With the names of their variables. `covered` has the memory that needs no companion."""
    found, bare, covered = [], [], set(covered)
    for variable, one in code.holds(captured.Stateful, nn.Parameter):
        if isinstance(one, nn.Parameter):
            bare += [] if originals.is_original(one, state) else [one]
            continue
        is_unused = originals.is_original(one, state) and not (
            isinstance(one, nn.Module) and id(one) in used
        )
        # A stream's place is the data's to keep.
        if is_unused or isinstance(one, DataLoader | IterableDataset):
            continue
        held = entries.read(one)
        memory = entries.memory(held)
        is_inside_another = (
            isinstance(one, nn.Module) and memory and memory <= covered and id(one) not in used
        )
        if not (is_inside_another or any(map(dtensor.is_sharded, entries.tensors(held)))):
            found.append((variable, one))
            covered |= memory
    # A hook may hold only a list of an average's parameters.
    bare = [
        one for one in bare if not dtensor.is_sharded(one) and not entries.memory(one) <= covered
    ]
    return [*found, ("parameters", nn.ParameterList(bare))] if bare else found


def _named(found: list[tuple[str, Any]]) -> dict[str, Any]:
    alike = collections.defaultdict(list)
    for variable, one in found:
        alike[variable or type(one).__name__, type(one).__name__].append(one)
    return {
        f"{variable}{f' #{number} of {len(some)}' * (len(some) > 1)} ({kind})": one
        for (variable, kind), some in alike.items()
        for number, one in enumerate(some, 1)
    }


def _class_in(name: str) -> str:
    return name.rpartition(" ")[2]


def _versions(one: Any) -> dict[Any, tuple[int, int]]:
    """For a module's large tensors, each one's identity and count of writes."""
    named = (*one.named_parameters(), *one.named_buffers()) if isinstance(one, nn.Module) else ()
    return {key: (id(t), entries.version(t)) for key, t in named if t.numel() > entries.COMPARED}
