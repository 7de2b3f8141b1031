"""Every row is used once, whatever the source and the world size."""

import random

import numpy as np
import pytest
import torch
from support import (
    Box,
    assert_matches,
    batches_of,
    close,
    every_transport,
    mlp,
    mse,
    plain,
    rows,
    run,
    state_of,
    training,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import ddpfn
from ddpfn.testing import simulate


def seen(source, world, runner=run):
    """The rows of each epoch, in order."""
    step = ddpfn.compose(lambda state, batch: (state, {"rows": ddpfn.Gather(batch)}), source)
    return [epoch["rows"].tolist() for epoch in runner(step, world).epochs]


def test_shuffling_differs_by_epoch_and_not_by_world_size():
    source = ddpfn.with_sharded_sampler(range(20), 6, epochs=3, shuffle=True, seed=5)
    sampler, expected = DistributedSampler(range(20), 1, 0, seed=5), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected.append(list(sampler))
    assert seen(source, 1) == seen(source, 3) == seen(source, 3) == expected
    assert len(set(map(tuple, expected))) == 3


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_weighted_sampler_is_one_global_draw(own_generator):
    generator = torch.Generator().manual_seed(1) if own_generator else None
    sampler = WeightedRandomSampler([0, 1, 2, 0, 5], 60, generator=generator)
    source = ddpfn.with_sharded_sampler(range(5), 7, sampler=sampler, epochs=2)
    first, second = seen(source, 1)
    assert [first, second] == seen(source, 3) == seen(source, 2, simulate)
    assert len(first) == 60 and set(first) == {1, 2, 4} and first != second


def test_steps_repeat_the_data_and_bound_an_endless_sampler():
    class Endless:
        def __iter__(self):
            while True:
                yield from (2, 0)

    assert seen(ddpfn.with_sharded_sampler(range(5), 3, steps=3), 2) == [[0, 1, 2, 3, 4], [0, 1, 2]]
    assert seen(ddpfn.with_sharded_sampler(range(5), 3, steps=2, sampler=Endless()), 2) == [
        [2, 0] * 3
    ]
    assert len(seen(ddpfn.with_sharded_sampler(range(5), 3, steps=99, epochs=2), 2)) == 2


class Stream(IterableDataset):
    def __init__(self, split):
        self.split = split

    def __iter__(self):
        worker = get_worker_info()
        if self.split == "worker" and worker:
            assert worker.dataset is self
            return iter(range(worker.id, 23, worker.num_workers))
        if self.split == "rank":
            return iter(range(ddpfn.rank(), 23, ddpfn.world_size()))
        if self.split == "torch rank":
            return iter(range(torch.distributed.get_rank(), 23, 2))
        return iter(range(23))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("split", ["whole", "worker", "rank"])
def test_an_iterable_gives_each_id_once(split, workers):
    source = ddpfn.with_sharded_sampler(Stream(split), 11, num_workers=workers, epochs=2)
    assert seen(source, 2) == [list(range(23))] * 2


def test_an_iterable_that_differs_by_rank_is_refused_and_works_in_with_batches():
    with pytest.raises(RuntimeError, match="use with_batches"):
        seen(ddpfn.with_sharded_sampler(Stream("torch rank"), 4), 2)
    [ids] = seen(ddpfn.with_batches(lambda shard: DataLoader(Stream("torch rank"), 11)), 2)
    assert sorted(ids) == list(range(23))


class Augmented:
    def __init__(self, log=None):
        self.log = log

    def __len__(self):
        return 9

    def __getitem__(self, index):
        if self.log:
            with (self.log / str(ddpfn.rank())).open("a") as file:
                file.write(str(index))
        return torch.tensor([torch.rand(()), random.random(), np.random.rand()])


def test_augmentation_differs_by_row_and_epoch_and_not_by_who_loads_it():
    def source(**options):
        return ddpfn.with_sharded_sampler(Augmented(), 4, epochs=2, **options)

    alone = seen(source(), 1)
    assert len(torch.tensor(alone).unique()) == 2 * 9 * 3
    assert alone == seen(source(num_workers=2), 3) == seen(source(), 2, simulate)
    assert alone == seen(source(num_workers=1, persistent_workers=True), 2)
    assert alone != seen(source(seed=1), 1)


def test_each_rank_loads_only_its_own_rows(tmp_path):
    seen(ddpfn.with_sharded_sampler(Augmented(tmp_path), 4), 2)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["01458", "2367"]


@every_transport
def test_a_collate_fn_never_sees_an_empty_list(runner):
    def collate(samples):
        return tuple(map(torch.stack, zip(*samples, strict=True)))

    model, data = mlp(), rows(9)
    result = runner(training(model, data, 8, collate_fn=collate), 3)
    assert_matches(result.state, plain(model, batches_of(data, 8)))


@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])
def test_a_replicated_batch_counts_once(wrap):
    def loss(model, batch):
        return mse(model, batch), {
            "rows": ddpfn.Sum(len(batch[0])),
            "most": ddpfn.Max(len(batch[0])),
        }

    model, data = mlp(), rows(9)
    result = run(training(model, data, 5, *wrap, loss=loss, replicate=True), 3)
    assert_matches(result.state, plain(model, batches_of(data, 5)))
    assert (result.metrics["rows"], result.metrics["most"]) == (9, 5)


@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])
@pytest.mark.parametrize("lengths", [(5, 3, 0), (0, 3, 5)])
def test_streams_that_run_dry_at_different_times(wrap, lengths):
    model = mlp()
    streams = [batches_of(rows(3 * n - 1), 3) if n else [] for n in lengths]
    joined = [
        [torch.cat(part) for part in zip(*(s[n] for s in streams if n < len(s)), strict=True)]
        for n in range(5)
    ]
    step = ddpfn.compose(
        *(ddpfn.train_step(mse), ddpfn.with_state(state_of(model)), ddpfn.with_no_sync(2), *wrap),
        ddpfn.with_batches(lambda shard: streams[shard.rank]),
    )
    result = run(step, 3)
    assert result.state.step == 5
    assert_matches(result.state, plain(model, joined))


def test_a_shard_sampler_gives_the_batches_of_one_process():
    def step(per_rank):
        def make(shard):
            return DataLoader(data, per_rank, sampler=shard.sampler(data, shuffle=True))

        source = ddpfn.with_batches(make, epochs=2)
        return ddpfn.compose(ddpfn.train_step(mse), ddpfn.with_state(state_of(model)), source)

    model, data = mlp(), rows(13)
    orders = [torch.randperm(13, generator=torch.Generator().manual_seed(e)) for e in range(2)]
    expected = plain(model, [data[part] for order in orders for part in order.split(6)])
    assert_matches(run(step(2), 3).state, expected)


def test_with_batches_says_when_rows_would_count_twice():
    def padded(shard):
        return DataLoader(range(5), 2, sampler=DistributedSampler(range(5)))

    with pytest.raises(ValueError, match="pads 5 rows to 6"):
        seen(ddpfn.with_batches(padded), 2)
    with pytest.warns(UserWarning, match="same first batch"):
        seen(ddpfn.with_batches(lambda shard: list(DataLoader(range(5), 2))), 2)
    with pytest.raises(ValueError, match="no batches in epoch 0"):
        seen(ddpfn.with_batches(lambda shard: []), 2)


def test_a_random_sampler_does_not_copy_its_dataset():
    data = rows(9)
    step = training(mlp(), data, 4, sampler=RandomSampler(data))
    close(run(step, 2).state.params, simulate(step, 3).state.params)


def test_a_torchio_queue_takes_each_subject_once_an_epoch():
    import torchio as tio

    images = [tio.ScalarImage(tensor=torch.full((1, 4, 4, 4), float(n))) for n in range(5)]
    subjects = tio.SubjectsDataset([tio.Subject(image=image) for image in images])

    def queue(sampler):
        patches = tio.UniformSampler(2)
        return tio.Queue(subjects, 6, 3, patches, subject_sampler=sampler, shuffle_subjects=False)

    def step(state, batch):
        ids = batch["image"][tio.DATA][:, 0, 0, 0, 0] if batch else torch.zeros(0)
        return state, {"ids": ddpfn.Gather(ids, torch.full_like(ids, ddpfn.rank()))}

    source = ddpfn.with_batches(
        lambda shard: tio.SubjectsLoader(queue(shard.sampler(subjects)), batch_size=2), epochs=2
    )
    for epoch in run(ddpfn.compose(step, source), 2).epochs:
        ids, ranks = epoch["ids"]
        assert sorted(ids.tolist()) == sorted([*range(5)] * 3)
        close(ranks, ids % 2)
    with pytest.raises(TypeError, match="with_batches"):
        ddpfn.with_sharded_sampler(queue(None), 2)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_dataset_that_draws_only_now_and_then_is_seeded_by_row_too(draw):
    class Rarely(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return draw() if index in (9, 10, 17) else 0.0

    def values(world, size):
        step = ddpfn.compose(
            lambda state, batch: (state, {"all": ddpfn.Gather(batch)}),
            ddpfn.with_sharded_sampler(Rarely(), size),
        )
        return ddpfn.testing.simulate(step, world).metrics["all"].tolist()

    assert values(1, 20) == values(1, 4) == values(3, 7) and len(set(values(2, 3))) == 4


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffle", [False, True])
def test_subsets_of_tensors_give_the_batches_of_a_dataloader(shuffle, workers):
    inner = torch.utils.data.random_split(rows(23), [17, 6])[0]
    data = torch.utils.data.Subset(inner, np.array([3, -1, 0, 8, 9, 3, 5]))
    step = ddpfn.compose(
        lambda state, batch: (state, {"rows": ddpfn.Gather(*batch)}),
        ddpfn.with_sharded_sampler(data, 3, shuffle=shuffle, num_workers=workers),
    )
    order = torch.utils.data.DistributedSampler(data, 1, 0, shuffle=shuffle)
    [expected] = torch.utils.data.DataLoader(data, 7, sampler=order)
    close(list(run(step, 2).metrics["rows"]), expected, 0)


class Bulk:
    def __init__(self, noisy=False):
        self.noisy, self.reads = noisy, []

    def __len__(self):
        return 7

    def __getitem__(self, index):
        self.reads.append(index)
        return self.row(index)

    def __getitems__(self, indices):
        self.reads.append(indices)
        return list(map(self.row, indices))

    def row(self, index):
        return index + torch.rand(()) if self.noisy else index


def gathered(data, world):
    step = ddpfn.with_sharded_sampler(data, 4)(lambda s, b: (s, {"x": ddpfn.Gather(b)}))
    return simulate(step, world).metrics["x"].tolist()


def test_a_dataset_is_read_in_bulk_unless_it_draws_random_numbers():
    class Doubled(Bulk):
        def __getitem__(self, index):
            return 2 * index

    assert gathered(data := Bulk(), 2) == list(range(7))
    assert sorted(data.reads) == [[0, 1], [2, 3], [4, 5], [6]]
    assert gathered(Bulk(noisy=True), 1) == gathered(Bulk(noisy=True), 3) != list(range(7))
    assert gathered(Doubled(), 2) == list(range(0, 14, 2))


def test_a_hugging_face_dataset_is_read_in_bulk():
    import datasets

    sizes = []
    data = datasets.Dataset.from_dict({"n": list(range(7))})
    data.set_transform(lambda columns: sizes.append(len(columns["n"])) or columns)
    step = ddpfn.with_sharded_sampler(data, 4, shuffle=True)(
        lambda state, batch: (state, {"n": ddpfn.Gather(batch["n"])})
    )
    order = torch.randperm(7, generator=torch.Generator().manual_seed(0))
    assert simulate(step, 2).metrics["n"].tolist() == order.tolist() and sizes == [2, 2, 2, 1]


def test_a_stream_of_objects_that_shards_itself_is_refused():
    class Boxes(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Box, range(torch.distributed.get_rank(), 8, 2))

    data = ddpfn.with_sharded_sampler(Boxes(), 4, collate_fn=list)
    with pytest.raises(RuntimeError, match="with_batches"):
        run(ddpfn.compose(lambda state, batch: (state, {}), data), 2)
