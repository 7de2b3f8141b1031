"""`batches`: a step's data for a loop of the user's, and the way back from a batch to its share.

The loop gets only the batch. An audit of the `collate_fn`, and a deal, need the rest of the share.
"""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ddpfn.core import context
from ddpfn.core.context import Context, Run
from ddpfn.core.rows import to_device
from ddpfn.core.sizes import outline_of
from ddpfn.data.source import Share
from ddpfn.run import calling, preflight
from ddpfn.step import Step, StepFn, as_step
from ddpfn.util import arguments, rng, tree
from ddpfn.util.devices import CPU


def batches(step: StepFn, *, start: int = 0) -> Iterator[Any]:
    """This rank's shares of a step's data, over all its epochs, for a loop of your own.

    Inside `on_ranks` every rank must read them together, and gets as many, on its device. In a
    plain process they are the whole batches.

    Args:
        step: A step with data, from `with_sharded_sampler` or `with_batches`.
        start: How many batches to leave out, as `state.step` on a resume. Where the batches of an
            epoch can be counted beforehand, those are not read.

    Examples:
        >>> data = ddpfn.with_sharded_sampler(range(5), batch_size=3, epochs=2)
        >>> [rows.tolist() for rows in batches(data(ddpfn.train_step(loss_fn)), start=1)]
        [[3, 4], [0, 1, 2], [3, 4]]
    """
    here, start = context.current(), arguments.whole("batches", "start", start, least=0)
    feed = Feed(as_step(step, "batches"), here.run if here.loop else Run())
    if here.loop is not None:
        here.run.kept.get(Feeds, None, Feeds).add(feed)
    return feed.batches(start)


class Feed:
    """One call of `batches`."""

    def __init__(self, step: Step, run: Run) -> None:
        self.source, self._run = preflight.data_of(step, "batches"), run
        self.only_evaluates = step.trains is False
        self._step = step
        self.settings = step.settings
        #: The latest share, whose batch the loop has been given.
        self.share: Share | None = None
        self.is_open = self.is_used = False
        #: A loop may read ahead. So each share that no step has had is kept, without its batch, for
        #: as long as the loop holds that batch's first tensor.
        self.earlier = WeakIdKeyDictionary()

    def batches(self, start: int) -> Generator[Any, None, None]:
        self.is_open = True
        try:
            with contextlib.closing(self._shares(start)) as shares:
                while True:
                    # Reading seeds the generators, which are the loop's own between its steps.
                    with rng.preserved(), Context(run=self._run):
                        if (share := next(shares, None)) is None:
                            return
                    if self.share and not self.is_used:
                        for key in _first_tensor(self.share.batch):
                            self.earlier[key] = self.share._replace(batch=None, in_order=None)
                    self.share, self.is_used = self._placed(share), False
                    yield self.share.batch
        finally:
            self.is_open = False
            self.share = self.share and self.share._replace(in_order=None)

    def unless_changed(self, share: Share) -> Share:
        """`share`, which cannot be loaded again if the loop has changed its batch in place."""
        if (in_order := share.in_order) is None:
            return share
        # Before the step has it, since that may change it too.
        is_changed = share.outline != outline_of(share.batch)

        def again() -> Share | None:
            if self._run.group.any("checking the loop's batch", is_changed):
                return None
            self.share = (whole := in_order()) and self._placed(whole)
            return self.share

        return share._replace(in_order=again)

    def _placed(self, share: Share) -> Share:
        outline = outline_of(share.batch) if share.collation else None
        device = self._run.device
        batch = share.batch if device == CPU else to_device(share.batch, device)
        return share._replace(batch=batch, outline=outline)

    def _shares(self, start: int) -> Generator[Share, None, None]:
        source, per_epoch = self.source, self.source.per_epoch()
        self.settings, read = calling.reading(self._step, source, self._run)
        first, skip = divmod(start, per_epoch) if per_epoch else (0, 0)
        done = start if per_epoch else 0
        for epoch in range(first, source.epochs) if source.epochs else itertools.count(first):
            if source.steps is not None and done >= source.steps:
                return
            before, most = done, source.steps and source.steps - done
            with contextlib.closing(read(epoch, skip, most, [])) as shares:
                for share in itertools.islice(shares, most):
                    if (done := done + 1) > start:
                        yield share
            if done == before:
                raise preflight.no_batches(self._step, epoch, skip)
            skip = 0


class Feeds:
    """The latest feed of each source, oldest first."""

    def __init__(self) -> None:
        self._feeds: list[Feed] = []

    def add(self, feed: Feed) -> None:
        # A loop may build a new evaluation each time, so only a few that have ended are kept.
        ended = [one for one in self._feeds if not one.is_open and one.source is not feed.source]
        self._feeds = [
            one for one in self._feeds if one.is_open or one.earlier or one in ended[-4:]
        ] + [feed]

    def share_of(self, step: Step, batch: Any) -> tuple[Feed | None, Share]:
        """A loop may have changed its batch, which then counts as changed by the step."""
        feeds = [(feed, feed.share) for feed in reversed(self._feeds) if feed.share is not None]
        for feed, share in feeds:
            if batch is share.batch or _has_the_parts_of(batch, share.batch):
                checked, feed.is_used = feed.unless_changed(share), True
                return feed, checked if batch is share.batch else _recast(checked, batch)
        for (feed, _), key in itertools.product(feeds, _first_tensor(batch)):
            if earlier := feed.earlier.get(key):
                is_as_loaded = earlier.outline == outline_of(batch)
                return feed, _recast(earlier, batch) if is_as_loaded else earlier._replace(
                    batch=batch
                )
        for feed, share in feeds:
            is_alike = feed.is_open and feed.only_evaluates == (step.trains is False)
            if step.settings.data is feed.source or (step.settings.data is None and is_alike):
                return feed, share._replace(batch=batch, loaded=None, total=0, in_order=None)
        return None, Share(batch, None, 0)


def _first_tensor(batch: Any) -> list[Tensor]:
    tensors = (leaf for _, leaf in tree.leaves(batch) if isinstance(leaf, Tensor))
    return list(itertools.islice(tensors, 1))


def _has_the_parts_of(batch: Any, loaded: Any) -> bool:
    """As after `x, y = batch`, or `{key: value.to(device) for key, value in batch.items()}`."""
    mine, theirs = tree.children(batch), tree.children(loaded)
    if not mine or theirs is None or len(mine) != len(theirs):
        return False
    return all(a[0] == b[0] and a[1] is b[1] for a, b in zip(mine, theirs, strict=True))


def _recast(share: Share, batch: Any) -> Share:
    """`share`, with each batch that it has or can make in a container like that of `batch`."""
    collation, deal, in_order = share.collation, share.deal, share.in_order
    if collation is None:
        return share._replace(batch=batch)

    def recast(other: Any) -> Any:
        return other if (pairs := tree.children(other)) is None else tree.rebuild(batch, pairs)

    def holding_recast(made: Any) -> Any:
        return made and made._replace(batch=recast(made.batch))

    return share._replace(
        batch=batch,
        collation=collation._replace(collate=lambda rows: holding_recast(collation.collate(rows))),
        deal=deal and deal._replace(slices=[(recast(one), rows) for one, rows in deal.slices]),
        in_order=in_order and (lambda: holding_recast(in_order())),
    )
