"""Streams that resume from their own state, and shares that overlap."""

import contextlib
import itertools
import random
import warnings

import pytest
import torch
from support import run
from torch.utils.data import DataLoader, IterableDataset

import ddpfn
from ddpfn.testing import simulate


def gathering(state, batch):
    rows = batch["n"] if isinstance(batch, dict) else batch
    return state, {"rows": ddpfn.Gather(torch.as_tensor(rows).tolist())}


def rows_of(data, folder, world, runner=simulate):
    saving = [ddpfn.with_checkpoints(folder, every=2)] if folder else []
    return [
        epoch["rows"] for epoch in runner(ddpfn.compose(gathering, data, *saving), world).epochs
    ]


def noting(path):
    def note(row):
        with path.open("a") as file:
            print(row["n"], file=file)
        return row

    return note


def read(path):
    found = list(map(int, path.read_text().split()))
    path.unlink()
    return found


@pytest.mark.filterwarnings("error:with_checkpoints")
@pytest.mark.parametrize(("runner", "workers"), [(simulate, 0), (run, 1)])
def test_a_hugging_face_stream_is_not_read_again(runner, workers, tmp_path):
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(23)}).to_iterable_dataset(3)
    stream = stream.map(noting(log := tmp_path / "read"))

    def data(steps):
        return ddpfn.with_sharded_sampler(stream, 4, steps=steps, num_workers=workers)

    rows_of(data(3), tmp_path / "saved", 2, runner)
    read(log)
    assert rows_of(data(5), tmp_path / "saved", 3, runner) == [list(range(20))]
    assert min(read(log)) == 12
    assert rows_of(data(12), tmp_path / "saved", 1, runner) == [list(range(23))] * 2


@pytest.mark.parametrize("runner", [simulate, pytest.param(run, marks=pytest.mark.slow)])
def test_a_shuffle_buffer_resumes_with_the_right_rows(runner, tmp_path):
    import datasets

    stream = datasets.Dataset.from_dict({"n": range(40)}).to_iterable_dataset(2)
    stream = stream.shuffle(seed=1, buffer_size=9)
    rows_of(ddpfn.with_sharded_sampler(stream, 4, steps=3), tmp_path, 2)
    whole = ddpfn.with_sharded_sampler(stream, 4, epochs=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "with_checkpoints: the stream's load_state_dict")
        assert rows_of(whole, tmp_path, 3, runner) == rows_of(whole, None, 1)


class Forgetful(IterableDataset):
    start = done = 0

    def __init__(self, state):
        self.state = state

    def __iter__(self):
        for self.done in range(self.start + 1, 24):  # noqa: B020
            yield self.done - 1

    def state_dict(self):
        return self.state(self.done)

    def load_state_dict(self, state):
        self.start = state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda done: done, None),
        (lambda done: done // 2, "does not lead to the batch that came next"),
        (lambda done: object(), "is not plain data"),
    ],
    ids=["right, and kept for ever", "wrong", "unsavable"],
)
def test_whatever_a_streams_state_the_rows_are_right(state, message, tmp_path):
    with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
        rows_of(ddpfn.with_sharded_sampler(Forgetful(state), 4, steps=3), tmp_path, 2)
        got = rows_of(ddpfn.with_sharded_sampler(Forgetful(state), 4, epochs=2), tmp_path, 2)
    assert got == [list(range(23))] * 2


@pytest.mark.filterwarnings("error:with_checkpoints")
@pytest.mark.parametrize(("runner", "workers"), [(simulate, 0), (run, 2)])
def test_a_stateful_loader_is_not_read_again(runner, workers, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    note = noting(log := tmp_path / "read")

    class Rows:
        def __len__(self):
            return 23

        def __getitem__(self, index):
            return note({"n": index})

    def loader(shard):
        own = torch.utils.data.Subset(Rows(), shard.sampler(range(23)))
        return StatefulDataLoader(own, 2, shuffle=True, num_workers=workers)

    [first] = rows_of(ddpfn.with_batches(loader, steps=3), tmp_path / "saved", 2, runner)
    read(log)
    rows_of(ddpfn.with_batches(loader, steps=5), tmp_path / "saved", 2, runner)
    assert workers or set(read(log)).isdisjoint(first)  # Idle workers read ahead from the start.
    whole = ddpfn.with_batches(loader, epochs=2)
    assert rows_of(whole, tmp_path / "saved", 2, runner) == rows_of(whole, None, 2, runner)


def shuffled_by_each(shard):
    order = list(range(60))
    random.shuffle(order)
    return torch.tensor(order).split(4)[shard.rank :: shard.world_size]


def every_nth_of_a_loader(shard):
    return itertools.islice(DataLoader(range(60), 4, True), shard.rank, None, shard.world_size)


@pytest.mark.parametrize("make", [shuffled_by_each, every_nth_of_a_loader])
@pytest.mark.parametrize("world", [2, 3, 4])
def test_ranks_that_shuffle_one_list_differently_are_told(make, world):
    with pytest.warns(UserWarning, match="were read by another rank too"):
        rows_of(ddpfn.with_batches(make), None, world)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        lambda shard: DataLoader(shard.sampler(range(60), shuffle=True), 4, shuffle=True),
        lambda shard: torch.randint(60, (20,)).split(4),
        lambda shard: DataLoader([n % 7 for n in shard.sampler(range(60))], 4),
    ],
    ids=["sharded", "drawn with replacement", "duplicates"],
)
def test_other_repeats_raise_no_alarm(make):
    assert rows_of(ddpfn.with_batches(make), None, 3)


class Counting(IterableDataset):
    """Each epoch is the next 6 rows of a long corpus."""

    def __init__(self):
        self.place = {"row": 0}

    def __iter__(self):
        for row in range(start := self.place["row"], start + 6 - start % 6):
            self.place["row"] += 1
            yield row

    def state_dict(self):
        return dict(self.place)

    def load_state_dict(self, state):
        self.place.update(state)


@pytest.mark.filterwarnings("ignore:with_checkpoints. the stream's rows depend on its earlier")
@pytest.mark.parametrize("stop", [3, 5, 6])
@pytest.mark.parametrize(("runner", "world"), [(simulate, 2), (run, 2), (run, None)])
def test_a_stream_that_counts_its_epochs_goes_on(runner, world, stop, tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def data(steps):
        stream = Counting()
        if world:
            return ddpfn.with_sharded_sampler(stream, 2, steps=steps)
        return ddpfn.with_batches(lambda shard: StatefulDataLoader(stream, 2), steps=steps)

    rows_of(data(stop), tmp_path, world or 1, runner)
    stream = Counting()
    assert rows_of(data(12), tmp_path, world or 1, runner) == [list(stream) for _ in range(4)]


@pytest.mark.filterwarnings("error:with_checkpoints")
def test_a_stream_that_starts_anew_is_not_read_again_between_epochs(tmp_path):
    rows_of(ddpfn.with_sharded_sampler(Forgetful(int), 4, epochs=1), tmp_path, 2)
    got = rows_of(ddpfn.with_sharded_sampler(Forgetful(int), 4, epochs=2), tmp_path, 3)
    assert got == [list(range(23))] * 2


class Shuffled:
    def __init__(self, seed, size=None):
        self.seed, self.size = seed, size

    def __iter__(self):
        order = torch.tensor(random.Random(self.seed).sample(range(23), 23))
        return iter(order.split(self.size) if self.size else order.tolist())


@pytest.mark.parametrize(
    "data",
    [
        lambda seed, **more: ddpfn.with_sharded_sampler(Shuffled(seed), 4, **more),
        lambda seed, **more: ddpfn.with_sharded_sampler(
            range(23), 4, sampler=Shuffled(seed), **more
        ),
        lambda seed, **more: ddpfn.with_sharded_sampler(
            range(23), batch_sampler=Shuffled(seed, 4), **more
        ),
    ],
    ids=["stream", "sampler", "batch sampler"],
)
def test_another_order_after_a_resume_is_told(data, tmp_path):
    rows_of(data(0, steps=2), tmp_path, 2)
    with warnings.catch_warnings(action="error"):
        rows_of(data(0, steps=3), tmp_path, 3)
    with pytest.warns(UserWarning, match="rows will be lost or repeated"):
        rows_of(data(1, epochs=1), tmp_path, 2)
