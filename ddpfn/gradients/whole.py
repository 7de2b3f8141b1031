"""The plan Whole: every rank runs the loss on the global batch, so it may look across rows.

The work is still shared, since `split_calls.py` splits the calls of modules that treat rows apart.
"""

import functools
from typing import Any

import attrs

from ddpfn import metrics
from ddpfn.comm.group import Group
from ddpfn.core.context import CollateWhole
from ddpfn.core.rows import UnclearRows
from ddpfn.gradients import buffers, joining, single
from ddpfn.gradients.cut import UNLIMITED, Cut
from ddpfn.gradients.job import Job, Outcome
from ddpfn.gradients.notes import Saw
from ddpfn.gradients.split_calls import Splitter, bounds_for
from ddpfn.loss.plan import Plan, Whole
from ddpfn.util.exceptions import SplitError


def run(plan: Plan, job: Job) -> Outcome:
    assert plan.whole is not None
    here, slices = job.here, job.cut.most
    group = Group() if here.call.replicated else here.run.group
    if slices == UNLIMITED:
        slices = max(1, *group.gather_objects("counting the slices", len(job.cut.slices)))
    batch, rows, gathered = global_batch(plan.whole, job)
    bounds = bounds_for(group, slices, same_number=job.engine.sharded)
    splitter = Splitter(plan.whole, group, bounds, recomputes=slices > 1, gathered=gathered)
    try:
        outcome = run_split(plan, job, batch, rows, splitter)
    except joining.TooLarge as error:
        raise _stop(plan.whole, f"on the global batch, {error}") from None
    group.record("split calls", splitter.gathered)
    if splitter.differentiated:
        total = outcome.total
        outcome = outcome._replace(total=total._replace(saw=total.saw | {Saw.INNER_BACKWARD}))
    own = _own_part(outcome.metrics, job.cut.rows / (rows or 1), group)
    return outcome._replace(metrics=own, was_split=True)


def run_split(plan: Plan, job: Job, batch: Any, rows: int, splitter: Splitter) -> Outcome:
    """The pass itself, which an audit runs too."""

    def answer(name: str, values: list[Any], in_backward: bool) -> list[Any]:
        """This rank has all rows, so a collective of the loss has nothing to add."""
        if in_backward and name == buffers.BATCHNORM and splitter.synced_layers:
            raise _stop(
                splitter.whole,
                "a BatchNorm layer under activation checkpointing cannot be split so",
            )
        return values

    seed = job.seed(0, 0)  # A draw in the loss is the same on every rank.
    job = job._replace(
        fn=functools.partial(splitter.call_loss, job.fn),
        cut=Cut([(batch, rows)] if rows else [], rows, 1),
        here=attrs.evolve(job.here, call=attrs.evolve(job.here.call, replicated=True)),
        seed=lambda rank, index: seed,
        answer=answer,
    )
    with splitter.splitting(job.replica.model):
        return single.run(plan, job)


def global_batch(whole: Whole, job: Job) -> tuple[Any, int, int]:
    """As `joining.joined`, where that is faithful. A collective."""
    try:
        if job.here.run.group.any("joining the shares", job.cut.unclear is not None):
            raise UnclearRows("their rows cannot be counted")
        return joining.joined(job.share, job.cut.rows, job.here, pad=False)
    except joining.TooLarge as error:
        raise _stop(whole, str(error)) from None
    except UnclearRows as error:
        if job.here.call.collation is not None:
            raise CollateWhole(whole.reason) from None
        raise _stop(
            whole,
            f"the ranks' shares cannot be joined into one: {error}. Give every rank batches of one "
            "width, or let with_sharded_sampler make them",
        ) from None


def _stop(whole: Whole, problem: str) -> SplitError:
    return SplitError(
        f"{whole.reason} To be exact, every rank would run it on the global batch, but {problem}. "
        "For an exact result at any scale, join only the small tensors that it compares, with "
        "ddpfn.all_gather or ddpfn.all_sum, and return a metric as a Mean, Sum, Max or Gather. To "
        "let each slice see only its own rows, as DDP does, add ddpfn.with_local_statistics()."
    )


def _own_part(values: metrics.Metrics, fraction: float, group: Group) -> metrics.Metrics:
    """Every rank has the global metrics. These parts of them merge to those again."""
    own = {}
    for name, metric in values.items():
        if group.size == 1 or isinstance(metric, metrics.Max | metrics.Min):
            own[name] = metric
        elif type(metric) is metrics.Mean:
            own[name] = metrics.Mean(metric.total * fraction, metric.count * fraction)
        elif group.rank == 0:
            own[name] = metric
        elif type(metric) is metrics.Sum:
            own[name] = metrics.Sum(metric.total * 0)
    return own
