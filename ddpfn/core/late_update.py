"""Put an update off until the old state is likely gone, so that it may work in place.

`ownership` has the rule for when tensors may be overwritten.
"""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from ddpfn.core import context, optim
from ddpfn.core.collectives import uncompiled
from ddpfn.core.late_sharing import LateSharing, late_sharing
from ddpfn.core.ownership import Claim, Lease
from ddpfn.core.replica import Replica, Tensors, kept_for
from ddpfn.core.update import updated
from ddpfn.util import torch_private
from ddpfn.util.exceptions import summary

_FORM = operator.attrgetter("dtype", "device", "layout")
_KIND = operator.attrgetter("dtype", "device", "layout", "requires_grad")


class LateUpdate:
    def __init__(self, replica: Replica, sharing: LateSharing) -> None:
        self._replica, self._sharing = replica, sharing
        #: The names and kinds of the last gradients that were fit for the optimizer.
        self._kinds: list[Any] = []
        #: Memory that copies of such gradients may use again.
        self._copies: Tensors = {}

    def can_put_off(self, params: Tensors, grads: Tensors, lease: Lease) -> bool:
        """Whether an update is worth it, and runs no code that could tell when it is made.

        The optimizer may refuse gradients that are unlike their parameters, such as sparse ones,
        and a step may catch that. So the first update with those is made at once.
        """
        replica = self._replica
        useless = replica.pinned or (lease.seen and replica.is_small(params))
        if useless or not replica.stepper.is_plain:
            return False
        if _kinds(grads) != self._kinds:
            if any(_FORM(grad) != _FORM(params[name]) for name, grad in grads.items()):
                return False
            self.accept(grads)
        return True

    def accept(self, grads: Tensors) -> None:
        """The optimizer takes gradients like these."""
        self._kinds, self._copies = _kinds(grads), {}

    def put_off(
        self,
        params: dict[str, Tensor],
        saved: optim.OptState,
        grads: Tensors,
        scheduled: optim.OptState,
        old: Lease,
        new: Lease,
    ) -> tuple[dict[str, Tensor], optim.OptState]:
        """As `updated`, but the results are empty until a lease or the replica finishes.

        `scheduled` is what the scheduler, which has stepped already, changes in `saved`.
        """
        results: tuple[dict[str, Tensor], optim.OptState] = {}, {}
        replica, claim, watched = self._replica, None, weakref.ref(old)
        if replica.is_small(params):
            grads = self._copied_grads(grads)
        else:
            claim = Claim(params, saved, params.keys() - replica.trainable.keys())
            params, saved = claim.params, claim.saved
            grads = self._sharing.offer(claim, grads, old.seen)
            if old.seen:
                claim.copy_aliases(but=self._sharing.shared.common)

        def make() -> None:
            if claim is not None:
                replica.let_go()
                claim.settle(self._sharing.withdraw())
            free = claim is not None or (watched() is None and replica.alone_holds(params))
            made = updated(replica, params, saved, grads, in_place=free, sealed=True)
            results[0].update(made[0])
            results[1].update(made[1], **scheduled)
            if replica.bound is made[0]:  # The next pass then need not bind the same tensors.
                replica.bound = results[0]

        todo = [make]

        def finish() -> None:
            with replica.updating, _outside_inference_mode():
                if todo:
                    try:
                        todo.pop()()
                        new.finish = None
                    except BaseException as error:
                        new.finish = functools.partial(_refuse_to_read, summary(error))
                        raise
                    finally:
                        replica.unfinished = None
                        if (held := watched()) is not None:
                            held.finish = None

        replica.unfinished, new.finish = finish, functools.partial(_on_reading, finish)
        # Only lazy copies keep a later write to the old state out of the update.
        old.finish = None if claim and all(t.is_cpu for t in params.values()) else new.finish
        return results

    def _copied_grads(self, grads: Tensors) -> Tensors:
        """Copies, in the same memory as last time if they fit."""
        if self._copies:
            torch_private.copy_(list(self._copies.values()), list(grads.values()))
            return self._copies
        with torch.inference_mode(False):
            copies = {name: grad.detach().clone() for name, grad in grads.items()}
        plain = (type(g) is Tensor and not (g.is_sparse or g.requires_grad) for g in grads.values())
        self._copies = copies if all(plain) else {}
        return copies


def _refuse_to_read(cause: str) -> NoReturn:
    raise RuntimeError(
        f"This state has no values, because the update that was to make it failed with {cause}. "
        "Go on from the state that apply_gradients was called on."
    )


def _kinds(grads: Tensors) -> list[Any]:
    return [*grads, *map(_KIND, grads.values())]


def _outside_inference_mode() -> contextlib.AbstractContextManager[Any]:
    inside = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inside else contextlib.nullcontext()


@uncompiled
def _on_reading(finish: Callable[[], None]) -> None:
    """A state may first be read inside a function that torch is compiling or transforming."""
    with torch_private.outside_transforms():
        finish()


def late_update(replica: Replica, run: context.Run) -> LateUpdate:
    kept = kept_for(replica.template, run)
    return kept.get(LateUpdate, replica, lambda: LateUpdate(replica, late_sharing(replica, run)))
