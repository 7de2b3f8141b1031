"""Stop a loop that goes on using its own model or optimizer, as it did under DDP.

A state is trained in their place. So a change to them has no effect, and a call or a save of them
gives what they were before training.
"""

import contextlib
import functools
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ddpfn.comm.group import Group
from ddpfn.core import context
from ddpfn.run import originals
from ddpfn.run.code import Code
from ddpfn.run.originals import Originals
from ddpfn.state import walks
from ddpfn.state.state import TrainState
from ddpfn.util import schedule, torch_private, tree

_MODEL = (
    "your own model, which is never trained, and still has its first weights. Use "
    "state.to_module(), or load the state into it first, with model.load_state_dict(state.params | "
    "state.buffers, strict=False). For the first weights, copy the model before you train."
)
_OPTIMIZER = (
    "on_ranks: your loop asks for the state_dict of your own optimizer, which never steps, so a "
    "checkpoint would lack its momentum. Save the whole state, with torch.save(state, path)."
)


class _Origin:
    """The objects of the user's that one state was made from, as far as they are known."""

    def __init__(self, watcher: Originals, made_from: list[Any]) -> None:
        self.watcher, self.made_from = watcher, made_from
        self.leases: weakref.WeakSet[Any] = weakref.WeakSet()
        #: By id, each parameter that an optimizer has, with a mark of its first values. There are
        #: none until the state is trained, and none that the loop has loaded since.
        self.stale: dict[int, tuple[Tensor, int | None]] = {}
        self.is_trained = False


class OwnModel:
    def __init__(self, loop: Any) -> None:
        self._loop, self._at_the_start = loop, originals.noted(Code([], [loop]))
        #: By template.
        self._origins: dict[Any, _Origin] = {}
        self._guards = contextlib.ExitStack()

    def guarding(self) -> contextlib.ExitStack:
        """While the loop runs. The hooks are global, so a copy of the model has none of them."""
        _watch_saves()
        self._guards.enter_context(nn.modules.module.register_module_forward_pre_hook(_on_forward))
        return self._guards

    def note_created(self, state: TrainState, made_from: list[Any]) -> None:
        self._origins = {key: one for key, one in self._origins.items() if one.leases}
        watcher = Originals(Code([], made_from), state, is_built_in=True)
        self._origins[walks.template_of(state)] = _Origin(watcher, made_from)
        self.note_states(state, has_trained=False)

    def check(self, value: Any, step: Code, calls: int) -> None:
        """Before a call of a step that may train, and that has had so many."""
        for state in walks.states_in(value):
            if (origin := self._origins.get(template := walks.template_of(state))) is None:
                made_from = originals.held_by(code := Code([], [self._loop]), state)
                watcher = Originals(code, state, is_built_in=True, since=self._at_the_start)
                origin = self._origins[template] = _Origin(watcher, made_from)
            origin.watcher.check(state, "Your loop", in_full=calls == 0 or schedule.is_due(calls))
            if calls == 0:  # From now on the loop may load the state into its model.
                code = Code(step.in_step, [self._loop, *origin.made_from])
                origin.watcher = Originals(code, state, is_built_in=False)

    def note_states(self, value: Any, has_trained: bool) -> None:
        for state in walks.states_in(value):
            if origin := self._origins.get(walks.template_of(state)):
                origin.leases.add(walks.lease_of(state))
                if has_trained and state.step and not origin.is_trained:
                    self._leave_behind(origin, state)

    def _leave_behind(self, origin: _Origin, state: TrainState) -> None:
        origin.is_trained, trained = True, set().union(*walks.template_of(state).groups())
        trained -= walks.template_of(state).frozen()
        for one in origin.made_from:
            named = one.named_parameters() if isinstance(one, nn.Module) else ()
            origin.stale |= {id(p): (p, originals.glimpse(p)) for n, p in named if n in trained}
            method = "state_dict" if isinstance(one, Optimizer) else "save_pretrained"
            if hasattr(one, method) and method not in vars(one):
                vars(one)[method] = _Guarded(one, method)
                self._guards.callback(_unguard, weakref.ref(one), method)

    def check_use(self, used: Any) -> None:
        """Of a module that is called, a storage that is saved, or the owner of a guarded method."""
        if isinstance(used, Optimizer):
            raise RuntimeError(_OPTIMIZER)
        if self._is_stale(used):
            verb = "calls" if isinstance(used, nn.Module) else "saves"
            raise RuntimeError(f"on_ranks: your loop {verb} {_MODEL}")

    def _is_stale(self, used: Any) -> bool:
        for stale in (origin.stale for origin in self._origins.values() if origin.stale):
            if isinstance(used, nn.Module):
                found = [id(p) for p in used.parameters() if id(p) in stale]
            else:
                memory = _memory_of(used)
                found = [key for key, (p, _) in stale.items() if memory and memory == _memory_of(p)]
            if found and any(originals.glimpse(p) != mark for p, mark in stale.values()):
                stale.clear()  # The loop has loaded weights into it.
            elif found:
                return True
        return False

    def lost_work(self, value: Any, world: Group) -> Exception | None:
        """If the loop has returned its own model, and no state. A collective."""
        leaves = [leaf for _, leaf in tree.leaves(value) if world.rank == 0]
        candidates = (one for one in leaves if isinstance(one, nn.Module) or type(one) is Tensor)
        has_no_state = not any(isinstance(one, TrainState) for one in leaves)
        is_lost = has_no_state and any(map(self._is_stale, candidates))
        if world.any("looking for the trained state", is_lost):
            return RuntimeError(f"on_ranks: your loop returns {_MODEL}")
        return None


def _memory_of(held: Any) -> int:
    """Of a tensor or a storage."""
    if not isinstance(held, Tensor):
        return held.data_ptr()
    return torch_private.memory_of(held) if held.layout == torch.strided else 0


def _check_use(used: Any) -> None:
    if (loop := context.current().loop) is not None:
        loop.check_use(used)


def _on_forward(module: nn.Module, inputs: Any) -> None:
    if not torch.compiler.is_compiling():
        _check_use(module)


@functools.cache
def _watch_saves() -> None:
    """`torch.save` asks this first where each storage is, and takes None for no answer."""
    torch.serialization.register_package(1, _check_use, lambda *_: None)


class _Guarded:
    """Stands in for a method of one object. A copy of that object gets the plain method."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = weakref.ref(owner), name

    def _plain(self, owner: Any) -> Any:
        return types.MethodType(getattr(type(self._owner()), self._name), owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _check_use(self._owner())
        return self._plain(self._owner())(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._plain(memo.get(id(self._owner()), self._owner()))

    def __reduce__(self) -> Any:
        return self._plain(self._owner()).__reduce__()


def _unguard(owner: weakref.ref[Any], method: str) -> None:
    if (alive := owner()) is not None:
        vars(alive).pop(method, None)
