"""Spare the counting where a pass turns out to be just like the one before.

Most steps of a small model are: the loss is one mean over as many rows as last time, and every rank
says what it said then. The weights that followed from that still hold, and working them out again
would take as long as the forward. A rank sends the note that a full pass would send, and gets the
same bits, so each decides for itself. At the first difference it hands over to a full pass.
"""

from typing import Any

from ddpfn.core import metrics
from ddpfn.core.context import Context, Slice
from ddpfn.core.rows import own_dicts
from ddpfn.gradients import graph, mistakes, notes
from ddpfn.gradients.accumulate import Pass
from ddpfn.gradients.job import Begun, Job, Outcome, Routine
from ddpfn.gradients.rules import LOSS
from ddpfn.gradients.shortcut import measure
from ddpfn.util import rng, torch_private


def repeat(last: Routine, job: Job, here: Context) -> Outcome:
    """As `Pass(job, here).run(1.0)`, for a job with the `outline` of the one that gave `last`."""
    group, engine, (batch, rows) = here.run.group, job.engine, job.cut.slices[0]
    full: Pass | None = None

    def full_pass() -> Pass:
        nonlocal full
        return (full := full or Pass(job, here))

    view = Slice(group.place, False, lambda *call: full_pass().on_collective(None, *call), [])
    engine.begin()
    rng.reseed(*job.seed(0))
    heard = None
    # Activation checkpointing needs the context in backward too.
    with Context(here.settings, here.run, here.call, view):
        try:
            result = job.fn(job.replica.model, own_dicts(batch))
        except Exception as error:
            mistakes.note_rows(error, batch, rows, rows, 1, group.size)
            raise
        value, extra = result if type(result) is tuple and len(result) == 2 else (result, None)
        plain = value is result or _are_declared(extra)
        # A hook on the loss may have written to the tensor that backward starts with.
        if plain and not (full or torch_private.version(last.seed)) and measure(value) == last.mean:
            found, used = engine.examine(view, value)
            alike = used.bit_count() == len(found.leaves) and not found.opaque
            alike = alike and used == last.note.used and graph.top(value, found) == last.top
            if alike and job.changed_buffers() == last.note.changed:
                group.keep_turn()
                heard = notes.exchanged(last.note, group, job.name, last.packed)
        if same := heard is last.heard or heard == last.heard:
            total, values = last.heard.total, {LOSS: last.report(value)}
            if extra:
                values |= metrics.settle(extra, lambda: rows, "loss_fn")
            engine.backward_from(found, [value], [last.seed], total.used)
    if not same:
        return full_pass().run(1.0, Begun(view, result, heard))
    return Outcome(total, engine.finish(total.used), values, last.copies, last)


def _are_declared(extra: Any) -> bool:
    """Whether they are metrics that need no counting, as a plain scalar does."""
    return (
        type(extra) is dict
        and LOSS not in extra
        and not any(map(metrics.is_scalar, extra.values()))
    )
