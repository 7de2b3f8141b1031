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


CHANGES = {
    "one bit": lambda t: t.view(torch.uint8)[777].bitwise_xor_(1),
    "the last value": lambda t: t[-1].add_(1),
    "every sign": torch.Tensor.neg_,
    "doubling": lambda t: t.mul_(2),
    "a swap": lambda t: t[:4].copy_(t[:4].flip(0)),
    "a swap down a column": lambda t: t[: 4 * 4093 + 1 : 4 * 4093].copy_(t[[4 * 4093, 0]]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("change", CHANGES)
def test_a_quick_checksum_sees_a_change_and_not_the_place_in_memory(change, dtype):
    values = torch.randn(200_002).to(dtype)[1:]
    before = tree.quick_checksum(values)
    assert tree.quick_checksum(values.clone()) == before
    CHANGES[change](values)
    assert tree.quick_checksum(values) != before
