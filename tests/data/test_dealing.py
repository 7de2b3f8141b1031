"""The deal itself: which rows go into which slice, and which slices to which rank."""

import itertools

import numpy as np
import pytest

from ddpfn.data.dealing import deal


def cost(lengths, slices):
    return sum(len(one) * lengths[one].max() for one in slices)


def drawn(generator, count, median=90, spread=0.78):
    return generator.lognormal(np.log(median), spread, count).round().clip(8, 512)


@pytest.mark.parametrize("even", [False, True])
def test_every_row_is_dealt_once_into_slices_that_keep_their_bounds(even):
    generator = np.random.default_rng(0)
    for _ in range(300):
        rows, ranks, slices = (int(generator.integers(1, most)) for most in (70, 9, 7))
        lengths = drawn(generator, rows, spread=generator.choice([0, 0.1, 1.5]))
        hands = deal(lengths, ranks, slices, None, even)
        found = list(itertools.chain(*hands))
        assert sorted(np.concatenate(found)) == list(range(rows))
        assert len(found) == min(rows, ranks * slices) and hands[0]
        assert max(map(len, hands)) - min(map(len, hands)) <= 1
        in_an_even_cut = -(-rows // len(found)) * lengths.max()
        assert all(cost(lengths, [one]) <= in_an_even_cut for one in found)
        assert not even or max(map(len, found)) - min(map(len, found)) <= 1

        most = float(generator.integers(1, 2000))
        found = list(itertools.chain(*deal(lengths, ranks, 1, most, even)))
        assert sorted(np.concatenate(found)) == list(range(rows))
        assert all(len(one) == 1 or cost(lengths, [one]) <= most for one in found)


def test_one_rank_gets_the_cut_with_the_least_padding():
    generator = np.random.default_rng(0)
    for _ in range(20):
        lengths = np.sort(drawn(generator, 12))[::-1].copy()
        cuts = (np.split(np.arange(12), at) for at in itertools.combinations(range(1, 12), 2))
        allowed = (cut for cut in cuts if all(cost(lengths, [s]) <= 4 * lengths[0] for s in cut))
        least = min(cost(lengths, cut) for cut in allowed)
        assert cost(lengths, deal(lengths, 1, 3, None)[0]) == least


def test_a_budget_takes_no_more_slices_than_it_needs():
    [hand] = deal(np.array([10.0, 50, 10, 10, 200, 10, 50]), 1, 1, 100)
    assert [one.tolist() for one in hand] == [[4], [1, 6], [0, 2, 3, 5]]


@pytest.mark.parametrize(("median", "spread"), [(90, 0.78), (144, 0.35), (104, 0.95)])
@pytest.mark.parametrize(("rows", "ranks"), [(64, 2), (4096, 64)])
def test_the_slowest_rank_is_near_an_even_share_of_the_real_tokens(median, spread, rows, ranks):
    generator, slowest, even = np.random.default_rng(0), 0, 0
    for _ in range(20):
        lengths = drawn(generator, rows, median, spread)
        slowest += max(cost(lengths, hand) for hand in deal(lengths, ranks, 4, None))
        even += lengths.sum() / ranks
    assert slowest <= 1.15 * even
