"""The form of a loss: what a call of it does, whatever its rows are.

A loss may change with the step, as when a term is switched on. A step whose form has something new
is audited before its update.
"""

import functools
from typing import Any

from ddpfn.loss.output import Output
from ddpfn.loss.trace import Trace
from ddpfn.util import rng


def form_of(trace: Trace, output: Output) -> set[int]:
    """A number for each function that was called, each reduction, and each way of using a term."""
    parts: set[Any] = {*trace.functions, *trace.across_rows}
    parts.update(event.site for event in trace.events if event.site[0])
    for name, (_, terms) in output.scalars.items():
        parts.update((name, t.site, t.divisor is None, len(t.curves)) for t in terms if t.factor)
    return set(map(_number, parts))


@functools.lru_cache(maxsize=4096)
def _number(part: Any) -> int:
    return rng.mix(part) >> 24
