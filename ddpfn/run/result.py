"""What a run returns."""

from typing import Any

import attrs


@attrs.frozen(eq=False, repr=False)
class Result:
    """The outcome of a run. Every value is global.

    Attributes:
        state: The last state: whole, unwrapped and on the CPU.
        metrics: The last epoch's computed values.
        epochs: The computed values of each epoch.
        history: The scalar values of each step.
        best_state: The state that `with_best_state` kept, or None.
    """

    state: Any
    metrics: dict[str, Any]
    epochs: list[dict[str, Any]]
    history: list[dict[str, Any]]
    best_state: Any = None

    def __repr__(self) -> str:
        counts = f"{len(self.history)} steps, {len(self.epochs)} epochs"
        return f"{type(self).__name__}({counts}, metrics={self.metrics})"
