"""Saved generators give the draws that they would have given."""

import random

import numpy as np
import pytest
import torch

from ddpfn.util import rng


def draws():
    return torch.rand(2).tolist(), random.random(), np.random.randn(3).tolist()


BEFORE = {
    "nothing": lambda: None,
    "the largest seed": lambda: np.random.seed(2**32 - 1),
    "a list as the seed": lambda: np.random.seed([1, 2]),
    "one number": np.random.rand,
    "one of a pair of normals": np.random.randn,
    "exactly all of its words": lambda: np.random.bytes(4 * 624),
}


@pytest.mark.parametrize("before", BEFORE.values(), ids=BEFORE)
def test_draws_inside_leave_no_trace(before):
    rng.reseed("test")
    before()
    expected = draws()
    rng.reseed("test")
    before()
    mark = rng.others()
    with rng.preserved():
        draws()
        assert rng.others() != mark
    assert rng.others() == mark and draws() == expected


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox])
def test_another_kind_of_generator_is_saved_too(kind):
    before = np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(kind(1))
        saved, mark, expected = rng.save(), rng.others(), draws()
        assert rng.others() != mark
        np.random.set_bit_generator(np.random.MT19937())  # As in a new process.
        rng.restore(saved)
        assert rng.others() == mark and draws() == expected
    finally:
        np.random.set_bit_generator(before)
