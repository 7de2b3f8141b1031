"""The order in which the ranks of one process take their turns."""

import pytest
import torch

from ddpfn.comm.group import Group
from ddpfn.comm.threads import Hub


@pytest.mark.parametrize("size", [1, 2, 4])
def test_ranks_go_on_in_order_and_keep_their_own_random_numbers(size):
    order, sums = [], []

    def main(group):
        torch.manual_seed(group.rank)
        group.exchange("a call")
        order.append(group.rank)
        flat = torch.rand(3)
        group.start_sum(flat)()
        order.append(group.rank)
        sums.append(flat)

    Hub(size, Group()).run(main)
    assert order == [*range(size)] * 2
    terms = (torch.rand(3, generator=torch.Generator().manual_seed(n)) for n in range(size))
    expected = sum(terms)
    assert all(torch.equal(one, expected) for one in sums)


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_failure_of_any_rank_ends_them_all(failing):
    def main(group):
        group.exchange("a call")
        if group.rank == failing:
            raise KeyError(failing)
        group.exchange("another")

    with pytest.raises(KeyError, match=str(failing)):
        Hub(3, Group()).run(main)
