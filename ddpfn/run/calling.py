"""One call of the outermost step on a rank's share, in the built-in loop or in the user's."""

import functools
from typing import Any, NamedTuple

import attrs

from ddpfn import metrics
from ddpfn.checks import scalars
from ddpfn.core.context import Call, CollateWhole, Context, Run, Usage
from ddpfn.core.rows import UnclearRows, to_device
from ddpfn.core.settings import Settings
from ddpfn.core.sizes import outline_of
from ddpfn.data.source import Reader, Share, Source
from ddpfn.state import walks
from ddpfn.state.replica import finish_updates
from ddpfn.step import Step, enter
from ddpfn.util import memo, schedule
from ddpfn.util.devices import CPU
from ddpfn.util.exceptions import SplitError


def reading(step: Step, source: Source, run: Run) -> tuple[Settings, Reader]:
    """The step's settings, with what the data can tell about its rows, and this rank's reader."""
    example = functools.partial(source.few_rows, Context(step.settings, run), False)
    rows = attrs.evolve(step.settings.rows, example=functools.cache(example))
    settings = attrs.evolve(step.settings, rows=rows)
    inside = step.innermost_settings()  # A closure of the user's may stand round with_no_sync.
    for_data = attrs.evolve(settings, slicing=inside.slicing, compile=inside.compile)
    return settings, source.reader(Context(for_data, run))


class Caller(NamedTuple):
    step: Step
    settings: Settings
    run: Run
    #: As in `Call`.
    usage: Usage
    owner: Any
    replicated: bool
    is_direct: bool = False

    def __call__(
        self, state: Any, share: Share, count: int, idle: int = 0
    ) -> tuple[Share, Call, Any, metrics.Metrics]:
        """The `count`-th call. It returns the share that it has used, which may be another."""
        while True:
            call = self._call_on(share, walks.clock(state), idle)
            try:
                after, values = self._enter(Context(self.settings, self.run, call), state, count)
                break
            except CollateWhole as request:
                reason = str(request)
            share = self._collated_whole(state, share, reason)
        if call.used_deal and not any(call.used_deal) and call.places is None:
            share.decline()
        return share, call, after, values

    def _call_on(self, share: Share, clock: int, idle: int) -> Call:
        is_built_in, outline = self.step.is_built_in, share.outline
        if outline is None and share.deal and not is_built_in:
            outline = outline_of(share.batch)
        is_there = self.run.device == CPU
        return Call(
            batch=share.batch if is_there else to_device(share.batch, self.run.device),
            loaded=share.loaded,
            total=share.total or None,
            replicated=self.replicated,
            is_built_in=is_built_in,
            is_direct=self.is_direct,
            clock=clock,
            idle=idle,
            usage=self.usage,
            collation=share.collation,
            collated_whole=share.collated_whole,
            deal=share.deal,
            outline=outline,
            longest=share.longest,
            owner=self.owner,
        )

    def _enter(self, here: Context, state: Any, count: int) -> tuple[Any, metrics.Metrics]:
        step = self.step
        if step.is_built_in or not schedule.is_due(count):
            return enter(step, here, state)
        # Such a step may be run again, and may return scalars of its own.
        watched = attrs.evolve(step, fn=scalars.Watch(here).around(step.fn))
        with memo.restored(step.fn, only_after=CollateWhole):
            return enter(watched, here, state)

    def _collated_whole(self, state: Any, share: Share, reason: str) -> Share:
        """The share for a second try of this step. A collective."""
        ways_out = "To let each rank collate its own rows, add ddpfn.with_local_statistics()."
        is_spent = any(map(walks.is_spent, walks.states_in(state)))
        finish_updates(self.run)
        try:
            again = None if is_spent or share.in_order is None else share.in_order()
        except UnclearRows as error:
            raise SplitError(
                f"{reason} To be exact, the global batch would be collated whole and then cut. "
                f"{error} {ways_out}"
            ) from None
        if again is None:
            raise SplitError(
                f"{reason} Pass collate_first=True to with_sharded_sampler. {ways_out}".lstrip()
            )
        if reason and self.run.first_time(reason):
            self.run.remarks.append(
                f"{reason} So every rank loads and collates the whole global batch, and cuts its "
                "share from that. For less work, mask padding, and draw at random in the dataset."
            )
        return again
