"""A shuffled order that is too long to list."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest
import torch
from support import run
from torch.utils.data import DataLoader

import ddpfn
from ddpfn.data import order
from ddpfn.testing import simulate


def seen(data, *more, world=2, runner=simulate):
    step = ddpfn.compose(lambda s, b: (s, {"rows": ddpfn.Gather(b.tolist())}), data, *more)
    return [epoch["rows"] for epoch in runner(step, world).epochs]


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(order, "MOST_IN_A_TABLE", 0)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 65537 * 2])
def test_a_computed_order_has_each_row_once(size, low_limit):
    assert sorted(order.shuffled(size, 0, 0, False)) == list(range(size))


def test_it_is_well_mixed_and_never_changes():
    first = np.array(order.shuffled(10**9, 0, 0, False)[:100_000])
    counts = np.histogram2d(first[:-1], first[1:], 10, [[0, 10**9]] * 2)[0]
    assert abs(counts - 1000).max() < 150
    assert first[:3].tolist() == [984703213, 130936496, 196165253]


@pytest.mark.parametrize("dataset", [range(23), torch.arange(23)], ids=["rows", "a tensor"])
def test_it_differs_by_epoch_and_resumes_at_any_world_size(dataset, low_limit, tmp_path):
    def data(**options):
        return ddpfn.with_sharded_sampler(dataset, 4, shuffle=True, epochs=2, **options)

    first, second = whole = seen(data(), world=1)
    assert first != second and sorted(first) == sorted(second) == list(range(23))
    seen(data(steps=4), saves := ddpfn.with_checkpoints(tmp_path, every=9))
    assert seen(data(), saves, world=3) == whole


def billion(shard):
    return DataLoader(range(10**9), 3, sampler=shard.sampler(range(10**9), shuffle=True))


def test_a_billion_rows_take_no_memory():
    data = ddpfn.with_sharded_sampler(range(10**9), 6, shuffle=True, steps=3)
    endless = ddpfn.with_sharded_sampler(range(10**9), 6, shuffle=True)
    stop = ddpfn.with_hook(lambda state, moment: moment.stop(), every=3)
    tracemalloc.start()
    try:
        [rows], [own] = seen(endless, stop), seen(ddpfn.with_batches(billion, steps=3))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert sorted(rows) == sorted(own) and len(set(rows)) == 18
    assert seen(data, world=3, runner=run) == [rows]


@pytest.mark.parametrize("own", [False, True], ids=["with_sharded_sampler", "with_batches"])
def test_a_run_that_an_older_release_stored_keeps_its_order(own, tmp_path, monkeypatch):
    def data(steps):
        def batches(shard):
            return DataLoader(range(23), 4, sampler=shard.sampler(range(23), shuffle=True))

        sharded = ddpfn.with_sharded_sampler(range(23), 4, shuffle=True, steps=steps)
        return ddpfn.with_batches(batches, steps=steps) if own else sharded

    def as_before(data, **options):  # The formats before version 3 lack this key.
        if isinstance(data, dict):
            data = {key: value for key, value in data.items() if key != "always_a_table"}
        return dumps(data, **options)

    dumps, saves = json.dumps, ddpfn.with_checkpoints(tmp_path, every=9)
    with monkeypatch.context() as patch:
        patch.setattr(json, "dumps", as_before)
        seen(data(2), saves, world=1)
    monkeypatch.setattr(order, "MOST_IN_A_TABLE", 0)
    seen(data(4), saves, world=1)
    tables = (
        torch.randperm(23, generator=torch.Generator().manual_seed(e)) for e in itertools.count()
    )
    assert seen(data(12), saves, world=1) == [next(tables).tolist() for _ in range(2)]
