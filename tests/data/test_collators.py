"""Whatever a collate_fn does, the batches are those of one process, or as good."""

import queue

import numpy as np
import pytest
import torch
from support import F64, assert_matches, close, mlp, mse, plain, rows, run, state_of, training
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

import ddpfn
from ddpfn.testing import simulate

pytestmark = pytest.mark.filterwarnings("error::ddpfn.SplitWarning")
TEXTS = [(torch.arange(1, n + 1) % 6 + 1, n % 3) for n in (2, 9, 4, 4, 1, 7, 3, 8, 2, 5, 6, 1, 3)]
SPLITS = [(2, 1), (4, 1), (3, 2), (7, 1)]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 3, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embed(tokens))[0]


def padding(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first=True), torch.tensor(labels)


def at_the_last_place(model, batch):
    return F.cross_entropy(model(batch[0])[:, -1], batch[1])


def at_the_last_token(model, batch):
    last = (batch[0] != 0).sum(1) - 1
    return F.cross_entropy(model(batch[0])[torch.arange(len(last)), last], batch[1])


def over_all_places(model, batch):
    return model(batch[0]).square().mean()


def contrastive(model, batch):
    features = model(batch[0])[:, 0]
    return F.cross_entropy(features @ features.T, torch.arange(len(features)))


@pytest.mark.parametrize("loss", [at_the_last_place, over_all_places, contrastive])
@pytest.mark.parametrize("kind", [list, Stream])
def test_a_model_that_reads_its_padding(kind, loss):
    model = Reader().double()
    expected = plain(model, list(DataLoader(TEXTS, 6, collate_fn=padding)) * 2, loss)
    for world, micro in SPLITS:
        more, options = ddpfn.with_no_sync(micro), {"collate_fn": padding, "epochs": 2}
        step = training(model, kind(TEXTS), 6, more, loss=loss, **options)
        assert_matches(simulate(step, world).state, expected)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("persistent", [False, True])
def test_with_workers_validation_and_a_resume(kind, persistent, tmp_path, capsys):
    options = {"collate_fn": padding, "num_workers": 1, "persistent_workers": persistent}
    data = ddpfn.with_sharded_sampler(kind(TEXTS), 13, **options)
    more = ddpfn.with_validation(data(ddpfn.eval_step(at_the_last_place)))
    model, saves = Reader().double(), ddpfn.with_checkpoints(tmp_path, every=1)
    for world, steps in [(2, 4), (3, 9)]:
        step = training(
            model, kind(TEXTS), 6, more, saves, loss=at_the_last_place, steps=steps, **options
        )
        result = run(step, world, progress=True)
    batches = list(DataLoader(TEXTS, 6, collate_fn=padding)) * 3
    assert_matches(result.state, expected := plain(model, batches, at_the_last_place))
    close(result.metrics["val_loss"], at_the_last_place(expected, padding(TEXTS)).item())
    assert "collates the whole global batch" in capsys.readouterr().err


def test_padding_that_is_masked_leaves_each_rank_its_own_rows():
    def noting(samples):
        sizes.put(len(samples))
        return padding(samples)

    model, sizes = Reader().double(), queue.Queue()
    step = training(model, TEXTS[:12], 12, loss=at_the_last_token, collate_fn=noting, epochs=3)
    expected = plain(model, [padding(TEXTS[:12])] * 3, at_the_last_token)
    assert_matches(simulate(step, 3).state, expected)
    assert max(sizes.queue) == 4


@pytest.mark.parametrize("touched", [False, True])
def test_a_step_of_ones_own_is_run_again_without_a_trace(touched):
    def step(state, batch):
        seen.append(len(batch[0]))
        batch = (batch[0].clone(), batch[1]) if touched else batch
        state, metrics = ddpfn.train_step(at_the_last_place)(state, batch)
        return state, {**metrics, "calls": ddpfn.Max(len(seen))}

    model, seen = Reader().double(), []
    data = ddpfn.with_sharded_sampler(TEXTS, 6, collate_fn=padding)
    result = run(ddpfn.compose(step, ddpfn.with_state(state_of(model)), data), 3)
    expected = plain(model, DataLoader(TEXTS, 6, collate_fn=padding), at_the_last_place)
    assert_matches(result.state, expected)
    assert result.metrics["calls"] == 3


def rolled(samples):
    x, y = default_collate(samples)
    return x.lerp(x.roll(1, 0), 0.3), y.lerp(y.roll(1, 0), 0.3)


def mixup(samples):
    (x, y), partners, share = (
        default_collate(samples),
        torch.randperm(len(samples)),
        np.random.rand(),
    )
    return x.lerp(x[partners], share), y.lerp(y[partners], share)


class OwnNoise:
    def __init__(self):
        self.rng = None

    def __call__(self, samples):
        self.rng = self.rng or np.random.default_rng(0)
        x, y = default_collate(samples)
        return x + torch.tensor(self.rng.normal(size=x.shape)), y


@pytest.mark.parametrize("collate", [rolled, mixup, OwnNoise()], ids=["rolled", "mixup", "own"])
def test_a_collator_that_mixes_rows_or_draws(collate):
    def noting(model, batch):
        return mse(model, batch), {"x": ddpfn.Gather(batch[0]), "y": ddpfn.Gather(batch[1])}

    model, data = mlp(), rows(17)
    one = run(step := training(model, data, 7, loss=noting, collate_fn=collate), 1).metrics
    expected = plain(model, zip(one["x"].split(7), one["y"].split(7), strict=True))
    for world in (2, 4):
        assert_matches(run(step, world).state, expected)
    assert len((one["x"] - data.tensors[0]).unique(dim=0)) > 14


def dropping(samples):
    return default_collate([sample for sample in samples if sample is not None])


def dropping_or_none(samples):
    kept = [sample for sample in samples if sample is not None and sample[1][0] < 1]
    return default_collate(kept) if kept else None


@pytest.mark.parametrize("collate", [dropping, dropping_or_none])
@pytest.mark.parametrize("kind", [list, Stream])
def test_a_collator_that_drops_rows(kind, collate):
    data = [None if n in (0, 1, 2, 8, 12, 13, 17) else row for n, row in enumerate(rows(24))]
    model, losses = mlp(), []
    expected = plain(model, DataLoader(data, 6, collate_fn=collate), losses=losses)
    for world, micro in [(1, 1), *SPLITS]:
        step = training(model, kind(data), 6, ddpfn.with_no_sync(micro), collate_fn=collate)
        result = simulate(step, world)
        assert_matches(result.state, expected)
        close([row["loss"] for row in result.history], losses)


def test_an_error_in_a_collator_is_not_taken_for_dropped_rows():
    data = list(rows(8))
    data[5] = torch.zeros(3, dtype=F64), data[5][1]
    with pytest.raises(RuntimeError, match="equal size"):
        simulate(training(mlp(), data, 4, collate_fn=dropping), 2)


def test_a_batch_that_cannot_be_cut_stops_only_if_its_collator_does_harm():
    class Opaque:
        def __init__(self, samples):
            self.tokens, self.labels = padding(samples)

    def step(loss):
        def opened(model, batch):
            return loss(model, (batch.tokens, batch.labels))

        return training(model, TEXTS, 6, loss=opened, collate_fn=Opaque)

    model = Reader().double()
    expected = plain(model, DataLoader(TEXTS, 6, collate_fn=padding), at_the_last_token)
    with pytest.warns(ddpfn.SplitWarning, match="audit failed.*with_rows"):
        assert_matches(simulate(step(at_the_last_token), 2).state, expected)
    with pytest.raises(ddpfn.SplitError, match=r"% off.*with_rows.*with_local_statistics"):
        simulate(step(at_the_last_place), 2)
