"""What a pass is asked to run, and what it gives back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ddpfn import metrics
from ddpfn.core.context import Context
from ddpfn.core.rows import UnclearRows
from ddpfn.core.settings import LossFn
from ddpfn.gradients.engine import Engine, Grads
from ddpfn.gradients.notes import Note
from ddpfn.loss.output import Output
from ddpfn.loss.shortcut import Shortcut
from ddpfn.state.replica import Replica


class Cut(NamedTuple):
    """A rank's share as slices, each with its rows."""

    slices: list[tuple[Any, int]]
    rows: int
    #: The most slices that any rank may have.
    most: int
    #: Why the rows could not be counted. That matters only if a plain scalar needs a weight.
    unclear: UnclearRows | None = None

    @property
    def largest(self) -> int:
        """The rows of its largest slice."""
        return max((rows for _, rows in self.slices), default=0)

    @classmethod
    def of(cls, share: Any, most: int, here: Context) -> "Cut":
        try:
            rows = here.count(share)
        except UnclearRows as error:
            if most > 1:
                raise
            return cls([(share, 1)], 1, most, error)
        if most == 1 and rows:
            return cls([(share, rows)], rows, 1)
        return cls(here.settings.rows.slices(share, rows, most, here.collated), rows, most)


class Job(NamedTuple):
    """What a pass runs, whatever its plan."""

    fn: LossFn
    share: Any
    cut: Cut
    here: Context
    replica: Replica
    engine: Engine
    #: The loss is multiplied by this during backward. With None, it is only evaluated.
    scale: float | None
    #: Ranks compare it at each count, so that two models' passes never pair up.
    name: str
    #: From a rank and a slice's number, the key that seeds that slice's random numbers.
    seed: Callable[[int, int], tuple[Any, ...]]
    shortcut: Shortcut
    #: A bit for each buffer that the forwards have changed.
    changed_buffers: Callable[[], int] = lambda: 0
    #: Under the plan Whole: from a collective's name, its values and whether backward has begun,
    #: its results.
    answer: Callable[[str, list[Any], bool], list[Any]] | None = None
    #: For the audit: from a slice's number and whether the loss has made a collective, what
    #: `rank()` and `world_size()` give.
    simulated_rank: Callable[[int, bool], tuple[int, int]] | None = None
    #: For the audit: it sees each slice's number and output.
    watch: Callable[[int, Output], object] = lambda index, output: None

    @property
    def train(self) -> bool:
        return self.scale is not None


class Outcome(NamedTuple):
    total: Note
    #: None if the pass must be run again with a rehearsal.
    grads: Grads | None
    #: This rank's.
    metrics: metrics.Metrics
    #: Whether the batch was run in more than one part.
    was_split: bool
    #: The buffers, other than BatchNorm's, that some rank's forward has written to.
    written: frozenset[str] = frozenset()
