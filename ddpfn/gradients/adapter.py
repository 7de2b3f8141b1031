"""Build a user's wrapper, and find out from its methods what it can do."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ddpfn.core import context
from ddpfn.core.replica import Replica
from ddpfn.core.settings import Wrap
from ddpfn.core.step import name_of
from ddpfn.util import torch_private


class Shell(nn.Module):
    """What a wrapper wraps: the model's own parameters and children, with the loss as `forward`.

    So the whole loss runs inside one wrapper forward, whichever methods it calls.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        torch_private.link_tables(model, self)
        vars(self).update(_model=model, _run=None)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_model" not in vars(self):
                raise
            return getattr(vars(self)["_model"], name)

    def forward(self, batch: Any) -> Tensor:
        return vars(self)["_run"](batch)


class Wrapper:
    def __init__(self, replica: Replica, run: context.Run, wrap: Wrap) -> None:
        self.name = name_of(wrap.wrapper)
        self.shell = Shell(replica.model)
        keywords = _offers(wrap, replica, run) | dict(wrap.keywords)
        replica.detach_from_state()
        made = replica.rewire(lambda: wrap.wrapper(self.shell, **keywords), "wrap_with")
        self.module, optimizer = made[:2] if isinstance(made, tuple) else (made, None)
        if not callable(self.module):
            raise TypeError(
                f"wrap_with: {self.name} must return the wrapped module, or (module, optimizer), "
                f"but returned {type(self.module).__name__}."
            )
        #: The modules that FSDP manages.
        self.units: list[Any] = [
            m for m in self.shell.modules() if hasattr(m, "set_requires_gradient_sync")
        ]
        self.can_defer = bool(self.units) or callable(self.offers("no_sync"))
        if optimizer is not None:
            self._hand_over(replica, optimizer)

    def offers(self, method: str) -> Any:
        """The wrapper's own attribute. Some wrappers pass unknown names on to the model."""
        if self.module is self.shell:
            return None
        found = getattr(self.module, method, None)
        return None if getattr(found, "__self__", None) is vars(self.shell)["_model"] else found

    def _hand_over(self, replica: Replica, optimizer: Any) -> None:
        plain, inner = replica.optimizer, getattr(optimizer, "optim", optimizer)
        ours = [{id(p) for p in group["params"]} for group in getattr(plain, "param_groups", ())]
        theirs = [{id(p) for p in group["params"]} for group in optimizer.param_groups]
        if type(inner) is not type(plain) or sorted(map(sorted, ours)) != sorted(
            map(sorted, theirs)
        ):
            raise ValueError(
                f"wrap_with: the {type(optimizer).__name__} from {self.name} is not the state's "
                f"{type(plain).__name__} over the same groups of the model's own parameters, so "
                "its state could not be saved or compared. Take an argument named `optimizer`, "
                "and build from its class and param_groups. DeepSpeed's ZeRO stages flatten the "
                "parameters: use stage 0, or fully_shard."
            )
        replica.owner, replica.owner_step = optimizer, self.offers("step")
        replica.pinned = True

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if callable(self.offers("no_sync")):
                stack.enter_context(self.module.no_sync())
            for unit in self.units:
                unit.set_requires_gradient_sync(False)
                stack.callback(unit.set_requires_gradient_sync, True)
            yield


def _offers(wrap: Wrap, replica: Replica, run: context.Run) -> dict[str, Any]:
    """The arguments that ddpfn supplies to a wrapper that names them."""
    wanted = inspect.signature(wrap.wrapper).parameters
    offers = {"optimizer": replica.optimizer}
    if (mesh := run.mesh) is not None:
        groups = {"process_group": mesh.process_group, "group": mesh.process_group}
        if mesh.data_mesh is not None:
            groups |= {"mesh": mesh.data_mesh}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
        if not groups.keys() & wanted.keys():
            if not takes_any:
                raise ValueError(
                    f"wrap_with: {name_of(wrap.wrapper)} would reduce over all ranks, not over "
                    "with_mesh's data group. Give it an argument named process_group or mesh."
                )
            return {"process_group": mesh.process_group}
        offers |= groups
    return {name: value for name, value in offers.items() if name in wanted}
