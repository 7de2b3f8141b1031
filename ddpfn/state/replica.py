"""A working copy of the model and optimizer, onto which states are bound in turn.

Binding points each `Parameter` at the state's tensor and copies nothing. The binding lasts through
backward, so activation checkpointing recomputes with the right weights, and gradients land in
the module's own parameters, which is the only place where a wrapper sees them.
"""

import contextlib
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ddpfn.core import context
from ddpfn.state import optim
from ddpfn.state.staging import Staging
from ddpfn.state.stepper import Stepper
from ddpfn.state.template import Template
from ddpfn.util import dtensor, subclasses, torch_private, tree

Tensors = Mapping[str, Tensor]
#: A module, and the attribute under which it holds a tensor.
Place = tuple[nn.Module, str]


def _place(model: nn.Module, name: str) -> Place:
    owner, _, key = name.rpartition(".")
    return model.get_submodule(owner), key


class Replica:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.model, self.optimizers, schedulers = template.build()
        self._modes = [(module, module.training) for module in self.model.modules()]
        plain = all(type(module).train is nn.Module.train for module, _ in self._modes)
        self._eval_writes = False if plain else None
        self.places = {name: _place(self.model, name) for name, _ in self.model.named_parameters()}
        self.names: dict[int, str] = {}
        self._note_params()
        self.stepper = Stepper(self.optimizers, schedulers, self.names)
        self.buffers = dict(self.model.named_buffers())
        #: Under all their names, where a tensor is tied.
        self.all_places = [
            _place(self.model, name)
            for name, _ in self.model.named_parameters(remove_duplicate=False)
        ]
        self.all_buffer_places = [
            _place(self.model, name) for name, _ in self.model.named_buffers(remove_duplicate=False)
        ]
        self._buffer_places = [
            (table := torch_private.buffer_table(owner), key, table[key])
            for owner, key in self.all_buffer_places
        ]
        self.buffer_owners = {name: _place(self.model, name) for name in self.buffers}
        #: A wrapper has moved or sharded the parameters, so states are copied in and out of them.
        self.wrapper_owns_params = False
        #: The dict whose values the parameters have, if that is known.
        self.bound: Tensors | None = None
        #: The dict that `alias_wrapper_params` has filled.
        self.aliased: dict[str, Tensor] | None = None
        self._buffers_from: dict[str, Tensor] = {}
        self._watched: tuple[list[Any], Tensors] | None = None
        #: It makes the update that has been put off.
        self.unfinished: Callable[[], None] | None = None
        #: Held while that is made, since a step may hand its new state to another thread.
        self.updating = threading.RLock()

    def _note_params(self) -> None:
        self.params: dict[str, nn.Parameter] = self.live_params()
        self.names.clear()
        self.names.update({id(param): name for name, param in self.params.items()})
        # FSDP swaps sharded parameters for whole ones during a pass.
        self._held = [
            (name, torch_private.parameter_table(owner), key, self.params[name])
            for name, (owner, key) in self.places.items()
            if not dtensor.is_sharded(self.params[name])
        ]
        self.trainable = {name: p for name, p in self.params.items() if p.requires_grad}

    def train_only(self, names: list[str]) -> None:
        for name, param in self.params.items():
            param.requires_grad_(name in names)
        self._note_params()

    @contextlib.contextmanager
    def differentiating(self, names: Container[str]) -> Iterator[None]:
        """Freeze the other parameters for a while."""
        others = [param for name, param in self.trainable.items() if name not in names]
        for param in others:
            param.requires_grad_(False)
        try:
            yield
        finally:
            for param in others:
                param.requires_grad_(True)

    def live_params(self) -> dict[str, Any]:
        """What the model holds right now, which FSDP changes during a pass."""
        return {name: self._live_param(name) for name in self.places}

    def _live_param(self, name: str) -> Any:
        owner, key = self.places[name]
        return torch_private.parameter_table(owner).get(key)

    def rewire(
        self, change: Callable[[], Any], who: str, params: Tensors, device: torch.device
    ) -> Any:
        """Run code that may shard the model or move its parameters, and follow what it did.

        The code finds the values of `params` in the model, on `device` and in memory of their own.
        """
        before = self.params
        owners = [owner for owner, _ in (*self.places.values(), *self.buffer_owners.values())]
        dtypes = {name: param.dtype for name, param in before.items()}
        if self.wrapper_owns_params:
            self.bind_params(params)
            result = change()
        else:
            with Staging(
                before, params, device, self._live_param, self.template.composite
            ) as staging:
                result = change()
            staging.finish()
            placed, at = staging.addresses, subclasses.addresses
            self.wrapper_owns_params = any(
                placed.get(name) != at(param) for name, param in before.items()
            )
        live, modules = self.live_params(), set(self.model.modules())
        kept = all(p is not None and p.dtype == dtypes[name] for name, p in live.items())
        same = kept and set(map(id, live.values())) == set(map(id, self.model.parameters()))
        if not same or not modules.issuperset(owners):
            raise ValueError(
                f"{who}: the model's layers or parameters were replaced, flattened, added to or "
                "cast, so they no longer match the state. Make such changes before "
                "TrainState.create. For BatchNorm use with_sync_batchnorm(), for precision "
                "with_autocast(), and for sharding fully_shard."
            )
        for group in optim.groups_of(self.optimizers):
            # A sharded optimizer may have put flat parts of its own in their place.
            group["params"][:] = [live.get(self.names.get(id(p), ""), p) for p in group["params"]]
        self._note_params()
        self.bound = params if self.wrapper_owns_params else None
        return result

    def holds(self, params: Tensors) -> bool:
        return self.wrapper_owns_params and params is self.bound

    def alias_wrapper_params(self, params: dict[str, Tensor]) -> None:
        """Make the tensors of a private state the wrapper's own parameters, to spare a copy.

        `copy_out_params` must come before any other code sees that state.
        """
        if params is not self.aliased:
            self.bind_params(params)
            params.update({name: param.detach() for name, param in self.params.items()})
            self.aliased = params

    def copy_out_params(self) -> None:
        if (params := self.aliased) is not None:
            params.update(self.copies(params))
            self.aliased = None

    def copies(self, params: Tensors) -> dict[str, Tensor]:
        """On the CPU, those of frozen parameters take no memory until either side is written."""
        return {
            name: param.detach().clone() if name in self.trainable else dtensor.snapshot(param)
            for name, param in params.items()
        }

    def let_go(self) -> None:
        """Hold none of a state's parameters or optimizer slots."""
        if not self.wrapper_owns_params:
            for param in self.params.values():
                if not torch_private.is_composite(param):  # An update always copies those.
                    param.data = param.new_empty(0)
            self.bound = None
        self.stepper.let_go()

    def detach_from_state(self) -> None:
        """Give the parameters memory of their own, before other code is let loose on them."""
        if not self.wrapper_owns_params:
            for param in self.params.values():
                subclasses.point(param, subclasses.copy(param, None))
        self.bound = None

    def forget(self) -> None:
        """Bind the next state in full, since user code may have edited it in place."""
        self.bound, self._buffers_from = None, {}
        self.stepper.forget()

    def forget_edits(self) -> None:
        """As `forget`, but a wrapper's parameters keep their values, which are slow to copy in."""
        self.bound, self._buffers_from = self.bound if self.wrapper_owns_params else None, {}
        self.stepper.forget()

    def bind_params(self, params: Tensors, trusted: bool = False) -> None:
        """`trusted`: no user code can have changed the dict since it was last bound."""
        if (self.wrapper_owns_params or trusted) and params is self.bound:
            return
        self.copy_out_params()
        with torch.no_grad():
            for name, param in self.params.items():
                if not self.wrapper_owns_params:
                    subclasses.point(param, params[name])
                elif name in self.trainable or not dtensor.share_memory(param, params[name]):
                    param.copy_(params[name])
        self.bound = params

    def watch(self, params: Tensors) -> None:
        """Note the parameters, which have the values of `params`, for one `check_unchanged`."""
        self._watched = self._marks(), params

    def _marks(self) -> list[Any]:
        params = self.params.values()
        places = () if self.wrapper_owns_params else map(torch_private.address, params)
        return [list(map(torch_private.flag_and_version, params)), list(places)]

    def check_unchanged(self) -> None:
        """Refuse a loss function that changes a parameter. A move, as by cuDNN, is no change."""
        if self._watched is None:
            return
        (before, params), self._watched = self._watched, None
        self._check_still_held()
        if (after := self._marks()) == before:
            return
        self.bound = None
        for at, (name, param) in enumerate(self.params.items()):
            old, new = before[0][at], after[0][at]
            moved = not self.wrapper_owns_params and before[1][at] != after[1][at]
            if old[0] != new[0]:
                for key, each in self.params.items():
                    each.requires_grad_(key in self.trainable)
                raise RuntimeError(
                    f"loss_fn changed requires_grad of {name!r}, which a state fixes. Freeze "
                    "before TrainState.create, or for a while, drop the name from grads."
                )
            if not torch.equal(param, params[name]) if moved else old != new:
                raise RuntimeError(
                    f"loss_fn changed a parameter in place ({name!r}), and with it the state that "
                    "it was given. Make that change in the step, with state.replace(params=...)."
                )

    def _check_still_held(self) -> None:
        for name, table, key, param in self._held:
            if table.get(key) is not param:
                for _, table, key, param in self._held:
                    table[key] = param
                raise RuntimeError(
                    f"The forward replaced the parameter {name!r}, which a state cannot follow. If "
                    "it is not trained, make it a buffer. Otherwise change it in the step, with "
                    "state.replace(params=...)."
                )

    def bind_buffers(self, buffers: Tensors, trusted: bool = False) -> None:
        """A forward may write to buffers, so they are copies. `trusted` keeps unchanged ones."""
        for name, home in self.buffers.items():
            if not trusted or self._buffers_from.get(name) is not buffers[name]:
                subclasses.point(home, subclasses.mapped(Tensor.clone, buffers[name]))
        for table, key, home in self._buffer_places:
            table[key] = home
        self._buffers_from = {}

    def bind_some_buffers(self, buffers: Tensors) -> None:
        """As `bind_buffers`, leaving the others as they are."""
        homes = {id(self.buffers[name]): value for name, value in buffers.items()}
        for table, key, home in self._buffer_places:
            if id(home) in homes:
                subclasses.point(home, subclasses.mapped(Tensor.clone, homes[id(home)]))
                table[key] = home

    def live_buffers(self, detached: bool = True) -> dict[str, Tensor]:
        found = {
            n: torch_private.buffer_table(m).get(key) for n, (m, key) in self.buffer_owners.items()
        }
        if gone := [name for name, buffer in found.items() if buffer is None]:
            raise RuntimeError(
                f"The forward removed the buffer {gone[0]!r}, which a state cannot follow. Keep a "
                "tensor in it."
            )
        return {n: b.detach() if detached else b for n, b in found.items() if b is not None}

    @contextlib.contextmanager
    def restoring_buffers(self) -> Iterator[None]:
        saved = {name: buffer.clone() for name, buffer in self.live_buffers().items()}
        yield
        self.bind_buffers(saved)

    def keep_buffers(self, unchanged: Tensors) -> None:
        self._buffers_from = dict(unchanged)

    def restore_modes(self) -> None:
        """Those that the user's model had, frozen BatchNorm included."""
        for module, mode in self._modes:
            if module.training != mode:
                module.train(mode)

    @contextlib.contextmanager
    def evaluating(self, params: Tensors) -> Iterator[None]:
        """A model's own `train` may write to its weights, as loralib's does to merge them."""
        if self._eval_writes is not False:
            self.detach_from_state()
        self.model.eval()
        if self._eval_writes is None:
            pairs = ((dtensor.local(p), dtensor.local(params[n])) for n, p in self.params.items())
            self._eval_writes = not all(tree.same_values(*pair) for pair in pairs)
        try:
            yield
        finally:
            self.restore_modes()

    def finish_update(self) -> None:
        """An update uses the working copy, so one that was put off must come before another use."""
        if (finish := self.unfinished) is not None:
            finish()


def finish_updates(run: context.Run) -> None:
    for replica in run.kept.all(Replica):
        replica.finish_update()


def kept_for(template: Template, run: context.Run) -> context.Kept:
    """One for each rank of a run, else one for each thread: a module is not safe to share."""
    return run.kept if run.active else template.kept


def replica_for(template: Template, run: context.Run) -> Replica:
    replica = kept_for(template, run).get(Replica, template, lambda: Replica(template))
    replica.finish_update()
    return replica
