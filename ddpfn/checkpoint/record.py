"""Everything about a run, other than its state, that a resume needs."""

import enum
from typing import Any, NamedTuple

import attrs

from ddpfn.metrics import Metrics


class Position(NamedTuple):
    """The steps and epochs that are done, and the batches done of the present epoch."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    #: The steps since the last update.
    idle: int = 0


class Owed(enum.Enum):
    """What was still to come after a step's update, when the run ended."""

    #: Reading the next batch, which shows whether the epoch has ended, and then the hooks.
    BATCH = "batch"
    HOOKS = "hooks"


@attrs.frozen(eq=False)
class Values:
    """The metrics so far. Only rank 0 has them, and only its `History` adds to them."""

    history: list[dict[str, Any]] = attrs.Factory(list)
    epochs: list[dict[str, Any]] = attrs.Factory(list)
    #: The steps at which an epoch ended, and those at which a hook logged something.
    epoch_ends: list[int] = attrs.Factory(list)
    logged_at: list[int] = attrs.Factory(list)
    #: The present epoch's metrics so far, and the latest of what hooks logged in it.
    partial: Metrics = attrs.Factory(dict)
    logged: dict[str, Any] = attrs.Factory(dict)
    #: The keys of the present epoch's metrics that lack a step, which could not be merged.
    lost: list[Any] = attrs.Factory(list)
    #: What the validations before the first step have measured.
    initial: dict[str, Any] = attrs.Factory(dict)


@attrs.frozen(eq=False)
class Record:
    position: Position = attrs.Factory(Position)
    values: Values = attrs.Factory(Values)
    #: What each hook remembers, and the hook that ended the run for good.
    memory: dict[str, dict[str, Any]] = attrs.Factory(dict)
    stopped_by: str | None = None
    #: What was measured only because the run ended here: an open epoch, or a last validation.
    closing: dict[str, Any] | None = None
    #: Where a stream or a sampler stands: every rank's when loaded, and else this rank's.
    bookmarks: list[Any] = attrs.Factory(list)
    #: With `Owed.BATCH`, the bookmarks are those of the last step's own batch.
    owed: Owed | None = None
    #: What `Source.sample` gave.
    rows: Any = None
    #: As `KnownLoss.measure` gave it, for the saved state.
    loss: dict[str, Any] | None = None
    #: What the run has changed in the objects that it has captured: see `run/companions.py`.
    captured: dict[str, Any] = attrs.Factory(dict)
    #: The run began with a format in which even the largest dataset's order is a table.
    always_a_table: bool = False
    #: As in `Run`.
    slice_limits: dict[str, int] = attrs.Factory(dict)
    #: When loaded: the checkpoint has a best state that only the end of the run has found.
    has_last_best: bool = False
