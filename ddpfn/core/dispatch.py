"""Choose how an update is made: in place or on a copy, now or later, alone or split over ranks."""

from torch import Tensor

from ddpfn.core import context, optim
from ddpfn.core.late_update import late_update
from ddpfn.core.one_update import one_update
from ddpfn.core.ownership import Lease
from ddpfn.core.replica import Replica, Tensors
from ddpfn.core.shared_update import shared_update
from ddpfn.core.update import updated


def dispatched(
    replica: Replica,
    params: dict[str, Tensor],
    saved: optim.OptState,
    old: Lease,
    grads: Tensors,
    here: context.Context,
) -> tuple[dict[str, Tensor], optim.OptState, Lease]:
    """The parameters, optimizer state and lease that follow those given."""
    settings, sealed, group = here.settings, here.call.sealed, here.run.group
    stepper, scheduled = replica.stepper, {}
    stepped_elsewhere = replica.template.needs_metric or settings.schedule
    schedule = stepper.scheduler is not None and not stepped_elsewhere
    if schedule and stepper.schedules_apart:
        # It may raise, or call a lambda of the user's. So every rank steps its own, and at once.
        scheduled, schedule = stepper.next_schedule(saved), False
    in_place, new = old.for_update(here)
    alike = settings.virtual and in_place and (one := one_update(replica, here.run)).applies(here)
    may_wait = here.run.active and not (in_place or new.private)
    late = late_update(replica, here.run) if may_wait else None
    if late and late.can_put_off(params, grads, old):
        return *late.put_off(params, saved, grads, scheduled, old, new), new

    def update() -> tuple[dict[str, Tensor], optim.OptState]:
        may_share = sealed and in_place and not (schedule or replica.is_small(params))
        if may_share and (alike or group is group.processes):
            shared = shared_update(replica.template, here.run)
            return shared.updated(params, saved, grads, here)
        return updated(replica, params, saved, grads, in_place, sealed, schedule)

    params, saved = one.updated(update, group) if alike else update()
    if late:
        late.accept(grads)
    return params, saved | scheduled if scheduled else saved, new
