"""What a pass is asked to run, and what it gives back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ddpfn import metrics
from ddpfn.core.context import Context
from ddpfn.core.settings import LossFn
from ddpfn.gradients.cut import Cut
from ddpfn.gradients.engine import Engine, Grads
from ddpfn.gradients.forecast import Forecast
from ddpfn.gradients.notes import Note
from ddpfn.loss.output import Output
from ddpfn.loss.shortcut import Shortcut
from ddpfn.state.replica import Replica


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
    #: That of the state.
    step: int
    #: The only parameters to differentiate, if not all that are trained.
    wrt: frozenset[str] | None
    #: From a rank and a slice's number, the key that seeds that slice's random numbers.
    seed: Callable[[int, int], tuple[Any, ...]]
    shortcut: Shortcut
    #: The plan is Dealt, so this rank's rows, or another's, may be out of the dataset's order.
    deals: bool = False
    #: With one, the last backward may come before the count.
    forecast: Forecast | None = None
    #: If one rank runs out of memory, all leave the pass together: see `shortage.py`.
    shares_shortages: bool = False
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
    #: For the next pass of this loss.
    forecast: Forecast | None = None
