"""Build a user's wrapper, and find out from its methods what it can do."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ddpfn.core import context
from ddpfn.core.settings import Wrap
from ddpfn.state import optim
from ddpfn.state.replica import Replica, Tensors
from ddpfn.step import name_of
from ddpfn.util import torch_private, tree
from ddpfn.wrappers import zero_stages

_SMALL = 1 << 20
_GIVEN_A_LIST = (
    "The state has several optimizers, so the wrapper's `optimizer` is a list. Return a list with "
    "one for each. DeepSpeed takes only one optimizer."
)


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
    def __init__(self, replica: Replica, run: context.Run, wrap: Wrap, params: Tensors) -> None:
        self.name = name_of(wrap.wrapper)
        self.shell = Shell(replica.model)
        keywords = _offers(wrap, replica, run) | dict(wrap.keywords)

        def build() -> Any:
            try:
                return zero_stages.checked(wrap.wrapper(self.shell, **keywords), run)
            except Exception as error:
                if type(keywords.get("optimizer")) is list:
                    error.add_note(_GIVEN_A_LIST)
                raise

        made = replica.rewire(build, "wrap_with", params, run.device)
        self.module, optimizer = made[:2] if isinstance(made, tuple) else (made, None)
        if zero_stages.stage_of(made):
            self.module = optimizer = zero_stages.Zero(made, replica, run)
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
        self.shards_root = self.module is self.shell and self.shell in self.units
        if self.shards_root:
            _cast_as_the_root_would(replica.model, *torch_private.fsdp_casts(self.shell))
        self._may_hold_whole = (
            sum(p.numel() * p.itemsize for p in replica.trainable.values()) <= _SMALL
        )
        if owners := optim.listed(optimizer):
            if optimizer is not self.module:
                self._check_are_the_states(replica, owners)
            replica.stepper.owners, replica.stepper.owner_step = owners, self.offers("step")
            replica.wrapper_owns_params = True

    def offers(self, method: str) -> Any:
        """The wrapper's own attribute. Some wrappers pass unknown names on to the model."""
        if self.module is self.shell:
            return None
        found = getattr(self.module, method, None)
        return None if getattr(found, "__self__", None) is vars(self.shell)["_model"] else found

    def _check_are_the_states(self, replica: Replica, owners: list[Any]) -> None:
        if len(owners) != len(replica.optimizers):
            raise ValueError(
                f"wrap_with: the state has {len(replica.optimizers)} optimizers, and {self.name} "
                f"returned {len(owners)}. Return one for each, in their order."
            )
        for plain, owner in zip(replica.optimizers, owners, strict=True):
            self._check_is_like(plain, owner)

    def _check_is_like(self, plain: Any, optimizer: Any) -> None:
        inner = getattr(optimizer, "optim", optimizer)
        if optim.has_modes(type(plain)) and inner is not optimizer:
            raise ValueError(
                f"wrap_with: {type(plain).__name__} needs all of its state to give the weights for "
                f"evaluation, which {type(optimizer).__name__} spreads out. Use fully_shard."
            )
        ours = [{id(p) for p in group["params"]} for group in plain.param_groups]
        theirs = [{id(p) for p in group["params"]} for group in optimizer.param_groups]
        if type(inner) is not type(plain) or sorted(map(sorted, ours)) != sorted(
            map(sorted, theirs)
        ):
            raise ValueError(
                f"wrap_with: the {type(optimizer).__name__} from {self.name} is not the state's "
                f"{type(plain).__name__} over the same groups of the model's own parameters, so "
                "its state could not be saved or compared. Take an argument named `optimizer`, "
                "and build from its class and param_groups."
            )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if callable(self.offers("no_sync")):
                stack.enter_context(self.module.no_sync())
            for unit in self.units:
                # With no reduction at all, every rank would hold the whole model's gradient.
                small = self._may_hold_whole
                require = unit.set_requires_gradient_sync if small else unit.set_requires_all_reduce
                require(False)
                stack.callback(require, True)
            yield


def _cast_as_the_root_would(model: nn.Module, inputs: Any, outputs: Any) -> None:
    """Apply FSDP's casts to the calls of the model, as if that were its root and not the shell."""

    def cast(dtype: Any, value: Any) -> Any:
        return tree.map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)

    def before(module: nn.Module, *given: Any) -> Any:
        return cast(inputs if module is model else next(module.parameters()).dtype, given)

    # A loss may call the model's layers itself.
    layers = [m for m in model.modules() if m is model or [*m.parameters(recurse=False)]]
    for module in layers if inputs is not None else ():
        module.register_forward_pre_hook(before, with_kwargs=True)
    if outputs is not None:
        model.register_forward_hook(lambda _, __, result: cast(outputs, result))


def _offers(wrap: Wrap, replica: Replica, run: context.Run) -> dict[str, Any]:
    """The arguments that ddpfn supplies to a wrapper that names them."""
    wanted = inspect.signature(wrap.wrapper).parameters
    optimizers = replica.optimizers
    offers: dict[str, Any] = {
        "optimizer": list(optimizers) if len(optimizers) > 1 else next(iter(optimizers), None)
    }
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
