"""Seed, save and restore the global generators of torch, NumPy and `random`."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ddpfn.util import devices


def mix(*key: Any) -> int:
    """A seed that depends on every part of `key`, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=7).digest())


def reseed_torch(*key: Any) -> int:
    seed = mix(*key)
    # torch.manual_seed would also visit every backend and every device of this machine.
    torch.default_generator.manual_seed(seed)
    if module := devices.accelerator_in_use():
        module.manual_seed(seed)
    return seed


def reseed(*key: Any) -> None:
    seed = reseed_torch(*key)
    random.seed(seed)
    # The upper bits: torch runs the same algorithm on the lower 32.
    np.random.seed(seed >> 24)


def others() -> tuple[Any, ...]:
    """The state of the generators other than torch's, in a form that can be compared."""
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), *numpy[2:]


def save() -> tuple[Any, ...]:
    device = module.get_rng_state() if (module := devices.accelerator_in_use()) else None
    return torch.get_rng_state(), device, random.getstate(), np.random.get_state()


def restore(saved: tuple[Any, ...]) -> None:
    cpu, device, python, numpy = saved
    torch.set_rng_state(cpu)
    if device is not None and (module := devices.accelerator_in_use()):
        module.set_rng_state(device)
    random.setstate(python)
    # NumPy reads the key number by number, which from a list is four times as fast.
    np.random.set_state((numpy[0], numpy[1].tolist(), *numpy[2:]))


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    saved = save()
    try:
        yield
    finally:
        restore(saved)
