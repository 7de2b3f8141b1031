"""The transport between CPU ranks on one host."""

import random

from support import rows, run

import ddpfn
from ddpfn.comm import shared_memory
from ddpfn.core import context


def test_messages_arrive_whole_whether_or_not_they_fit_in_a_slot():
    room = shared_memory._slot_bytes(2) - 8
    pairs = [(0, 5), (room - 1, 1), (3, room), (room + 1, room), (room - 1, 2 * room + 1)]

    def step(state, batch):
        group = context.current().run.group
        sent = [[random.Random(size).randbytes(size) for size in pair] for pair in pairs]
        whole = sum(group.swap(pair[group.rank]) == pair for pair in sent)
        return state, {"whole": ddpfn.Min(whole)}

    job = ddpfn.compose(step, ddpfn.with_state({}), ddpfn.with_sharded_sampler(rows(2), 2))
    assert run(job, 2).metrics["whole"] == len(pairs)
