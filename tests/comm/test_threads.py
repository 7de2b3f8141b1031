"""The order in which the ranks of one process take their turns."""

import pytest
import torch

from ddpfn.comm.group import Group
from ddpfn.comm.threads import Hub


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_last_rank_may_keep_its_turn_for_one_collective(size):
    order, sums = [], []

    def main(group):
        torch.manual_seed(group.rank)
        group.keep_turn()
        group.exchange("a call")
        order.append(group.rank)
        flat = torch.rand(3)
        group.start_sum(flat)()
        order.append(group.rank)
        sums.append(flat)

    Hub(size, Group()).run(main)
    assert order == [size - 1, *range(size - 1), *range(size)]
    terms = (torch.rand(3, generator=torch.Generator().manual_seed(n)) for n in range(size))
    expected = sum(terms)
    assert all(torch.equal(one, expected) for one in sums)


@pytest.mark.parametrize("size", [2, 4])
def test_what_is_made_once_is_the_first_ranks_even_if_another_is_ahead(size):
    made = []

    def main(group):
        group.keep_turn()
        group.exchange("a call")
        made.append((group.rank, group.once(lambda: group.rank)))

    Hub(size, Group()).run(main)
    assert made == [(rank, 0) for rank in range(size)]


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_failure_while_a_rank_is_ahead_ends_them_all(failing):
    def main(group):
        group.keep_turn()
        group.exchange("a call")
        if group.rank == failing:
            raise KeyError(failing)
        group.exchange("another")

    with pytest.raises(KeyError, match=str(failing)):
        Hub(3, Group()).run(main)
