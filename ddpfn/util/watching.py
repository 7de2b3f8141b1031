"""Tell of what torch's operators write to, which includes writes through `.data`."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from ddpfn.util import torch_private


class Watching(torch_private.DispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, before_write: Callable[[Any], None] = lambda _: None, alone: bool = False
    ) -> None:
        """With `alone`, a collective raises, since the other ranks are not making it."""
        super().__init__()
        #: It is told of each argument that an operator is about to write to.
        self.before_write, self._alone = before_write, alone
        #: Whether a collective has raised.
        self.blocked = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._before(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def _before(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._alone and "c10d" in func.namespace:
            self.blocked = True
            raise RuntimeError("A collective of torch.distributed cannot run on one rank alone.")
        for target in torch_private.written_arguments(func, args, kwargs):
            self.before_write(target)


class OwnStep(TorchFunctionMode):
    """Watches a step's own code, and not `grad` or the collectives, whose results are global."""


def unwatched(call: Callable[..., Any], /, *args: Any) -> Any:
    return torch_private.outside_mode((OwnStep,), call, *args)
