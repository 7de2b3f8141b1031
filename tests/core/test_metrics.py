"""Metrics are merged first and divided last."""

import math

import pytest
import torch
from support import (
    close,
    every_transport,
    mlp,
    mse,
    rows,
    run,
    training,
)

import ddpfn
from ddpfn import Gather, Max, Mean, Min, Sum
from ddpfn.testing import simulate


def measuring(fn, data, size, *transforms, **options):
    feed = ddpfn.with_sharded_sampler(data, size, **options)
    return ddpfn.compose(lambda state, batch: (state, fn(batch)), feed, *transforms)


@every_transport
@pytest.mark.parametrize("world", [1, 2, 3, 4])
@pytest.mark.parametrize("extra", [[], [ddpfn.with_allreduce_metrics()]], ids=["bulk", "each"])
def test_accuracy_counts_each_row_once(runner, world, extra):
    def fn(ids):
        return {
            "mean": Mean.of(ids != 9),
            "bare": (ids != 9).double().mean(),
            "rows": Sum(len(ids)),
        }

    result = runner(measuring(fn, torch.arange(11), 4, *extra), world)
    assert result.metrics == pytest.approx({"mean": 10 / 11, "bare": 10 / 11, "rows": 11})
    assert [row["rows"] for row in result.history] == [4, 4, 3]


@pytest.mark.parametrize("count", [7, 8, 9, 16])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("micro", [1, 3])
def test_gathered_ids_come_once_each_in_order(count, drop_last, micro):
    def loss(model, batch):
        return mse(model, batch), {"ids": Gather(batch[2])}

    data = torch.utils.data.TensorDataset(*rows(count).tensors, torch.arange(count))
    step = training(mlp(), data, 7, ddpfn.with_no_sync(micro), loss=loss, drop_last=drop_last)
    assert run(step, 3).metrics["ids"].tolist() == list(
        range(count // 7 * 7 if drop_last else count)
    )


@every_transport
def test_every_rank_gets_global_metrics_when_most_have_no_rows(runner):
    def fn(x):
        return {
            "mean": Mean.of(x),
            "max": Max(x),
            "min": Min(x),
            "all": Gather(x),
            "n": Sum(len(x)),
        }

    def checking(step):
        def wrapped(state, batch):
            state, metrics = step(state, batch)
            seen = {key: metric.compute() for key, metric in metrics.items()}
            assert seen.pop("all").tolist() == [-3, -1]
            assert seen == {"mean": -2, "max": -1, "min": -3, "n": 2}
            return state, {**metrics, "renamed": metrics["n"], "local": Sum(len(batch))}

        return wrapped

    data = torch.tensor([-3.0, -1.0])
    metrics = runner(measuring(fn, data, 8, ddpfn.with_allreduce_metrics(), checking), 4).metrics
    assert (metrics["n"], metrics["renamed"], metrics["local"], len(metrics["all"])) == (2, 2, 2, 2)


def test_reading_changes_nothing_and_totals_stay_exact():
    first = Mean.of(torch.tensor([1.0, 2.0]))
    assert first.compute() == first.compute() == 1.5
    assert first.merge(Mean(3.0, 1)).compute() == 2 and first.compute() == 1.5
    total, ones = Sum(torch.tensor(0.0)), Mean.of(torch.ones(20_000_000))
    for _ in range(20):
        total = total.merge(Sum(torch.ones(1_000_001).sum()))
    assert total.compute() == 20_000_020
    assert (ones.total, ones.count) == (20_000_000, 20_000_000)
    assert math.isnan(Mean(math.nan, 0).compute())
    assert Mean(math.nan, 0).merge(first).compute() == 1.5


@every_transport
def test_two_kinds_under_one_key_name_the_key_and_ranks(runner):
    step = measuring(lambda x: {"k": Sum(1) if ddpfn.rank() else Mean(1, 1)}, torch.ones(4), 4)
    with pytest.raises(TypeError, match="'k' is a Mean on rank 0 and a Sum on rank 1"):
        runner(step, 2)


@every_transport
def test_keys_on_some_ranks_and_steps_and_a_class_of_the_users(runner):
    class Distinct:
        def __init__(self, values):
            self.values = frozenset(values)

        def merge(self, other):
            return Distinct(self.values | other.values)

        def compute(self):
            return len(self.values)

    def fn(ids):
        some = {f"has {n}": Sum(1) for n in reversed(ids.tolist()) if n in (3, 8)}
        return {**some, "distinct": Distinct((ids % 4).tolist()), "table": Sum(torch.eye(2))}

    method = Distinct.merge
    metrics = runner(measuring(fn, torch.arange(10), 4), 2).metrics
    close(metrics.pop("table"), 6 * torch.eye(2).double())
    assert metrics == {"has 3": 1, "has 8": 1, "distinct": 4}
    assert Distinct.merge is method


def test_then_is_called_once_an_epoch(tmp_path):
    from sklearn.metrics import roc_auc_score

    def auroc(labels, scores):
        with (tmp_path / "calls").open("a") as file:
            file.write("x")
        return roc_auc_score(labels, scores)

    data = torch.utils.data.TensorDataset(torch.arange(21) % 2, torch.rand(21))
    result = simulate(measuring(lambda b: {"auroc": Gather(*b, then=auroc)}, data, 4, epochs=2), 3)
    assert result.epochs == [{"auroc": roc_auc_score(*data.tensors)}] * 2
    assert (tmp_path / "calls").read_text() == "xx"


@pytest.mark.parametrize("shared", [False, True], ids=["new each step", "one object"])
def test_torchmetrics_objects_count_each_row_once(shared):
    # Not at the top, where every rank of every test here would import them.
    import torchmetrics

    def make():
        classification = torchmetrics.classification
        return {
            "auroc": classification.BinaryAUROC(),
            "table": classification.BinaryConfusionMatrix(),
            "total": torchmetrics.SumMetric(),
            "top": torchmetrics.MaxMetric(),
            "pearson": torchmetrics.PearsonCorrCoef(),
        }

    def fill(metrics, scores, labels):
        for key, metric in metrics.items():
            truth = labels.float() if key == "pearson" else labels
            metric.update(*([scores] if key in ("total", "top") else [scores, truth]))
        return metrics

    data, held = torch.utils.data.TensorDataset(torch.rand(19), torch.arange(19) % 2), make()
    step = measuring(lambda b: fill(held if shared else make(), *b) if len(b[0]) else {}, data, 6)
    expected = {key: metric.compute() for key, metric in fill(make(), *data.tensors).items()}
    for key, value in run(step, 3).metrics.items():
        close(torch.as_tensor(value).float(), expected.pop(key).float(), 1e-5)
    assert not expected


def test_allreduce_metrics_costs_one_collective_however_many_keys():
    def count(keys):
        step = measuring(
            lambda x: {f"k{n}": Mean.of(x) for n in range(keys)},
            torch.ones(8),
            2,
            ddpfn.with_allreduce_metrics(),
        )
        return [(c.kind, c.step) for c in simulate(step, 2).collectives]

    assert count(1) == count(200)
    assert count(1).count(("metrics", 2)) == 1


def test_a_collection_of_torchmetrics_objects_is_refused_with_the_way_out():
    import torchmetrics

    collection = torchmetrics.MetricCollection([torchmetrics.SumMetric()])
    with pytest.raises(TypeError, match="keys of their own"):
        simulate(measuring(lambda batch: {"all": collection}, torch.ones(2), 2), 1)


def test_complex_values_keep_their_imaginary_part():
    def step(state, batch):
        return state, {"sum": Sum(batch.sum(0)), "mean": Mean.of(batch, batch.real[:, 0] > 0)}

    data = torch.randn(7, 2, dtype=torch.complex128)
    values = simulate(ddpfn.with_sharded_sampler(data, 4)(step), 3).metrics
    torch.testing.assert_close(values["sum"], data.sum(0))
    assert values["mean"] == pytest.approx(data[data.real[:, 0] > 0].mean().item())


@pytest.mark.parametrize("order", [1, -1])
def test_a_skip_counts_once_on_either_side_of_allreduce(order):
    (data := rows(7)).tensors[0][0] = math.nan
    both = [ddpfn.with_skip_nonfinite(), ddpfn.with_allreduce_metrics()][::order]
    assert simulate(training(mlp(), data, 4, *both), 3).metrics["skipped"] == 1


def test_a_global_metric_that_a_closure_replaces():
    inner = ddpfn.with_allreduce_metrics()(lambda state, batch: (state, {"n": Sum(len(batch))}))

    def replacing(new):
        def step(state, batch):
            return state, {"n": Sum(new(inner(state, batch)[1]["n"].compute(), batch))}

        return simulate(ddpfn.with_sharded_sampler(range(7), 7)(step), 3).metrics["n"]

    assert replacing(lambda total, batch: 2 * total) == 14
    with pytest.raises(ValueError, match="was global"):
        replacing(lambda total, batch: len(batch))


def test_a_subclass_of_mean_and_a_metric_made_of_metrics_survive_a_resume(tmp_path):
    class Perplexity(Mean):
        def compute(self):
            return math.exp(super().compute())

    class Median:
        def __init__(self, rows):
            self.rows = rows

        def merge(self, other):
            return Median(self.rows.merge(other.rows))

        def compute(self):
            return self.rows.compute().median().item()

    def step(state, batch):
        return state, {"perplexity": Perplexity.of(batch), "median": Median(Gather(batch))}

    for steps in (1, 3):
        data = ddpfn.with_sharded_sampler(torch.arange(7.0), 3, steps=steps)
        result = simulate(ddpfn.compose(step, data, ddpfn.with_checkpoints(tmp_path, every=1)), 2)
    assert result.metrics == {"perplexity": math.exp(3), "median": 3}
