"""What the loop asks of a source of batches."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

from ddpfn.core.context import Collation, Context, Deal


class Share(NamedTuple):
    """This rank's part of one global batch."""

    batch: Any
    #: The rows that the sampler put into `batch`, where that is known.
    loaded: int | None
    #: The rows of the global batch, or 0 if they are not known.
    total: int
    #: What a resume needs in order to go on with this batch, or to check that it does.
    bookmark: Any = None
    #: With the first batch of data that reading may use up: what `Source.sample` could not give.
    sample: Any = None
    #: As in `Call`.
    collation: Collation | None = None
    collated_whole: bool = False
    deal: Deal | None = None
    #: Say that the step has refused the deal, so that no more slices need be made.
    decline: Callable[[], None] = lambda: None
    longest: float | None = None
    #: With `lengths`, the part of the global batch that is padding: with the deal's slices, and
    #: without them.
    padding: tuple[float, float] | None = None
    #: With a `collation`: this share again, cut from the global batch collated whole, as all later
    #: ones then are. It gives None if that would lose a change of the user's. A collective.
    in_order: Callable[[], "Share | None"] | None = None
    #: As in `Call`, if the user's loop has had the batch already.
    outline: Any = None


class OtherData(NamedTuple):
    """How the data differs from a checkpoint's."""

    text: str
    #: Otherwise it may be the same data, in another order or with a row mended.
    certain: bool


class Glimpse(NamedTuple):
    """What a source would give now, to see whether a change to it matters."""

    #: Checksums of a few rows as a batch, and of the sampler's first draws.
    rows: int | None
    draws: int | None
    #: A new epoch reads the dataset as it then is. Persistent workers have a copy.
    follows_changes: bool


class Reader(Protocol):
    """One rank's view of a source, for a whole run."""

    def __call__(
        self, epoch: int, skip: int, most: int | None, bookmarks: list[Any]
    ) -> Generator[Share, None, Any]:
        """An epoch's batches after the first `skip`.

        All ranks get the same number, and must draw them together. Only `most` of them will be
        used, so a mere placeholder after those may show that the epoch is longer. On a resume,
        `bookmarks` may have each rank's for the first batch. It returns the one for the next epoch.
        """


class Source(Protocol):
    @property
    def epochs(self) -> int | None: ...

    @property
    def steps(self) -> int | None: ...

    @property
    def replicate(self) -> bool: ...

    @property
    def collated(self) -> bool:
        """Whether the user's own `collate_fn` makes the batches."""

    def per_epoch(self) -> int | None:
        """The batches in an epoch, where that is known in advance."""

    def identity(self, world_size: int) -> dict[str, Any]:
        """What gives a position in the data its meaning, and so must not change on a resume."""

    def sample(self, here: Context) -> Any:
        """On rank 0, plain data by which `compare` knows these rows. None leaves it to a Share."""

    def compare(
        self, here: Context, sample: Any, at_an_end: bool, finished: bool
    ) -> OtherData | None:
        """Every rank calls it, and rank 0 gets the answer.

        Args:
            at_an_end: No epoch is open, so the same rows in another order would do.
            finished: No step is left, so reading can use up nothing.
        """

    def few_rows(self, here: Context, may_use_up: bool, count: int = ...) -> tuple[Any, int] | None:
        """On any one rank, a small batch that is the same in every run, with its rows.

        None if there is none, or if reading it could use up the data and that is not allowed.
        """

    def glimpse(self, here: Context, epoch: int) -> Glimpse | None:
        """On any one rank. None if a look could use up the data."""

    def lasting(self, epochs: int | None, steps: int | None) -> "Source":
        """The same data for another length of run."""

    def with_a_table(self) -> "Source":
        """The same data, shuffled as in checkpoints of versions 1 and 2 however large it is."""

    def for_evaluation(self) -> "Source":
        """The same data, read in the middle of a run whose epochs are not its own."""

    def reader(self, here: Context) -> Reader: ...


def total_steps(source: Source) -> int | None:
    per_epoch = source.per_epoch()
    whole = per_epoch * source.epochs if per_epoch and source.epochs else None
    return min(filter(None, (whole, source.steps)), default=None)
