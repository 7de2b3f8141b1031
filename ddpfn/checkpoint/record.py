"""Everything about a run, other than its state, that a resume needs."""

from typing import Any

import attrs

from ddpfn.core.metrics import Metrics


@attrs.define(eq=False)
class Record:
    """The position is the same on all ranks. Only rank 0 keeps the metrics."""

    #: The steps and epochs that are done, and the batches done of the present epoch.
    step: int = 0
    epoch: int = 0
    batch: int = 0
    idle: int = 0
    history: list[dict[str, Any]] = attrs.Factory(list)
    epochs: list[dict[str, Any]] = attrs.Factory(list)
    #: The step at which each epoch ended.
    epoch_ends: list[int] = attrs.Factory(list)
    #: The steps at which a hook logged something.
    logged_at: list[int] = attrs.Factory(list)
    #: The present epoch's metrics so far, and the latest of what hooks logged in it.
    partial: Metrics = attrs.Factory(dict)
    logged: dict[str, Any] = attrs.Factory(dict)
    #: If the run ended inside an epoch, the values that it reported for that epoch.
    closing: dict[str, Any] | None = None
    #: What each hook remembers, and the hook that ended the run for good.
    memory: dict[str, dict[str, Any]] = attrs.Factory(dict)
    stopped_by: str | None = None
