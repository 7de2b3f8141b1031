"""Who may overwrite a state's tensors.

An update works in place only if both of these hold, and otherwise works on a copy:

1. The state's lease is private: the run made the tensors, and no code that might keep them has had
   them since. Code that hands a state to such code calls `Lease.expose` first.
2. The step has given up its old states: it has `with_donation()`, or it is sealed, which means
   that it has no code of the user's that could hold one.
"""

from typing import Any

from ddpfn.core.context import Context


class Lease:
    """One lease is shared by all the states that hold the same tensors."""

    _private = False
    #: An update has overwritten the tensors, so reading any of those states is an error.
    spent = False

    def __init__(self, private: bool = False) -> None:
        self._private = private

    def expose(self) -> None:
        self._private = False

    def for_update(self, here: Context) -> tuple[bool, "Lease"]:
        """Whether the update may work in place, and the lease of the state that it makes."""
        given_up = here.run.active and (here.call.sealed or here.settings.donation)
        self.spent = given_up and self._private
        return self.spent, Lease(private=given_up)

    def __getstate__(self) -> Any:
        return {"spent": self.spent}  # Whoever unpickles a state may keep it.
