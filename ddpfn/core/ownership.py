"""Who may overwrite a state's tensors.

An update works in place only if both of these hold, and otherwise works on a copy:

1. The state's lease is private: the run made the tensors, and no code that might keep them has had
   them since. Code that hands a state to such code calls `Lease.expose` first. Before the next
   step, `walks.reclaimed` makes it private again, and copies only what was in fact kept.
2. The step has given up its old states: it has `with_donation()`, or it is sealed, which means
   that it has no code of the user's that could hold one.
"""

from typing import Any

import torch

from ddpfn.core.context import Context


class Lease:
    """One lease is shared by all the states that hold the same tensors."""

    private = False
    #: An update has overwritten the tensors, so reading any of those states is an error.
    spent = False
    #: The tensors are unread or on the host, and go to this device when they are first asked for.
    bound_for: torch.device | None = None

    def __init__(self, private: bool = False, bound_for: torch.device | None = None) -> None:
        self.private, self.bound_for = private, bound_for

    def expose(self) -> None:
        self.private = False

    def for_update(self, here: Context) -> tuple[bool, "Lease"]:
        """Whether the update may work in place, and the lease of the state that it makes."""
        given_up = here.run.active and (here.call.sealed or here.settings.donation)
        self.spent = given_up and self.private
        return self.spent, Lease(private=given_up)

    def __getstate__(self) -> Any:
        return {"spent": self.spent}  # Whoever unpickles a state may keep it.
