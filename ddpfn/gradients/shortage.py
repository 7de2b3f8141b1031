"""When one rank runs out of memory in a pass, bring all ranks out of that pass, in step.

The rank interrupts the next exchange of the others, and all drop the sums that they have begun. The
same serves a loss that fails on a dealt slice, which may be too narrow for it.
"""

import pickle
import traceback
from typing import NamedTuple, NoReturn

from ddpfn.comm.group import Interrupted
from ddpfn.gradients.cut import bulk
from ddpfn.gradients.job import Job
from ddpfn.util.exceptions import is_out_of_memory, summary


class Report(NamedTuple):
    """What a rank tells the others when it has run out."""

    rank: int
    text: str
    is_out_of_memory: bool
    #: The `bulk` of its largest slice that has more than one group of rows, or 0 if none has.
    size: int


class Shortage(BaseException):
    """All ranks raise it together. It is no Exception, so that no check takes it for a finding."""

    def __init__(self, reports: list[Report], own: BaseException | None) -> None:
        self.reports, self.own = reports, own


class OwnShortage(BaseException):
    """Takes this rank's error out of the pass, whose frames hold the memory."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def share(cause: OwnShortage | Interrupted, job: Job, group_size: int) -> NoReturn:
    group, own = job.here.run.group, None
    cause.__traceback__ = cause.__context__ = None  # Their frames hold the memory.
    if isinstance(cause, OwnShortage):
        own = cause.error
        own.add_note(f"In the pass:\n{''.join(traceback.format_tb(own.__traceback__)).rstrip()}")
        own.__traceback__ = own.__context__ = own.__cause__ = None
        job.engine.begin()
        sizes = (bulk(batch, rows) for batch, rows in job.cut.slices if rows > group_size)
        report = Report(group.rank, summary(own), is_out_of_memory(own), max(sizes, default=0))
        cause = group.interrupt(pickle.dumps(report))
    job.engine.begin()
    raise Shortage(list(map(pickle.loads, cause.messages)), own) from None
