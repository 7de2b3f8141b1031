"""The transport between CPU ranks on one host."""

import functools
import random
import time

import pytest
import torch
from support import rows, run

import ddpfn
from ddpfn.comm import shared_memory
from ddpfn.core import context


def count_right(check, world):
    """The fewest of `check(group)` that are true on any rank."""

    def step(state, batch):
        return state, {"right": ddpfn.Min(sum(check(context.current().run.group)))}

    job = ddpfn.compose(step, ddpfn.with_state({}), ddpfn.with_sharded_sampler(rows(4), 4))
    return run(job, world).metrics["right"]


def test_messages_arrive_whole_whether_or_not_they_fit_in_a_slot():
    room = shared_memory._slot_bytes(2) - 8
    pairs = [(0, 5), (room - 1, 1), (3, room), (room + 1, room), (room - 1, 2 * room + 1)]

    def check(group):
        sent = [[random.Random(size).randbytes(size) for size in pair] for pair in pairs]
        return [group.swap(pair[group.rank]) == pair for pair in sent]

    assert count_right(check, 2) == len(pairs)


@pytest.mark.parametrize("counts", [(1, 1), (2, 2), (3, 2, 2), (2, 1, 1, 1)], ids=str)
def test_several_terms_of_each_rank_are_added_in_order(counts):
    room = shared_memory._slot_bytes(len(counts)) // 4
    lengths = [1, 0, 1025, room, room + 1, room * len(counts), 2 * room * len(counts) + 777]

    def check(group):
        seeded = torch.Generator().manual_seed(0)
        terms = [torch.randn(sum(counts), length, generator=seeded) for length in lengths]
        sums = [tuple(one.split(counts)[group.rank].clone()) for one in terms]
        group.sum_in_order(sums, list(counts))
        for flats, everyones in zip(sums, terms, strict=True):
            yield all(torch.equal(flat, functools.reduce(torch.add, everyones)) for flat in flats)

    assert count_right(check, len(counts)) == len(lengths)


@pytest.mark.parametrize("world", [2, 3, 4])
def test_sums_of_every_kind_may_follow_each_other_in_any_order(world):
    """Slots pass from rank to rank in a sum and not in a message, and late ranks must keep up."""
    room, rounds = shared_memory._slot_bytes(world) // 4, 80

    def whole(group, terms):
        group.start_sum(flat := terms[group.rank].clone())()
        return flat

    def in_order(group, terms):
        group.sum_in_order([(flat := terms[group.rank].clone(),)], [1] * world)
        return flat

    def check(group):
        common, own = random.Random(0), random.Random(group.rank)
        for seed in range(rounds):
            length = common.choice([1, 1025, room // 2, room, 2 * room + 3])
            terms = torch.randn(world, length, generator=torch.Generator().manual_seed(seed))
            time.sleep(own.choice([0, 0, 0.003]))
            for _ in range(common.randrange(3)):
                assert group.swap(bytes([group.rank])) == [bytes([r]) for r in range(world)]
            flat = common.choice([whole, in_order])(group, terms)
            yield torch.equal(flat, functools.reduce(torch.add, terms))

    assert count_right(check, world) == rounds
