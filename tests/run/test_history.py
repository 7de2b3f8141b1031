"""How often the ranks merge their metrics."""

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
