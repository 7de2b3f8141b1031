"""Virtual ranks: a fixed number of shares, whatever the number of processes."""

from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import torch

from ddpfn.comm.group import Group
from ddpfn.comm.threads import Collective, Hub
from ddpfn.core import context, metrics
from ddpfn.core.state import disowned, states_in
from ddpfn.core.step import Step, check_used, enter
from ddpfn.util import cores
from ddpfn.util.cuts import even_parts

T = TypeVar("T")


@attrs.frozen
class Virtual:
    """The arguments of `with_virtual_ranks`."""

    n: int
    threads: int

    def spread(
        self,
        real: context.Run,
        main: Callable[[context.Run], T],
        log: list[Collective] | None = None,
    ) -> T:
        """Call `main` as each virtual rank that `real` hosts."""

        def one(group: Group) -> T:
            def wait_for_all() -> None:
                if group is hub.last:
                    real.wait_for_all()
                group.exchange("start-up")

            run = context.Run(True, group, device=real.device, separate=real.separate)
            run.wait_for_all = wait_for_all
            return main(run)

        hub = Hub(self.n, real.group, log)
        with cores.using(self.threads):
            return hub.run(one)

    def call(self, step: Step, state: Any, batch: Any) -> tuple[Any, metrics.Metrics]:
        """A direct call, with the result that a run would give."""
        rule = context.Scope(step.settings).rows
        rows = rule.count(batch)

        def one(run: context.Run) -> tuple[Any, metrics.Metrics]:
            start, stop = even_parts(rows, self.n)[run.group.rank]
            part = rule.cut(batch, rows, start, stop) if stop > start else rule.empty(batch, rows)
            call = context.Call(part, stop - start)
            with context.Scope(step.settings, run, call) as here:
                new, values = enter(step, here, disowned(state), part)
                check_used(here, step)
            mine = metrics.own(values, call.merged, run.group.rank)
            parts = run.group.gather_objects("merging the metrics", mine)
            return disowned(new), metrics.merge_ranks(parts, replicated=False)

        devices = [p.device for one in states_in(state) for p in one.params.values()]
        return self.spread(context.Run(device=next(iter(devices), torch.device("cpu"))), one)
