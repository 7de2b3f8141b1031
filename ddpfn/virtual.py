"""Virtual ranks: a fixed number of shares, whatever the number of processes."""

from collections.abc import Callable
from typing import Any, TypeVar

from ddpfn import metrics
from ddpfn.comm.group import Group
from ddpfn.comm.threads import Collective, Hub
from ddpfn.core.context import Call, Context, Run
from ddpfn.core.settings import Settings, Virtual
from ddpfn.state import walks
from ddpfn.util import cores

T = TypeVar("T")


def run_hosted(
    virtual: Virtual, real: Run, main: Callable[[Run], T], log: list[Collective] | None = None
) -> T:
    """Call `main` as each virtual rank that `real` hosts."""

    def one(group: Group) -> T:
        def wait_for_all() -> None:
            if group is hub.last:
                real.wait_for_all()
            group.confirm("start-up")

        return main(Run(True, group, group, real.device, real.separate, None, wait_for_all))

    hub = Hub(virtual.n, real.group, log)
    with cores.using(virtual.threads):
        return hub.run(one)


def call(
    settings: Settings, state: Any, batch: Any, step: Callable[[Context, Any, Any], Any]
) -> tuple[Any, metrics.Metrics]:
    """A direct call of `step`, with the result that a run would give."""
    assert settings.virtual is not None

    def one(run: Run) -> tuple[Any, metrics.Metrics]:
        share, rows = settings.rows.share(batch, run.group.rank, run.group.size)
        here = Context(settings, run, Call(loaded=rows))
        new, values = step(here, walks.exposed(state), share)
        return walks.exposed(new), metrics.over_ranks(values, here.call.ledger, run.group, False)

    return run_hosted(settings.virtual, Run(device=walks.device_of(state)), one)
