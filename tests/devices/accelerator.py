"""The device that these tests run on: CUDA where there is one, and else the strict device."""

import contextlib
import functools
import warnings

import pytest
import torch

import ddpfn

if REAL := torch.cuda.is_available():
    KIND, strict = "cuda", None
else:
    import strict_device as strict

    KIND = strict.NAME

MODULE = torch.get_device_module(KIND)
#: The ranks that can each have a device of their own.
MOST = min(4, MODULE.device_count())
only_strict = pytest.mark.skipif(REAL, reason="it needs the strict device's switches")
run = functools.partial(ddpfn.run_distributed, device=KIND)


def run_sharing(step, size, **options):
    return ddpfn.run_distributed(step, size, device=f"{KIND}:0", **options)


def run_anyhow(step, size, **options):
    """On a device each if there are enough, and else on one."""
    return (run if size <= MOST else run_sharing)(step, size, **options)


def is_on_device(tensor):
    return tensor.device.type == KIND


@contextlib.contextmanager
def counting_waits():
    """Yields a list that gets, at the end, the place of each wait for the device."""
    places = []
    if REAL:
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            yield places
            torch.cuda.set_sync_debug_mode("default")
        places += [f"{w.filename}:{w.lineno}" for w in caught if "synchroniz" in str(w.message)]
    else:
        import strict_device

        before = strict_device.waits.copy()
        yield places
        places += (strict_device.waits - before).elements()


def measured(read):
    """A transform that reports `read()` after each step."""

    def transform(step):
        def measuring(state, batch):
            state, metrics = step(state, batch)
            return state, {**metrics, "measured": ddpfn.Gather([read()])}

        return measuring

    return transform
