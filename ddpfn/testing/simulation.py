"""Many ranks in the caller's process."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import attrs

from ddpfn import virtual
from ddpfn.comm.group import Group
from ddpfn.comm.threads import MOST_RANKS, Collective, Hub
from ddpfn.core import context
from ddpfn.launch.ending import Ending
from ddpfn.run import endings, own_loop, preflight
from ddpfn.run.loop import train
from ddpfn.run.progress import Reporter
from ddpfn.run.result import Result
from ddpfn.run.start import Host
from ddpfn.step import StepFn, as_step
from ddpfn.util import arguments, cores, rng

__all__ = ["Collective", "Simulation", "simulate"]
T = TypeVar("T")


@attrs.frozen(eq=False, repr=False)
class Simulation(Result):
    """A `Result` that also says what the ranks sent.

    Attributes:
        collectives: Each `Collective`, in order.
    """

    collectives: list[Collective] = attrs.field(kw_only=True)


@overload
def simulate(step: StepFn, world_size: int) -> Simulation: ...
@overload
def simulate(step: Callable[[], T], world_size: int) -> T: ...
def simulate(step: Any, world_size: int) -> Any:
    """Run the real loop on simulated ranks, on the CPU, in this process.

    The ranks are threads that take turns, so a run is deterministic, a debugger works, and a
    collective that would hang raises at once. Wrappers and meshes need real processes.

    Args:
        step: A step with data, or a function as for `on_ranks`, whose value it then returns.
        world_size: The number of ranks.

    Examples:
        >>> data = ddpfn.with_sharded_sampler(torch.utils.data.TensorDataset(*batch), 2)
        >>> train = ddpfn.compose(ddpfn.train_step(loss_fn), ddpfn.with_state(state), data)
        >>> [c.step for c in simulate(train, 3).collectives if c.kind == "gradients"]
        [1, 2, 3]
    """
    size = arguments.whole("simulate", "world_size", world_size, most=MOST_RANKS)
    if callable(step) and preflight.takes_no_arguments(step):
        return _simulate_function(step, size)
    composed = as_step(step, "simulate")
    preflight.check(composed, size, "simulate")
    settings = composed.settings
    preflight.check_needs_no_processes(settings)
    log: list[Collective] = []
    reporter, ending = Reporter(settings, shown=False), Ending(settings.checkpoints is not None)
    with reporter, ending, cores.using(cores.per_rank(size)):
        host = Host(
            reporter, rng.save(), ending.stops, timed=False, is_virtual=bool(settings.virtual)
        )

        def main(run: context.Run) -> endings.Outcome:
            return train(composed, run, host)

        if settings.virtual:
            outcome = virtual.run_hosted(settings.virtual, context.Run(), main, log)
        else:
            outcome = Hub(size, Group(), log).run(lambda group: main(context.Run(True, group)))
        result = endings.concluded(outcome, ending, composed)
    return Simulation(**attrs.asdict(result, recurse=False), collectives=log)


def _simulate_function(fn: Callable[[], T], size: int) -> T:
    with Ending(saves=False) as ending, cores.using(cores.per_rank(size)):
        host = Host(None, rng.save(), ending.stops, timed=False)

        def main(group: Group) -> endings.Outcome:
            return own_loop.run_function(fn, False, context.Run(True, group), host)

        return endings.value_of(Hub(size, Group(), []).run(main), ending, fn)
