"""Who may overwrite a state's tensors.

An update works in place at once only if both of these hold:

1. The state's lease is private: the run made the tensors, and no code that might keep them has had
   them since. Code that hands a state to such code calls `Lease.expose` first. Before the next
   step, `walks.reclaimed` makes it private again.
2. The step has given up its old states: it has `with_donation()`, or it is sealed, which means
   that it has no code of the user's that could hold one.

Otherwise it works on a copy. In a run, it is first put off until its result is read or the step
returns. By then the old state is usually gone, and `Claim` copies only what is still held. For a
small state that would take as long as a copy, so it is put off only if no one has asked for its
tensors: then they are free if the lease is gone.
"""

import weakref
from collections.abc import Callable, Container, Set
from typing import Any

import torch
from torch import Tensor

from ddpfn.core import optim
from ddpfn.core.context import Context
from ddpfn.util import dtensor, torch_private, tree, unread

_Map = Callable[[Tensor], Tensor]


class Lease:
    """One lease is shared by all the states that hold the same tensors."""

    private = False
    #: Code that may keep them has asked a state for the tensors, or has supplied them.
    seen = True
    #: An update has overwritten the tensors, so reading any of those states is an error.
    spent = False
    #: The tensors are unread or on the host, and go to this device when they are first asked for.
    bound_for: torch.device | None = None
    #: It makes the update that has been put off, and fills the new states' empty dicts.
    finish: Callable[[], None] | None = None

    def __init__(self, private: bool = False, bound_for: torch.device | None = None) -> None:
        self.private, self.bound_for = private, bound_for

    def expose(self) -> None:
        self.private, self.seen = False, True

    def for_update(self, here: Context) -> tuple[bool, "Lease"]:
        """Whether the update may work in place, and the lease of the state that it makes."""
        given_up = here.run.active and (here.call.sealed or here.settings.donation)
        self.spent = given_up and self.private
        lease = Lease(private=given_up)
        lease.seen = False
        return self.spent, lease

    def __getstate__(self) -> Any:
        return {"spent": self.spent}  # Whoever unpickles a state may keep it.


class Claim:
    """A hold on a state's tensors, which copies only those that something else still holds.

    It has lazy copies where torch can make them, so that a later write to an original cannot reach
    it. Elsewhere it has aliases. `settle` refuses a write to any that `copy_aliases` has left.
    """

    def __init__(self, params: dict[str, Tensor], saved: optim.OptState, frozen: Set[str]) -> None:
        self._trained = params.keys() - frozen
        self._aliases: list[tuple[weakref.ref[Tensor], int]] = []
        self.params = {name: t if name in frozen else self._hold(t) for name, t in params.items()}
        self.saved = optim.copied(saved, params, None, self._hold)

    def _hold(self, tensor: Tensor, _: object = None) -> Tensor:
        if (held := torch_private.lazy_copy(tensor)) is None:
            held = (
                tensor.detach()
                if type(tensor) is Tensor or dtensor.is_sharded(tensor)
                else unread.copy(tensor, None)
            )
            if not held.is_inference():
                self._aliases.append((weakref.ref(held), torch_private.version(held)))
        return held

    def was_written(self) -> bool:
        live = ((alias(), version) for alias, version in self._aliases)
        return any(t is not None and torch_private.version(t) != version for t, version in live)

    def copy_aliases(self, but: Container[str]) -> None:
        """Copy them now, since a write through `.data` or NumPy leaves no mark for `settle`.

        An accelerator's slots are left. They are most of its memory, and hardly ever written to.
        """
        self._replace(but, _unaliased, lambda slot: _unaliased(slot) if slot.is_cpu else slot)

    def settle(self, but: Container[str] = ()) -> None:
        """Copy what has another holder. One at a time, so that a copy frees its original."""
        if self.was_written():
            raise RuntimeError(
                "A tensor of a state was changed in place after apply_gradients, which had yet to "
                "read it. Clone the tensor, and change the clone."
            )
        self._replace(but, _own, _own)

    def _replace(self, but: Container[str], new_param: _Map, new_slot: _Map) -> None:
        params, slots = self.params, self.saved["slots"]
        for name in self._trained:
            if name not in but:
                params[name] = new_param(params[name])
        for name in slots:
            if name not in but:
                slots[name] = tree.map_tensors(new_slot, slots[name])


def _unaliased(tensor: Tensor) -> Tensor:
    lazy = tensor.layout == torch.strided and torch_private.is_snapshot(tensor)
    return tensor if lazy else unread.copy(tensor, None)


def _own(tensor: Tensor) -> Tensor:
    alone = tensor.layout == torch.strided and torch_private.is_sole_holder(tensor)
    return tensor if alone else unread.copy(tensor, None)
