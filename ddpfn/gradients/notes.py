"""What ranks tell each other during a pass."""

import enum
import functools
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
    #: The loss has itself differentiated such a call, which gives it only this rank's rows.
    INNER_BACKWARD = enum.auto()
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


class Early(NamedTuple):
    """What a rank has assumed, in order to run its last backward before the count."""

    #: The loss's one denominator, and the number that stood for it.
    key: Key
    divisor: float
    #: The parameters whose gradients it has begun to sum.
    used: int


class Note(NamedTuple):
    """One rank's account of its slices so far, or the total of several ranks' accounts.

    A total is no larger than its parts, so what ranks send does not grow with their number.
    """

    #: Each kind of loss, and each `Engine.footprint`, with the first rank that has it.
    kinds: dict[int, int]
    footprints: dict[int, int]
    #: The slices and rows, and the rows that the loss function has been given so far.
    slices: int
    rows: int
    rows_run: int
    #: The rows that the sampler has put into the global batch, or 0 if that is not known.
    loaded: int
    #: The most and the fewest slices of a rank, and the first rank that has any.
    most_slices: int
    fewest_slices: int
    lender: int | None
    tallies: Tallies
    #: For each slice, the keys of its terms.
    layouts: set[frozenset[Key]]
    #: Where a rank has run a backward before the count: in what proportions it divided its terms.
    estimates: frozenset[tuple[tuple[Key, float], ...]]
    early: frozenset[Early]
    #: Some rank has its last backward still to run.
    backward_follows: bool
    #: What the traced calls of the loss have done: see `loss/form.py`.
    form: frozenset[int]
    #: Hashes of the shape of a row and of its fields, if the rank has collated its own.
    widths: tuple[int, int] | None
    #: The parameters that it used and the buffers that it changed, with one bit for each.
    used: int
    changed: int
    saw: frozenset[str]

    @property
    def kind(self) -> int:
        return max(self.kinds)

    def merged(self, later: "Note") -> "Note":
        tallies = dict(self.tallies)
        for key, tally in later.tallies.items():
            add_to(tallies, key, tally)
        pairs = zip((_RAGGED, OTHER_FIELDS), self.widths or (), later.widths or (), strict=False)
        return Note(
            kinds=later.kinds | self.kinds,
            footprints=later.footprints | self.footprints,
            slices=self.slices + later.slices,
            rows=self.rows + later.rows,
            rows_run=self.rows_run + later.rows_run,
            loaded=max(self.loaded, later.loaded),
            most_slices=max(self.most_slices, later.most_slices),
            fewest_slices=min(self.fewest_slices, later.fewest_slices),
            lender=later.lender if self.lender is None else self.lender,
            tallies={key: tally.shortened() for key, tally in tallies.items()},
            layouts=self.layouts | later.layouts,
            estimates=self.estimates | later.estimates,
            early=self.early | later.early,
            backward_follows=self.backward_follows or later.backward_follows,
            form=self.form.union(later.form, (mark for mark, a, b in pairs if a != b)),
            widths=self.widths or later.widths,
            used=self.used | later.used,
            changed=self.changed | later.changed,
            saw=self.saw | later.saw,
        )

    def packed(self) -> bytes:
        # As plain tuples, which pickle several times faster than named ones.
        tallies = {key: (*map(int, t.rules), None, *t[1:]) for key, t in self.tallies.items()}
        early, saw = frozenset(map(tuple, self.early)), frozenset(map(str, self.saw))
        plain: dict[str, Any] = {"tallies": tallies, "early": early, "saw": saw}
        return pickle.dumps(tuple(self._replace(**plain)))


def _unpacked(message: bytes) -> Note:
    note = Note._make(pickle.loads(message))
    plain: dict[Key, Any] = note.tallies
    for key, fields in plain.items():
        end = fields.index(None)
        note.tallies[key] = Tally(frozenset(map(Rule, fields[:end])), *fields[end + 1 :])
    return note._replace(early=frozenset(map(Early._make, note.early)))


@functools.lru_cache(maxsize=32)  # Most steps bring the same notes as the one before.
def _total(*messages: bytes) -> Note:
    return functools.reduce(Note.merged, map(_unpacked, messages))


def _as_one(messages: list[bytes], are_for_rank_0: bool) -> list[bytes]:
    return [_total(*messages).packed()]


def exchanged(mine: Note, group: Group, call: str) -> Note:
    """The total of all ranks' notes, unless their losses do not go together. A collective."""
    if group.size == 1:
        return mine
    packed = mine.packed()
    group.record("control", len(packed))
    total = _total(*group.exchange(call, packed, _as_one, amid_sums=True))
    if len(kinds := sorted((rank, kind) for kind, rank in total.kinds.items() if kind)) > 1:
        raise TypeError(mixed_kinds(*(f"{Kind(kind)} on rank {rank}" for rank, kind in kinds[:2])))
    if odd := sorted(total.footprints.values())[1:]:
        raise RuntimeError(
            f"wrap_with: the loss on {name_ranks(odd)} uses other sharded parts of the model "
            "than on rank 0, which FSDP cannot reduce. Use them on every rank, or shard them "
            "as one."
        )
    return total


def mixed_kinds(first: str, second: str) -> str:
    return f"loss_fn returned {first} and {second}. Always return one kind; Mean(0, 0) is no loss."
