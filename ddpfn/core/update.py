"""Make one step of the optimizer on a state's tensors, with a working copy's help."""

from torch import Tensor

from ddpfn.core import optim
from ddpfn.core.replica import Replica, Tensors
from ddpfn.util import subclasses, unread


def updated(
    replica: Replica,
    params: dict[str, Tensor],
    saved: optim.OptState,
    grads: Tensors,
    in_place: bool,
    sealed: bool,
    schedule: bool = False,
) -> tuple[dict[str, Tensor], optim.OptState]:
    """The new parameters and optimizer state. Without `in_place`, no tensor given is changed.

    `sealed` says that no user code has seen the arguments since the last step. With `schedule`,
    the scheduler steps too, and finds the new weights and slots in its optimizer.
    """
    if not in_place:
        replica.evict()
        saved = optim.copied(saved, params, None)
        if not replica.pinned:
            params = {
                n: unread.copy(t, None) if n in replica.trainable else t for n, t in params.items()
            }
    stepper = replica.stepper
    if not sealed:
        stepper.forget()
    if not replica.pinned and stepper.step_fused(params, saved, grads, keep=sealed and in_place):
        return params, saved
    replica.bind_params(params, trusted=sealed)
    stepper.bind(saved)
    # Some optimizers use the gradient as scratch space.
    _step(replica, params, grads, copy=not (sealed or stepper.is_adam))
    if schedule:
        stepper.scheduler.step()
    replica.bound = params = _read(replica, params, in_place)
    return params, stepper.read()


def _step(replica: Replica, params: Tensors, grads: Tensors, copy: bool) -> None:
    kept = [(param, param.grad) for param in replica.trainable.values()]
    try:
        for name, param in replica.trainable.items():
            grad = optim.laid_out_like(params[name], grads.get(name))
            param.grad = grad.detach().clone() if copy and grad is not None else grad
        replica.bound = None
        replica.stepper.step()
    finally:
        for param, grad in kept:
            param.grad = grad


def _read(replica: Replica, params: dict[str, Tensor], in_place: bool) -> dict[str, Tensor]:
    """`params` with the values that the optimizer has left in the working copy."""
    live = replica.trainable.items()
    if params is replica.housed:  # The optimizer may have given them other memory.
        params.update({name: param.detach() for name, param in live})
    elif replica.pinned:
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
