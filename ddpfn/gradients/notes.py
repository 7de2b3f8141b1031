"""What ranks tell each other during a pass."""

import functools
import operator
import pickle
from typing import Any, NamedTuple

from ddpfn.comm.group import Group, name_ranks
from ddpfn.gradients.loss import Kind
from ddpfn.gradients.rules import Key, Rule
from ddpfn.gradients.tally import Tallies, Tally, add_to


class Note(NamedTuple):
    """One rank's account of its slices so far, or the total of all the ranks' accounts."""

    kind: int
    #: The rank's slices and rows, and the rows that its loss function has been given so far.
    slices: int
    rows: int
    seen: int
    tallies: Tallies
    layouts: set[frozenset[Key]]
    #: What must be equal on all ranks for a backward to be safe.
    footprint: int
    #: Bit sets: the parameters that it used, the buffers that it changed, and the flags below.
    used: int
    changed: int
    flags: int

    def packed(self) -> bytes:
        # As plain tuples, which pickle several times faster than named ones.
        tallies = {key: (*map(int, t.rules), None, *t[1:]) for key, t in self.tallies.items()}
        return pickle.dumps((*self[:4], tallies, *self[5:]))


class Notes(list[Note]):
    """Every rank's note."""

    @functools.cached_property
    def total(self) -> Note:
        """It refuses ranks whose losses do not go together."""
        if len(self) == 1:
            return self[0]
        kinds, slices, rows, seen, tallies, layouts, footprints, *bits = zip(*self, strict=True)
        if len(set(kinds) - {Kind.NONE}) > 1:
            sides = {kind: f"{Kind(kind)} on rank {n}" for n, kind in enumerate(kinds) if kind}
            raise TypeError(mixed_kinds(*list(sides.values())[:2]))
        if odd := [rank for rank, mark in enumerate(footprints) if mark != footprints[0]]:
            raise RuntimeError(
                f"wrap_with: the loss on {name_ranks(odd)} uses other sharded parts of the model "
                "than on rank 0, which FSDP cannot reduce. Use them on every rank, or shard them "
                "as one."
            )
        together: Tallies = {}
        for key, tally in (pair for one in tallies for pair in one.items()):
            add_to(together, key, tally)
        sums = sum(slices), sum(rows), sum(seen), together, set().union(*layouts)
        return Note(max(kinds), *sums, 0, *(functools.reduce(operator.or_, one) for one in bits))


#: The rank is inside a collective of the loss, and needs every other rank to run a forward.
ASKS = 1
#: Part of its graph runs a backward of its own, so `used` may lack some parameters.
UNSURE = 2
#: Its loss has made a collective of ddpfn's; has called torch.distributed; is compiled.
GATHERS, DISTRIBUTED, COMPILED = 4, 8, 16
#: It has a slice that may have cut apart rows which belong together.
SPLITS_GROUPS = 32
#: It has skipped a trace that turned out to be needed, so the pass must be run again.
UNTRACED = 64


def exchanged(mine: Note, group: Group, call: str) -> Notes:
    """Every rank's note. A collective."""
    if group.size == 1:
        return Notes([mine])
    packed = mine.packed()
    group.record("control", len(packed))
    return _unpacked(*group.exchange(call, packed))


@functools.lru_cache(maxsize=8)  # Most steps bring the same notes as the one before.
def _unpacked(*messages: bytes) -> Notes:
    notes = Notes(Note._make(pickle.loads(message)) for message in messages)
    for note in notes:
        plain: dict[Key, Any] = note.tallies
        for key, fields in plain.items():
            end = fields.index(None)
            note.tallies[key] = Tally(frozenset(map(Rule, fields[:end])), *fields[end + 1 :])
    return notes


def mixed_kinds(first: str, second: str) -> str:
    return f"loss_fn returned {first} and {second}. Always return one kind; Mean(0, 0) is no loss."
