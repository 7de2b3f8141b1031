"""Comparing tensors bit for bit."""

import pytest
import torch

from ddpfn.util import tree

LAYOUTS = {"whole": lambda t: t, "with an offset": lambda t: t[1:], "transposed": torch.t}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_same_bits_sees_the_last_value_and_takes_a_nan_for_itself(layout, dtype):
    values = torch.arange(15.0).view(5, 3).to(dtype)
    values[2, 1] = torch.nan
    a, b = LAYOUTS[layout](values), LAYOUTS[layout](values.clone())
    assert tree.same_bits(a, b)
    assert tree.same_bits(a, b.contiguous().clone())
    assert tree.same_bits(a[:0], b[:0])
    b[-1, -1] += 1
    assert not tree.same_bits(a, b)
