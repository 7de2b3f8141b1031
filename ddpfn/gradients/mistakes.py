"""Notice the slips in a loss function that would otherwise pass as a wrong number."""

import dis
import re
import types
from typing import Any

from torch import Tensor, nn

from ddpfn.gradients.job import Job, Outcome
from ddpfn.loss.rules import LOSS
from ddpfn.state.replica import Replica
from ddpfn.state.template import Template
from ddpfn.util import pickling, tree
from ddpfn.util.exceptions import is_out_of_memory

_NOT_THE_ARGUMENT = (
    "The loss does not take its gradient from the model that loss_fn is given. Use that first "
    "argument rather than a model from outside, and do not detach the loss. If the outside model "
    "is meant as a fixed reference, call it under torch.no_grad(), or detach its weights."
)
DEALT = (
    "These rows were sorted by length, so they have less padding than their batch. If the model "
    "needs more, pad to a least width, or give with_sharded_sampler collate_first=True."
)


def check_leaves(leaves: list[Tensor], replica: Replica) -> None:
    if any(id(leaf) not in replica.names and replica.template.is_original(leaf) for leaf in leaves):
        raise ValueError(_NOT_THE_ARGUMENT)


def note_rows(error: Exception, batch: Any, size: int, rows: int, slices: int, ranks: int) -> None:
    """A loss that worked on a whole batch may fail on `size` rows of it."""
    if re.search("same device|on different devices|Input type .* weight type", str(error)):
        error.add_note("Move a tensor that loss_fn makes or captures with .to(ddpfn.device()).")
    elif is_out_of_memory(error):
        return
    elif slices > 1:
        cut = [path for path, leaf in tree.leaves(batch, "batch") if getattr(leaf, "ndim", 0)]
        error.add_note(
            f"loss_fn had {size} of this rank's {rows} rows. with_no_sync cut "
            f"{', '.join(cut[:12]) or 'the batch'}{', ...' * (len(cut) > 12)} along the first "
            "dimension. If one of these does not hold rows, say how to cut the batch with "
            "ddpfn.with_rows(count, cut). A slice may be padded beyond its longest row."
        )
    elif ranks > 1 and size == 1:
        error.add_note("loss_fn had one row, which was this rank's share of the batch.")


def check_evaluation(fn: Any, template: Template) -> None:
    """Without gradients there is no graph to look at, so this looks at the function's code."""
    if not isinstance(fn, types.FunctionType) or not (code := fn.__code__).co_argcount:
        return
    local = (step.argval for step in dis.get_instructions(code) if "_FAST" in step.opname)
    if code.co_varnames[0] in (*code.co_cellvars, *(name for _, name in tree.leaves([*local]))):
        return
    for name, held in pickling.parts(fn):
        if isinstance(held, nn.Module) and any(map(template.is_original, held.parameters())):
            raise ValueError(
                f"eval_step: the function ignores the model that it is given, and uses the {name}, "
                "which ddpfn never trains. Use its first argument."
            )


def check_loss(job: Job, outcome: Outcome) -> None:
    total, mine = outcome.total, outcome.metrics.get(LOSS)
    if not total.used and mine is not None and job.cut.slices and mine.total != 0:
        elsewhere = "The loss has no gradient in what wrt names. Name a part that it depends on."
        raise ValueError(_NOT_THE_ARGUMENT if job.wrt is None else elsewhere)
