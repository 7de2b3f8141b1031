"""Seed, save and restore the global generators of torch, NumPy and `random`."""

import contextlib
import hashlib
import pickle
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
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def save() -> tuple[Any, ...]:
    device = module.get_rng_state() if (module := devices.accelerator_in_use()) else None
    numpy = np.random.get_state(legacy=False)
    return torch.default_generator.get_state(), device, random.getstate(), numpy


def restore(saved: tuple[Any, ...]) -> None:
    cpu, device, python, numpy = saved
    torch.default_generator.set_state(cpu)
    if device is not None and (module := devices.accelerator_in_use()):
        module.set_rng_state(device)
    random.setstate(python)
    kind = numpy["bit_generator"]
    if type(np.random.get_bit_generator()).__name__ != kind:  # type: ignore[attr-defined]
        np.random.set_bit_generator(getattr(np.random, kind)())  # type: ignore[attr-defined]
    if kind == "MT19937":  # NumPy reads the key number by number, and a list four times as fast.
        key = numpy["state"]["key"].tolist()
        np.random.set_state(numpy | {"state": numpy["state"] | {"key": key}})
    else:
        np.random.set_state(numpy)


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    saved = save()
    try:
        yield
    finally:
        restore(saved)


@contextlib.contextmanager
def seeded(*key: Any) -> Iterator[None]:
    with preserved():
        reseed(*key)
        yield
