"""How often the ranks merge their metrics, and that it changes no bit."""

import math
import random
import types

import pytest
import torch

import ddpfn
from ddpfn.checkpoint.record import Record
from ddpfn.comm.group import Group
from ddpfn.comm.threads import Hub
from ddpfn.core.context import NO_SETTINGS, Run
from ddpfn.run import history


@pytest.mark.parametrize(
    ("shown", "length", "steps"), [(True, 1, 4), (False, 1, 80), (False, 10_000, 4)]
)
def test_only_small_metrics_that_nothing_shows_may_wait_long(shown, length, steps, monkeypatch):
    """On the clock that the test supplies, a step takes an eighth of a second."""
    now, gaps = [0.0], []
    monkeypatch.setattr(history, "time", types.SimpleNamespace(monotonic=lambda: now[0]))

    def main(group):
        kept = history.History(Record().values, Run(True, group), NO_SETTINGS, True, shown)
        for _ in range(3):
            count = 0
            while not kept.full:
                kept.add({"total": ddpfn.Sum(torch.ones(length))})
                count, now[0] = count + 1, now[0] + (group.rank == 0) / 8
            kept.flush()
        gaps.append(count)

    Hub(2, Group()).run(main)
    assert gaps == [steps, steps]


@pytest.mark.parametrize("seed", range(12))
def test_means_are_added_rank_by_rank_and_then_step_by_step(seed):
    """Now and then a rank counts nothing, lacks a metric, or has its metrics in another order."""
    draw, size = random.Random(seed), 1 + seed % 3

    def share():
        keys = draw.choices(["ab", "ba", "a"], [40, 1, 1])[0]
        counts = draw.choices([3, 0.7, 0], [20, 20, 1], k=len(keys))
        totals = [draw.gauss(0, 1) * 10 ** draw.randrange(9) for _ in keys]
        return dict(zip(keys, zip(totals, counts, strict=True), strict=True))

    steps = [([share() for _ in range(size)], draw.random() < 0.3) for _ in range(60)]

    def main(group):
        kept = history.History(Record().values, Run(True, group), NO_SETTINGS, False, False)
        for by_rank, merging in steps:
            kept.add({key: ddpfn.Mean(*pair) for key, pair in by_rank[group.rank].items()})
            if merging:
                kept.flush()
        kept.flush()
        return kept.values.history, kept.computed()

    def add(sums, more):
        for key, (total, count) in more.items():
            before = sums.get(key, (0.0, 0))
            sums[key] = before[0] + (total if count else 0.0), before[1] + count

    def divided(sums):
        return {key: total / count if count else math.nan for key, (total, count) in sums.items()}

    epoch, rows = {}, []
    for by_rank, _ in steps:
        sums = {}
        for one in by_rank:
            add(sums, one)
        add(epoch, sums)
        rows.append(divided(sums))
    assert repr(Hub(size, Group()).run(main)) == repr((rows, divided(epoch)))
