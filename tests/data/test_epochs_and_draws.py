"""What a dataset or a sampler keeps for itself: an epoch, weights, a generator, its indices."""

import random

import numpy as np
import pytest
import torch
from support import run
from torch.utils.data import DataLoader, Dataset, RandomSampler, Subset, WeightedRandomSampler

import ddpfn
from ddpfn.testing import simulate

SHARED = np.random.default_rng(0)


def showing(state, batch):
    return state, {"rows": ddpfn.Gather(batch)}


def read(data, world, *more, runner=run):
    epochs = runner(ddpfn.compose(showing, data, *more), world).epochs
    return [epoch["rows"].tolist() for epoch in epochs]


class ByEpoch(Dataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return 10 * self.epoch + index


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_set_epoch_is_called_in_workers_and_after_a_resume(options, tmp_path):
    for world, steps in [(2, 4), (3, 9)]:
        data = ddpfn.with_sharded_sampler(Subset(ByEpoch(), range(5)), 2, steps=steps, **options)
        got = read(data, world, ddpfn.with_checkpoints(tmp_path, every=1))
    assert got == [[10 * epoch + index for index in range(5)] for epoch in range(3)]


@pytest.mark.parametrize("runner", [run, simulate])
@pytest.mark.parametrize("batched", [False, True])
def test_a_hook_that_changes_a_samplers_weights(runner, batched):
    def narrowing(state, moment):
        sampler.weights = torch.eye(4, dtype=torch.float64)[moment.epoch + 1]

    sampler = WeightedRandomSampler([1, 0, 0, 0], 5)
    outer = torch.utils.data.BatchSampler(sampler, 2, drop_last=False)
    options = {"batch_sampler": outer} if batched else {"batch_size": 2, "sampler": sampler}
    data = ddpfn.with_sharded_sampler(range(4), epochs=3, **options)
    assert read(data, 3, ddpfn.with_hook(narrowing), runner=runner) == [[n] * 5 for n in range(3)]


class Noise:
    """As MONAI's transforms, it draws from a generator of its class unless it is given one."""

    R = np.random.RandomState()

    def __call__(self):
        return self.R.rand()


class Augmented(Dataset):
    def __init__(self):
        own = Noise()
        own.R = np.random.RandomState(0)
        self.transforms, self.python, self.lazy = [Noise(), own], random.Random(0), None

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.lazy = self.lazy or torch.Generator().manual_seed(0)
        draws = [transform() for transform in self.transforms]
        draws += [self.python.random(), SHARED.random(), torch.rand((), generator=self.lazy).item()]
        return torch.tensor(draws, dtype=torch.float64)


@pytest.mark.filterwarnings("error::UserWarning:ddpfn")
def test_no_draw_of_a_datasets_own_generators_repeats():
    def draws(world, **options):
        return read(ddpfn.with_sharded_sampler(Augmented(), 5, epochs=2, **options), world)

    one = draws(1)
    assert len(set(np.ravel(one))) == 2 * 12 * 5
    assert draws(3) == draws(3, num_workers=1) == one


class Jittered(Dataset):
    def __len__(self):
        return 60

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


LOADERS = {
    "unsharded": lambda shard: DataLoader(Jittered(), 5),
    "unsharded and shuffled": lambda shard: DataLoader(Jittered(), 5, shuffle=True),
    "shuffled by hand": lambda shard: DataLoader(
        Subset(Jittered(), torch.randperm(60)[shard.rank :: shard.world_size].tolist()), 5
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loaders_that_repeat_rows_stop_the_run(name):
    with pytest.raises(ddpfn.SplitError, match=r"one dataset of 60 rows.*shard\.sampler"):
        read(ddpfn.with_batches(LOADERS[name]), 2)
    assert read(ddpfn.with_batches(LOADERS[name]), 2, ddpfn.with_audit(False), runner=simulate)


def test_a_sample_for_each_rank_gets_a_warning():
    def sampling(shard):
        return DataLoader(Jittered(), 5, sampler=RandomSampler(range(60), num_samples=25))

    with pytest.warns(UserWarning, match="one dataset of 60 rows"):
        read(ddpfn.with_batches(sampling), 2, runner=simulate)


class MadeUp(Jittered):
    def __getitem__(self, index):
        return torch.rand(())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        lambda shard: DataLoader(Jittered(), 5, sampler=shard.sampler(Jittered(), shuffle=True)),
        lambda shard: DataLoader(torch.arange(30) + 30 * shard.rank, 5, shuffle=True),
        lambda shard: DataLoader(Jittered(), 5, sampler=RandomSampler(range(60), True)),
        lambda shard: DataLoader(MadeUp(), 5),
    ],
    ids=["sharded", "a dataset each", "with replacement", "made up"],
)
def test_no_alarm_for_loaders_that_are_sound(make):
    assert len(read(ddpfn.with_batches(make), 2, runner=simulate)[0]) >= 60


class Reshuffled:
    def __init__(self):
        self.values = list(range(8))

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.values)
        self.noise = np.random.default_rng(epoch)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.values[index] + self.noise.random()


def third_epoch(runner, world, *more, epochs=3, **options):
    data = ddpfn.with_sharded_sampler(Reshuffled(), 4, epochs=epochs, **options)
    step = ddpfn.compose(showing, data, *more)
    return runner(step, world).metrics["rows"]


def test_a_dataset_that_changes_in_place_at_each_epoch(tmp_path):
    dataset, saves = Reshuffled(), ddpfn.with_checkpoints(tmp_path, every=9)
    for epoch in range(3):
        dataset.set_epoch(epoch)
    third_epoch(run, 1, saves, epochs=2)
    first, *others = (
        third_epoch(run, 2),
        third_epoch(simulate, 2),
        third_epoch(run, 2, ddpfn.with_virtual_ranks(4)),
        third_epoch(run, 2, num_workers=2, persistent_workers=True),
        third_epoch(run, 2, saves),
    )
    assert first.long().tolist() == dataset.values
    assert len(first.frac().round(decimals=9).unique()) == 8
    assert [other.tolist() for other in others] == [first.tolist()] * len(others)
