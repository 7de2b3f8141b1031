"""`assert_equivalent`: compare runs at other world sizes with one process, step by step."""

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import torch

from ddpfn.core import context
from ddpfn.core.rows import Rows
from ddpfn.data.self_sharded import Batches, Shard
from ddpfn.run import preflight
from ddpfn.run.api import run_distributed
from ddpfn.run.code import Code
from ddpfn.run.companions import Companions
from ddpfn.run.result import Result
from ddpfn.step import Step, StepFn, as_step
from ddpfn.testing import causes
from ddpfn.testing.simulation import simulate
from ddpfn.testing.trace import Frame, Mismatch, Tolerance, traced
from ddpfn.transforms.run import with_state
from ddpfn.util import arguments, tree
from ddpfn.util.exceptions import Drift, SplitError, SplitWarning

_WHERE = "assert_equivalent"


def assert_equivalent(
    step: StepFn,
    world_sizes: Iterable[int] = (2, 3),
    *,
    steps: int | None = 3,
    rtol: float | None = None,
    processes: bool = False,
) -> None:
    """Check that a composed step gives one process's gradients, states and metrics.

    The one process uses no micro-batches and no wrapper. Gradients are compared before the
    optimizer sees them, so Adam cannot hide a wrong scale. Random draws are held still. Hooks, logs
    and checkpoints are off,
    and each validation step is checked by itself. With `with_batches`, one process's batches are
    cut among the ranks.

    Args:
        step: A step with its state and data.
        world_sizes: Those to compare.
        steps: How many batches to run, or None for the whole run.
        rtol: The error allowed, relative to a tensor's norm. By default it suits the dtype.
        processes: Use real processes rather than simulated ranks. Wrappers need them.

    Raises:
        AssertionError: With the first step and tensor that differ, and the likely cause.
    """
    __tracebackhide__ = True
    whole = as_step(step, _WHERE)
    sizes = [arguments.whole(_WHERE, "each world size", size) for size in world_sizes]
    if not sizes:
        raise ValueError(f"{_WHERE}: give at least one world size.")
    rtol = None if rtol is None else arguments.finite(_WHERE, "rtol", rtol)
    processes = arguments.flag(_WHERE, "processes", processes)
    preflight.check(whole, max(sizes), _WHERE)
    subject = _shortened(whole, steps if steps is None else arguments.whole(_WHERE, "steps", steps))
    virtual = subject.settings.virtual is not None
    one = attrs.evolve(subject.settings, wrap=None, mesh=None, plain=not virtual, audit=True)
    plain = attrs.evolve(subject, settings=one)
    frames: list[Frame] = []
    with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"):
        # Virtual ranks split a batch alike at every world size, so only the audit sees that split.
        warnings.simplefilter("error" if virtual else "ignore", SplitWarning)
        try:
            expected = _handing_nothing_back(simulate, traced(plain, frames, None), 1)
        except (SplitError, SplitWarning) as warning:
            raise AssertionError(f"Virtual ranks differ from one process. {warning}") from None
        tolerance = Tolerance.of(
            rtol, expected.state, {dtype for frame in frames for dtype in frame.still.dtypes}
        )
        for size in sizes:
            follower = traced(subject, frames, tolerance)
            try:
                run = functools.partial(run_distributed, device="cpu", progress=False)
                runner = functools.partial(_handing_nothing_back, run if processes else simulate)
                _compare_metrics(runner(follower, size), expected, tolerance)
                if any(frame.still.drew for frame in frames):
                    runner(subject, size)  # Real draws may part the replicas.
                continue
            except SplitError as error:
                raise AssertionError(f"World size {size} stops. {error}") from None
            except Mismatch as error:
                found = error
            except Drift as error:
                found = Mismatch(len(frames), "replicas", str(error))
            with Companions(Code.of(whole), None).restored():
                frame = frames[found.step - 1]
                cause = causes.explain(found, plain, subject, frame, size, tolerance)
            raise AssertionError(
                f"World size {size} differs from one process at step {found.step}: {found.text}.\n"
                f"Likely cause: {cause}"
            ) from None
    for hook in whole.settings.hooks:
        if hook.validates is not None:
            try:
                validation = with_state(expected.state)(hook.validates)
                assert_equivalent(validation, sizes, steps=steps, rtol=rtol, processes=processes)
            except AssertionError as error:
                raise AssertionError(f"In {hook.text}:\n{error}") from None


def _handing_nothing_back(run: Callable[[Step, int], Result], step: Step, size: int) -> Result:
    with Companions(Code.of(step), step.settings.state).restored():
        return run(step, size)


def _shortened(step: Step, steps: int | None) -> Step:
    """`step` for a few batches, with nothing that acts between them."""
    settings, source = step.settings, preflight.data_of(step, _WHERE)
    if steps is not None:
        source = source.lasting(source.epochs, min(steps, source.steps or steps))
    if isinstance(source, Batches) and not settings.virtual:
        source = attrs.evolve(source, make=functools.partial(_cut_batches, source, settings.rows))
    quiet = attrs.evolve(
        settings, hooks=(), schedule=None, checkpoints=None, logging=None, outputs=None
    )
    return attrs.evolve(step, settings=attrs.evolve(quiet, data=source))


def _cut_batches(source: Batches, rows: Rows, shard: Shard) -> Iterator[Any]:
    batches = source.own_batches(attrs.evolve(shard, rank=0, world_size=1))
    while True:
        with context.Context():
            batch, _ = next(batches, (batches, None))
        if batch is batches:
            return
        yield rows.share(batch, shard.rank, shard.world_size)[0] if shard.world_size > 1 else batch


def _compare_metrics(got: Result, expected: Result, tolerance: Tolerance) -> None:
    count = len(expected.history)
    if len(got.history) != count:
        raise Mismatch(1, "metrics", f"it ran {len(got.history)} steps, not {count}")
    pairs = list(enumerate(zip(got.history, expected.history, strict=True), 1))
    pairs += [(count, pair) for pair in zip(got.epochs, expected.epochs, strict=True)]
    for step, sides in pairs:
        ours, theirs = (dict(tree.leaves(side, "metrics")) for side in sides)
        for path in ours | theirs:
            if problem := tolerance.metric(ours.get(path), theirs.get(path)):
                raise Mismatch(step, "metrics", f"{path} {problem}")
