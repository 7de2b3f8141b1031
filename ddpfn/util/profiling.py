"""Name the parts of a step for torch's profiler."""

import contextlib
from typing import Any

import torch

from ddpfn.util import torch_private

_NOTHING = contextlib.nullcontext()


def named(part: str) -> contextlib.AbstractContextManager[Any]:
    """A range called `ddpfn.<part>`. Making one with no profiler on would slow a small step."""
    is_on = torch_private.is_profiling()
    return torch.profiler.record_function(f"ddpfn.{part}") if is_on else _NOTHING
