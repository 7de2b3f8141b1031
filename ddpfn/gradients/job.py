"""What a pass is asked to run, and what it gives back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ddpfn.core import metrics
from ddpfn.core.context import Context
from ddpfn.core.replica import Replica
from ddpfn.core.rows import UnclearRows
from ddpfn.core.settings import LossFn
from ddpfn.gradients.loss import Output
from ddpfn.gradients.native import Engine, Grads
from ddpfn.gradients.notes import Note
from ddpfn.gradients.rules import Rules
from ddpfn.gradients.shortcut import Shortcut


class Cut(NamedTuple):
    """A rank's share as slices, each with its rows."""

    slices: list[tuple[Any, int]]
    rows: int
    #: The most slices that any rank may have.
    most: int
    #: Why the rows could not be counted. That matters only if a plain scalar needs a weight.
    unclear: UnclearRows | None = None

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
    """What a pass runs."""

    fn: LossFn
    replica: Replica
    engine: Engine
    rules: Rules
    cut: Cut
    train: bool
    #: Ranks compare it at each count. With a slice's number, `seed` fixes its random numbers.
    name: str
    seed: Callable[[int], tuple[Any, ...]]
    shortcut: Shortcut
    #: A bit for each buffer that the forwards have changed.
    changed_buffers: Callable[[], int] = lambda: 0
    #: Run all slices once beforehand, to learn the counts and the results of collectives.
    rehearse: bool = False
    #: Every rank runs the same number of slices, since the loss calls torch.distributed.
    lockstep: bool = False
    #: The rows of a slice must be a multiple of this, to keep pairs or other groups together.
    grain: int = 1
    #: For the audit: from a slice's number and whether the loss has made a collective, what
    #: `rank()` and `world_size()` give; and who sees each slice's output.
    posing: Callable[[int, bool], tuple[int, int]] | None = None
    watch: Callable[[int, Output], object] = lambda index, output: None


class Outcome(NamedTuple):
    total: Note
    #: None if the pass must be run again with a rehearsal.
    grads: Grads | None
    #: This rank's.
    metrics: metrics.Metrics
    #: How many times the ranks together ran each row.
    copies: int
