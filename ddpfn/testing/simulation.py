"""Many ranks in the caller's process."""

import attrs

from ddpfn import virtual
from ddpfn.comm.group import Group
from ddpfn.comm.threads import MOST_RANKS, Collective, Hub
from ddpfn.core import context
from ddpfn.launch.ending import Ending
from ddpfn.run import endings, preflight
from ddpfn.run.loop import train
from ddpfn.run.progress import Reporter
from ddpfn.run.result import Result
from ddpfn.run.start import Host
from ddpfn.step import StepFn, as_step
from ddpfn.util import arguments, cores, rng

__all__ = ["Collective", "Simulation", "simulate"]


@attrs.frozen(eq=False, repr=False)
class Simulation(Result):
    """A `Result` that also says what the ranks sent.

    Attributes:
        collectives: Each `Collective`, in order.
    """

    collectives: list[Collective] = attrs.field(kw_only=True)


def simulate(step: StepFn, world_size: int) -> Simulation:
    """Run the real loop on simulated ranks, on the CPU, in this process.

    The ranks are threads that take turns, so a run is deterministic, a debugger works, and a
    collective that would hang raises at once. Wrappers and meshes need `run_distributed`.

    Examples:
        >>> data = ddpfn.with_sharded_sampler(torch.utils.data.TensorDataset(*batch), 2)
        >>> train = ddpfn.compose(ddpfn.train_step(loss_fn), ddpfn.with_state(state), data)
        >>> [c.step for c in simulate(train, 3).collectives if c.kind == "gradients"]
        [1, 2, 3]
    """
    composed = as_step(step, "simulate")
    size = arguments.whole("simulate", "world_size", world_size, most=MOST_RANKS)
    preflight.check(composed, size, "simulate")
    settings = composed.settings
    for name, used in (("wrap_with", settings.wrap), ("with_mesh", settings.mesh)):
        if used:
            raise ValueError(
                f"simulate: {name} needs a process group, and torch's public API has none for "
                "threads. Use real processes: run_distributed, or assert_equivalent with "
                "processes=True."
            )
    log: list[Collective] = []
    reporter, ending = Reporter(settings, progress=False), Ending(settings.checkpoints is not None)
    with reporter, ending, cores.using(cores.per_rank(size)):
        host = Host(reporter, rng.save(), ending.stops, timed=False)

        def main(run: context.Run) -> endings.Outcome:
            return train(composed, run, host)

        if settings.virtual:
            outcome = virtual.run_hosted(settings.virtual, context.Run(), main, log)
        else:
            outcome = Hub(size, Group(), log).run(lambda group: main(context.Run(True, group)))
        result = endings.concluded(outcome, ending, composed)
    return Simulation(**attrs.asdict(result, recurse=False), collectives=log)
