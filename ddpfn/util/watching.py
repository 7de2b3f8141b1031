"""Tell of what torch's operators write to, which includes writes through `.data`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ddpfn.util import torch_private

_MEET_LENGTHS = "_ctc_loss", "_cudnn_ctc_loss", "_use_cudnn_ctc_loss", "div"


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
        return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            # ctc_loss takes its lengths from the host, but not while a mode like this one is on.
            devices = [one.device for one in args if isinstance(one, Tensor)]
            if len(set(devices)) < 2 or not func.__name__.startswith(_MEET_LENGTHS):
                raise
        device = next(one for one in devices if one.type != "cpu")
        return func(*(one.to(device) if isinstance(one, Tensor) else one for one in args), **kwargs)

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
