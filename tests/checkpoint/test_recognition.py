"""A checkpoint knows its data and its hyperparameters, and refuses no honest resume."""

import random
import shutil
import warnings

import numpy as np
import pytest
import torch
from support import ROOT, adamw, mlp, rows, run, state_of, training
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import ddpfn
from ddpfn import with_batches, with_checkpoints, with_sharded_sampler
from ddpfn.testing import simulate

pytestmark = pytest.mark.filterwarnings("error:with_checkpoints")
X = torch.randn(200, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def go(folder, data, world=2, runner=simulate):
    step = ddpfn.compose(lambda s, b: (s, {}), data, with_checkpoints(folder, every=99))
    return runner(step, world)


def fold(number, of=10):
    return [row for row in range(200) if row * of // 200 != number]


class Made:
    def __init__(self, make, indices=range(200)):
        self.make, self.indices = make, indices

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        return self.make(self.indices[index])


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def hugging_face(indices):
    import datasets

    return datasets.Dataset.from_dict({"ids": [[n] * 30 for n in range(200)]}).select(indices)


class Example:
    def __init__(self, text):
        self.text = text


def graphs(chosen):
    from torch_geometric.data import Data

    return [Data(x=X[n, 0]) for n in chosen]


DATASETS = {
    "tensors": lambda chosen: TensorDataset(X[chosen]),
    "a Subset": lambda chosen: Subset(Made(lambda n: X[n] + torch.randn(3, 12, 12)), chosen),
    "text": lambda chosen: [f"Row {n}, of the and/or kind." for n in chosen],
    "numbers": lambda chosen: [(1000.0 + 7 * n, "cat") for n in chosen],
    "images": lambda chosen: Made(lambda n: (X[n] * 30 + 128).byte().numpy(), chosen),
    "augmented, with labels": lambda chosen: Made(lambda n: (torch.rand(3), n), chosen),
    "paths": lambda chosen: [f"/data/{n}.png" for n in chosen],
    "paths with one name": lambda chosen: [f"/data/case{n}/image.nii" for n in chosen],
    "Hugging Face": hugging_face,
    "objects": lambda chosen: [Example(f"Row {n}") for n in chosen],
    "graphs": graphs,
    "sensors": lambda chosen: torch.linspace(20, 300, 24) * (1 + X[chosen, 0, :2].flatten(1) / 100),
}


@pytest.mark.parametrize("epochs", [1, 2], ids=["finished", "longer"])
@pytest.mark.parametrize("make", DATASETS.values(), ids=DATASETS)
def test_the_next_fold_is_refused(make, epochs, tmp_path):
    go(tmp_path, with_sharded_sampler(make(fold(3)), 90, collate_fn=list))
    with pytest.raises(ValueError, match=r"is from another run: .*(another row|other rows)"):
        go(tmp_path, with_sharded_sampler(make(fold(4)), 90, epochs=epochs, collate_fn=list), 3)
    assert (
        len(
            go(
                tmp_path, with_sharded_sampler(make(fold(3)), 90, epochs=2, collate_fn=list), 1
            ).history
        )
        == 4
    )


@pytest.mark.parametrize("sampler", [list, SubsetRandomSampler, np.array])
def test_a_fold_that_a_sampler_chooses_is_refused(sampler, tmp_path):
    go(tmp_path, with_sharded_sampler(X, 90, sampler=sampler(fold(3, of=200))))
    go(tmp_path, with_sharded_sampler(X, 90, sampler=sampler(fold(3, of=200)[::-1])))
    with pytest.raises(ValueError, match="its sampler chose other rows"):
        go(tmp_path, with_sharded_sampler(X, 90, sampler=sampler(fold(4, of=200))))


@pytest.mark.parametrize("length", [{}, {"epochs": 2}])
@pytest.mark.parametrize(("runner", "workers"), [(simulate, 0), (run, 1)])
def test_another_stream_is_refused(runner, workers, length, tmp_path):
    def data(items, **options):
        return with_sharded_sampler(Stream(items), 30, num_workers=workers, **options)

    go(tmp_path, data(X[:100]), 2, runner)
    with pytest.raises(ValueError, match="is from another run"):
        go(tmp_path, data(X[100:], **length), 3, runner)
    go(tmp_path, data(X[:100], **length), 3, runner)


def test_other_batches_are_refused_once_the_run_has_finished(tmp_path):
    def data(items):
        return with_batches(lambda s: DataLoader(items, 20, sampler=s.sampler(items, shuffle=True)))

    for world in (2, 2, 3):
        go(tmp_path, data(X[:100]), world)
    with pytest.raises(ValueError, match="its first batch had other rows"):
        go(tmp_path, data(X[100:]))


def flipped_now_and_then(chance):
    own = np.random.default_rng(torch.randint(2**31, ()).item())  # Another in each run.
    return Made(lambda n: X[n].flip(-1) if own.random() < chance else X[n])


#: Each makes a dataset, from 0 for the first machine and 1 for the second.
HONEST = {
    "augmented": lambda machine: Made(lambda n: X[n] * random.random() + np.random.rand()),
    "an own generator": lambda machine: flipped_now_and_then(0.5),
    "an own generator that seldom acts": lambda machine: flipped_now_and_then(0.05),
    "rounding": lambda machine: TensorDataset(
        X * (1 + 1e-6 * machine * X.sign()), X[:, 0, 0, 0] + 1e-8 * machine
    ),
    "another decoder": lambda machine: (X * 30 + 128 + 0.1 * machine * X.flip(0)).byte(),
    "another folder": lambda machine: [(f"/mnt/{machine}/{n}.png", n) for n in range(200)],
    "the machine's name": lambda machine: [{"x": n, "host": f"node{machine}"} for n in range(200)],
    "a process's id": lambda machine: [(n, 4711 + machine) for n in range(200)],
    "another dtype": lambda machine: X.to([torch.float32, torch.bfloat16][machine]),
    "a row that failed": lambda machine: Made(lambda n: X[n] if machine or n != 195 else 1 / 0),
}


@pytest.mark.filterwarnings("ignore:The dataset draws from its own generator")
@pytest.mark.parametrize("make", HONEST.values(), ids=HONEST)
def test_an_honest_resume_is_quiet(make, tmp_path):
    for attempt in range(5):
        go(tmp_path / str(attempt), with_sharded_sampler(make(0), 50, steps=1))
        for world in (3, 1):  # The second finds it finished.
            go(tmp_path / str(attempt), with_sharded_sampler(make(1), 50, steps=2), world)


def test_a_mended_row_and_another_order_only_warn_while_they_do_no_harm(tmp_path):
    (spoilt := X.clone())[5] = torch.nan
    go(tmp_path / "a", with_sharded_sampler(spoilt, 50, steps=1))
    with pytest.warns(UserWarning, match="may be of other data: 1 of 20 sampled rows"):
        go(tmp_path / "a", with_sharded_sampler(X, 50))
    with pytest.warns(UserWarning, match="may be of other data: its rows were in another order"):
        go(tmp_path / "a", with_sharded_sampler(X.flip(0), 50, steps=5))
    with pytest.raises(ValueError, match="is from another run"):  # An epoch is open.
        go(tmp_path / "a", with_sharded_sampler(X, 50, steps=6))


def test_the_user_may_accept_other_data_once(tmp_path):
    go(tmp_path, with_sharded_sampler(X[:100], 50, steps=1))
    with pytest.raises(ValueError, match=f"make an empty file {tmp_path}/accept-other-data"):
        go(tmp_path, with_sharded_sampler(X[100:], 50))
    (tmp_path / "accept-other-data").touch()
    with pytest.warns(UserWarning, match="may be of other data"):
        go(tmp_path, with_sharded_sampler(X[100:], 50))
    go(tmp_path, with_sharded_sampler(X[100:], 50, epochs=2))
    with pytest.raises(ValueError, match="is from another run"):
        go(tmp_path, with_sharded_sampler(X[:100], 50, epochs=3))


def test_a_sampler_that_draws_its_indices_anew_is_no_other_fold(tmp_path):
    class Undersampler:
        def __init__(self):
            iter(self)

        def __iter__(self):
            self.indices = random.sample(range(200), 40)
            return iter(self.indices)

    for epochs in (1, 2):
        go(tmp_path, with_sharded_sampler(X, 40, sampler=Undersampler(), epochs=epochs))


class Stateful:
    """It changes in every way that a dataset may when it is read."""

    def __init__(self):
        self.cursor, self.cache, self.order = 0, {}, list(range(24))
        self.tensor, self.array = torch.ones(24), np.ones(24)
        self.generators = [random.Random(0), np.random.RandomState(0), np.random.default_rng(0)]

    def row(self, index):
        self.cursor += 1
        self.tensor[index].mul_(2)
        self.array[index] *= 3
        drawn = [one.random() for one in self.generators]
        first = self.cache.setdefault(index, self.cursor)
        return torch.tensor([self.cursor, first, self.tensor[index], self.array[index], *drawn])


class StatefulRows(Stateful):
    __getitem__ = Stateful.row

    def __len__(self):
        return 24


class StatefulStream(Stateful, IterableDataset):
    def __iter__(self):
        self.generators[0].shuffle(self.order)
        return map(self.row, self.order)


@pytest.mark.parametrize(("kind", "stops"), [(StatefulRows, [6]), (StatefulStream, [2, 6])])
def test_sampling_leaves_no_trace_in_the_data(kind, stops, tmp_path):
    for steps in stops:
        data = with_sharded_sampler(kind(), 4, steps=steps)
        parts = data, with_checkpoints(tmp_path, every=9)
        result = run(ddpfn.compose(lambda s, b: (s, {"rows": ddpfn.Gather(b)}), *parts), 1)
    got, wanted = result.metrics["rows"], torch.cat(list(DataLoader(kind(), 4)))
    if kind is StatefulRows:  # Its generators are seeded for each row, as without checkpoints.
        unsaved = run(ddpfn.compose(lambda s, b: (s, {"rows": ddpfn.Gather(b)}), data), 1)
        wanted[:, 4:] = unsaved.metrics["rows"][:, 4:]
    assert torch.equal(got, wanted)


@pytest.mark.parametrize("make", [np.ones, lambda shape: torch.ones(shape).double().numpy()])
def test_large_arrays_and_their_views_stay_writeable(make, tmp_path):
    data = Made(lambda n: data.view[n].sum())
    data.whole = make((200, 20_000))
    data.view = data.whole[:, 1:]
    go(tmp_path, with_sharded_sampler(data, 200))
    assert data.whole.flags.writeable and data.view.flags.writeable


def test_a_dataset_is_sampled_only_in_a_worker_if_it_has_those(tmp_path):
    def load(n):
        if torch.utils.data.get_worker_info() is None:
            (tmp_path / "outside").touch()
        return X[n]

    go(tmp_path, with_sharded_sampler(Made(load, fold(0)), 90, num_workers=1), 2, run)
    with pytest.raises(ValueError, match="is from another run"):
        go(tmp_path, with_sharded_sampler(Made(load, fold(1)), 90, num_workers=1), 2, run)
    assert not (tmp_path / "outside").exists()


def test_an_unseeded_model_resumes(tmp_path):
    for steps in (1, 2, 2):
        simulate(training(mlp(), rows(8), 4, with_checkpoints(tmp_path, every=1), steps=steps), 2)


def with_options(folder, steps, milestones=(5, 9), **options):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9} | options)
    state = ddpfn.TrainState.create(
        model, optimizer, lr_scheduler.MultiStepLR(optimizer, milestones)
    )
    data = with_sharded_sampler(rows(8), 4, steps=steps)
    step = ddpfn.train_step(lambda model, batch: model(batch[0]).square().mean())
    simulate(
        ddpfn.compose(step, ddpfn.with_state(state), data, with_checkpoints(folder, every=1)), 2
    )


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"lr": 0.5}, "optimizer's lr was changed from 0.1 to 0.5, but"),
        ({"lr": np.float64(0.5)}, "lr was changed from 0.1 to 0.5, but"),
        ({"lr": torch.tensor(0.5)}, "lr was changed from 0.1 to 0.5, but"),
        ({"milestones": [5, 10]}, r"scheduler's milestones was changed from \[5, 9\] to \[5, 10\]"),
        ({"milestones": np.array([5])}, r"milestones was changed from \[5, 9\] to \[5\]"),
        ({"nesterov": True}, "nesterov was changed from False to True"),
        ({"maximize": True, "momentum": 0}, "momentum was changed .*, and .* maximize was changed"),
    ],
)
def test_a_changed_option_is_named(change, text, tmp_path):
    with_options(tmp_path, 1)
    for steps in (2, 3):
        with pytest.warns(UserWarning, match=text):
            with_options(tmp_path, steps, **change)


@pytest.mark.parametrize("rate", [np.float64(0.1), np.float32(0.1), torch.tensor(0.1)])
def test_the_same_option_in_another_type_is_quiet(rate, tmp_path):
    with_options(tmp_path, 1, lr=rate, milestones=np.array([9, 5]))
    with_options(tmp_path, 2)


def test_an_older_checkpoint_knows_its_numbers(tmp_path):
    def resume(optimizer):
        (model := mlp(*(torch.nn.Linear(6, 6) for _ in range(2))))[:3].requires_grad_(False)
        start = ddpfn.with_state(state_of(ddpfn.load_weights(folder, model), optimizer))
        saves = with_checkpoints(folder, every=9)
        simulate(
            ddpfn.compose(
                lambda s, b: (s, {}), start, with_sharded_sampler(rows(23), 5, steps=2), saves
            ),
            1,
        )

    folder = shutil.copytree(ROOT / "tests/fixtures/version-2", tmp_path / "run")
    with warnings.catch_warnings(action="error"):
        resume(adamw)
    with pytest.warns(UserWarning, match="betas was changed from 0.9 to 0.5"):
        resume(lambda params: torch.optim.AdamW(params, 0.01, (0.5, 0.999)))
