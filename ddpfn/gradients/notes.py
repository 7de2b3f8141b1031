"""What ranks tell each other during a pass."""

import enum
import functools
import itertools
import operator
import pickle
from typing import Any, NamedTuple

from ddpfn.comm.group import Group, name_ranks
from ddpfn.loss.output import Kind
from ddpfn.loss.rules import Key, Rule
from ddpfn.loss.tally import Tallies, Tally, add_to

# Parts of a pass's form: its ranks differ in their widths, or in their fields; its rows were dealt.
_RAGGED, OTHER_FIELDS, REORDERED = -1, -3, -4


class Saw(enum.StrEnum):
    """What a rank has met in a pass, beyond the ordinary."""

    #: It is inside a collective of the loss, and needs every other rank to run a forward.
    NEED_FOR_STAND_INS = enum.auto()
    #: Part of its graph runs a backward of its own, so `used` may lack some parameters.
    HIDDEN_BACKWARD = enum.auto()
    #: The loss has called `all_gather` or `all_sum`.
    COLLECTIVE = enum.auto()
    #: The plan is Whole, whose gathers make collectives in backward.
    SPLIT_CALLS = enum.auto()
    TORCH_DISTRIBUTED = enum.auto()
    COMPILED_LOSS = enum.auto()
    #: A loss that was not traced, and that the shortcut could not read.
    MISSED_SHORTCUT = enum.auto()
    #: A loss that was not traced, and that has called other functions than it used to.
    OTHER_CALLS = enum.auto()
    #: Its rows were dealt, and it has a metric that cannot be put back in the dataset's order.
    METRIC_IN_ORDER = enum.auto()
    #: `lengths` have chosen its rows, and the step has changed them in a way that no audit sees.
    CHANGED_BATCH = enum.auto()


class Note(NamedTuple):
    """One rank's account of its slices so far, or the total of all the ranks' accounts."""

    kind: int
    #: The rank's slices and rows, and the rows that its loss function has been given so far.
    slices: int
    rows: int
    rows_run: int
    tallies: Tallies
    #: For each slice, the keys of its terms.
    layouts: set[frozenset[Key]]
    #: For each rank that has run a backward before the count, what it has divided each term by.
    estimates: tuple[dict[Key, float], ...]
    #: What its traced calls of the loss have done: see `loss/form.py`.
    form: frozenset[int]
    #: Hashes of the shape of a row and of its fields, if the rank has collated its own.
    widths: tuple[int, int] | None
    #: What must be equal on all ranks for a backward to be safe.
    footprint: int
    #: The parameters that it used and the buffers that it changed, with one bit for each.
    used: int
    changed: int
    saw: frozenset[str]

    def packed(self) -> bytes:
        # As plain tuples, which pickle several times faster than named ones.
        tallies = {key: (*map(int, t.rules), None, *t[1:]) for key, t in self.tallies.items()}
        saw = frozenset(map(str, self.saw))
        return pickle.dumps((*self[:4], tallies, *self[5:-1], saw))


class Notes(list[Note]):
    """Every rank's note."""

    @functools.cached_property
    def total(self) -> Note:
        """It refuses ranks whose losses do not go together."""
        if len(self) == 1:
            return self[0]
        kinds, slices, rows, run, tallies, layouts, estimates, forms, widths, footprints, *sets = (
            zip(*self, strict=True)
        )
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
        sums = sum(slices), sum(rows), sum(run), together, set().union(*layouts)
        all_estimates = tuple(itertools.chain(*estimates))
        kinds_of_row = zip(
            (_RAGGED, OTHER_FIELDS), zip(*filter(None, widths), strict=True), strict=False
        )
        form = frozenset(mark for mark, found in kinds_of_row if len(set(found)) > 1).union(*forms)
        unions = (functools.reduce(operator.or_, one) for one in sets)
        return Note(max(kinds), *sums, all_estimates, form, None, 0, *unions)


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
