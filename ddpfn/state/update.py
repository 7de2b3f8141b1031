"""One step of the optimizer on a state's tensors, and the rule for when it overwrites them.

**An update overwrites a tensor only if nothing else holds its memory, and otherwise clones it.**

- A step that donates its state, as a built-in one does, is taken to hold nothing, and is updated at
  once. Before such a step, the run clones whatever a hook has kept: see `Held.before_step`.
- In any other step of a run, the update is put off until its result is read, the model is used
  again, or the step returns. What is still held by then is cloned.
- Inside `on_ranks` the user's loop holds the state, so the update of any step is put off, and
  beyond the step's return.
- In any other direct call, and where `_can_wait` says no, it runs at once on clones of everything.

Putting an update off is what spares the copy. While a step runs, it holds its old state. Once it
has returned, that state is usually gone.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Set
from typing import Any, NoReturn

import torch
from torch import Tensor

from ddpfn.core.collectives import uncompiled
from ddpfn.core.context import Context
from ddpfn.state import optim
from ddpfn.state.optim import OptState
from ddpfn.state.replica import Replica, Tensors
from ddpfn.util import dtensor, profiling, subclasses, torch_private, tree, unread
from ddpfn.util.exceptions import summary

Params = dict[str, Tensor]


class Lease:
    """What is known about some tensors. All the states that hold those tensors share one."""

    #: The run made the tensors, and no code that might keep them has had them since.
    private = False
    #: The present step has asked a state for the weights, or has supplied them.
    weights_were_read = True
    #: Some code has ever been given the tensors, and so may hold one without any of the states.
    was_opened = True
    #: An update has overwritten the tensors, so reading any of those states is an error.
    spent = False
    #: The tensors are unread or on the host, and go to this device when they are first asked for.
    bound_for: torch.device | None = None
    #: It must be called before they are read, and makes the update that has been put off.
    finish: Callable[[], None] | None = None

    def __init__(self, private: bool = False, bound_for: torch.device | None = None) -> None:
        self.private, self.bound_for = private, bound_for

    def expose(self) -> None:
        """Call it before code that might keep the tensors gets them."""
        self.private, self.weights_were_read, self.was_opened = False, True, True

    def __getstate__(self) -> Any:
        return {"spent": self.spent}  # Whoever unpickles a state may keep it.


def updated(
    replica: Replica, params: Params, saved: OptState, old: Lease, grads: Tensors, here: Context
) -> tuple[Params, OptState, Lease]:
    """The parameters, optimizer state and lease that follow those given."""
    stepper, is_built_in = replica.stepper, here.call.is_built_in
    scheduled_by_a_hook = replica.template.needs_metric or here.settings.schedule
    steps_scheduler = bool(stepper.schedulers) and not scheduled_by_a_hook
    next_schedule: OptState = {}
    if steps_scheduler and stepper.schedules_apart:
        # It may raise, or call a lambda of the user's, so it never waits with the update.
        next_schedule, steps_scheduler = stepper.next_schedule(saved, stepper.due(grads)), False

    donated = here.run.active and (
        here.settings.donation or (is_built_in and not here.call.is_direct)
    )
    new = Lease(private=donated)
    new.weights_were_read = new.was_opened = False
    if here.run.active and not donated and _can_wait(replica, params, grads):
        return *_put_off(replica, params, saved, grads, next_schedule, old, new, is_built_in), new

    in_place = donated and old.private
    if not is_built_in:  # The step may have edited the dicts that the working copy was last given.
        replica.forget_edits()
    if in_place:
        old.spent = True
    else:
        params, saved = _cloned(replica, params, saved)
    # Some optimizers use the gradient as scratch space.
    copies_grads = not (is_built_in or stepper.is_adam)
    params, saved = _step(replica, params, saved, grads, in_place, copies_grads, steps_scheduler)
    if not donated:
        stepper.accepted_grads = _kinds(grads)
    return params, saved | next_schedule if next_schedule else saved, new


# An update that is put off.


def _can_wait(replica: Replica, params: Tensors, grads: Tensors) -> bool:
    """Whether no code could tell when the update is made.

    The optimizer may refuse gradients that are unlike their parameters, such as sparse ones, and a
    step may catch that. So the first update with those is made at once.
    """
    if replica.wrapper_owns_params or not replica.stepper.is_plain:
        return False
    alike = (
        (grad.dtype, grad.device, grad.layout) == (param.dtype, param.device, param.layout)
        for name, grad in grads.items()
        for param in [params[name]]
    )
    return all(alike) or _kinds(grads) == replica.stepper.accepted_grads


def _kinds(grads: Tensors) -> list[Any]:
    return [(name, grad.dtype, grad.device, grad.layout) for name, grad in grads.items()]


def _put_off(
    replica: Replica,
    params: Params,
    saved: OptState,
    grads: Tensors,
    next_schedule: OptState,
    old: Lease,
    new: Lease,
    is_built_in: bool,
) -> tuple[Params, OptState]:
    """Empty dicts, which are filled when either lease or the working copy finishes the update.

    `next_schedule` is what the scheduler, which has stepped already, changes in `saved`.
    """
    results: tuple[Params, OptState] = {}, {}
    claim = Claim(params, saved, params.keys() - replica.trainable.keys())
    # Where only states can hold the tensors, it is enough to see later whether any is left.
    only_states_hold = is_built_in and not old.was_opened
    if not only_states_hold:
        claim.take()
        claim.guard(old.weights_were_read)
    if not is_built_in:  # The step may change them.
        grads = {name: torch_private.snapshot(grad) for name, grad in grads.items()}
    inputs = [(claim, grads)]  # In a list, so that they are freed as soon as the update is made.
    old_lease = weakref.ref(old)

    def make(claim: Claim, grads: Tensors) -> None:
        if not only_states_hold or old_lease() is not None:
            replica.let_go()
            claim.take()
            claim.clone_shared()
        made = _step(replica, claim.params, claim.saved, grads, in_place=True)
        results[0].update(made[0])
        results[1].update(made[1], **next_schedule)

    def finish() -> None:
        with replica.updating, _outside_inference_mode():
            if not inputs:  # Another thread has made it.
                return
            try:
                make(*inputs.pop())
                new.finish = None
            except BaseException as error:
                new.finish = functools.partial(_refuse_to_read, summary(error))
                raise
            finally:
                replica.unfinished = None
                if (lease := old_lease()) is not None:
                    lease.finish = None

    replica.unfinished, new.finish = finish, functools.partial(_on_reading, finish)
    # Without copy-on-write, which only the CPU has, reading the old state must finish the update.
    is_lazy = not only_states_hold and all(weight.is_cpu for weight in params.values())
    old.finish = None if is_lazy else new.finish
    return results


def _refuse_to_read(cause: str) -> NoReturn:
    raise RuntimeError(
        f"This state has no values, because the update that was to make it failed with {cause}. "
        "Go on from the state that apply_gradients was called on."
    )


def _outside_inference_mode() -> contextlib.AbstractContextManager[Any]:
    inside = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inside else contextlib.nullcontext()


@uncompiled
def _on_reading(finish: Callable[[], None]) -> None:
    """A state may first be read inside a function that torch is compiling or transforming."""
    with torch_private.outside_transforms():
        finish()


class Claim:
    """A hold on a state's trained tensors, which outlasts that state.

    After `take`, each is a lazy copy where torch can make one, which is only on the CPU, and else a
    second name for the same memory. After `clone_shared`, writing to them affects no other holder.
    """

    def __init__(self, params: Params, saved: OptState, frozen: Set[str]) -> None:
        self.params, self.saved, self._trained = params, saved, params.keys() - frozen
        self._versions: list[tuple[weakref.ref[Tensor], int]] = []
        self._is_taken = False

    def take(self) -> None:
        if not self._is_taken:
            params, self._is_taken = self.params, True
            self.params = {n: self._hold(t) if n in self._trained else t for n, t in params.items()}
            self.saved = optim.copied(self.saved, params, None, self._hold)

    def _hold(self, tensor: Tensor, _: object = None) -> Tensor:
        if (held := torch_private.lazy_copy(tensor)) is not None:
            return held
        if type(tensor) is not Tensor and not dtensor.is_sharded(tensor):
            return unread.copy(tensor, None)  # Its class may keep values anywhere.
        if not (held := tensor.detach()).is_inference():
            self._versions.append((weakref.ref(held), torch_private.version(held)))
        return held

    def guard(self, weights_were_read: bool) -> None:
        """Copy now what a step could change unseen, through `.data` or NumPy.

        An accelerator's slots are left. They are most of its memory, and hardly ever written to.
        """

        def copied(tensor: Tensor, wanted: bool = False) -> Tensor:
            lazy = tensor.layout == torch.strided and torch_private.is_snapshot(tensor)
            return unread.copy(tensor, None) if (wanted or tensor.is_cpu) and not lazy else tensor

        self._replace(functools.partial(copied, wanted=weights_were_read), copied)

    def clone_shared(self) -> None:
        """Clone what has another holder. One at a time, so that a clone frees its original."""
        held = ((tensor(), version) for tensor, version in self._versions)
        if any(t is not None and torch_private.version(t) != version for t, version in held):
            raise RuntimeError(
                "A tensor of a state was changed in place after apply_gradients, which had yet to "
                "read it. Clone the tensor, and change the clone."
            )
        self._replace(_own, _own)

    def _replace(
        self, weight: Callable[[Tensor], Tensor], slot: Callable[[Tensor], Tensor]
    ) -> None:
        params, slots = self.params, self.saved["slots"]
        for name in self._trained:
            params[name] = weight(params[name])
        for name in slots:
            slots[name] = tree.map_tensors(slot, slots[name])


def _own(tensor: Tensor) -> Tensor:
    alone = tensor.layout == torch.strided and torch_private.is_sole_holder(tensor)
    return tensor if alone else unread.copy(tensor, None)


# The optimizer's step.


def _cloned(replica: Replica, params: Params, saved: OptState) -> tuple[Params, OptState]:
    """What a step would overwrite. A wrapper that owns the parameters has its own weights."""
    replica.copy_out_params()
    saved = optim.copied(saved, params, None)
    if replica.wrapper_owns_params:
        return params, saved
    return {
        n: unread.copy(t, None) if n in replica.trainable else t for n, t in params.items()
    }, saved


def _step(
    replica: Replica,
    params: Params,
    saved: OptState,
    grads: Tensors,
    in_place: bool,
    copies_grads: bool = False,
    steps_scheduler: bool = False,
) -> tuple[Params, OptState]:
    """Point the working copy at these tensors, and call its optimizer's `step`.

    With `steps_scheduler`, that steps too, and finds the new weights and slots in its optimizer.
    """
    stepper, due = replica.stepper, replica.stepper.due(grads)
    replica.bind_params(params, trusted=True)
    stepper.bind(saved)
    before = [(param, param.grad) for param in replica.trainable.values()]
    try:
        for name, param in replica.trainable.items():
            grad = optim.laid_out_like(params[name], grads.get(name))
            param.grad = grad.detach().clone() if copies_grads and grad is not None else grad
        replica.bound = None
        with profiling.named("update"):
            stepper.step(due)
    finally:
        for param, grad in before:
            param.grad = grad
    if steps_scheduler:
        stepper.step_schedulers(due)
    replica.bound = params = _new_params(replica, params, in_place)
    return params, stepper.read()


def _new_params(replica: Replica, params: Params, in_place: bool) -> Params:
    """`params` with the values that the optimizer has left in the working copy."""
    live = replica.trainable.items()
    if params is replica.aliased:  # The optimizer may have given them other memory.
        params.update({name: param.detach() for name, param in live})
    elif replica.wrapper_owns_params:
        new = {n: params[n].copy_(p.detach()) if in_place else p.detach().clone() for n, p in live}
        params = {**params, **new}
    else:  # An optimizer may assign to `param.data`, rather than change it in place.
        moved = {n: subclasses.copy(p, None) for n, p in live if _has_moved(p, params[n])}
        if moved:
            replica.bind_params(params := {**params, **moved})
    return params


def _has_moved(param: Tensor, given: Tensor) -> bool:
    if address := param.data_ptr():
        return address != given.data_ptr()
    return subclasses.addresses(param) != subclasses.addresses(given)  # It may be composite.
