"""Bad input gets an error that names the cause and the way out."""

from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
    mlp,
    mse,
    rows,
    run,
    sgd,
    state_of,
    training,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

import ddpfn
from ddpfn import compose, train_step, with_sharded_sampler
from ddpfn.testing import assert_equivalent, simulate

DATA = rows(5)


def call(step):
    return step(state_of(mlp()), DATA[:])


def idle(state, batch):
    return state, {}


def passing(step):
    return lambda state, batch: step(state, batch)


def plateau():
    optimizer = sgd((model := mlp()).parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return ddpfn.with_state(ddpfn.TrainState.create(model, optimizer, scheduler))


def outside_model():
    model = mlp()
    return train_step(lambda _, batch: mse(model, batch))(state_of(model), DATA[:])


def endless():
    held = {"x": torch.ones(3, 4)}
    held["again"] = held
    return held


FEED = with_sharded_sampler(DATA, 2)
BEFORE_LAUNCH = {
    "world_size must be at least 1": lambda: run(training(mlp(), DATA, 2), 0),
    "world_size must be an integer": lambda: run(training(mlp(), DATA, 2), 2.0),
    "timeout must be": lambda: run(training(mlp(), DATA, 2), 2, timeout=0),
    "backend must be": lambda: run(training(mlp(), DATA, 2), 2, backend="nccl"),
    "99 CUDA devices are needed": lambda: run(training(mlp(), DATA, 2), 99, device="cuda"),
    "is empty": lambda: with_sharded_sampler(rows(0), 2),
    "drop all 5 rows": lambda: with_sharded_sampler(DATA, 6, drop_last=True),
    "batch_size must be at least 1": lambda: with_sharded_sampler(DATA, 0),
    "DataLoader.*with_batches": lambda: with_sharded_sampler(DataLoader(DATA), 2),
    "twice.*with_batches": lambda: with_sharded_sampler(
        DATA, 2, sampler=DistributedSampler(DATA, 2, 0)
    ),
    "Remove shuffle": lambda: with_sharded_sampler(DATA, 2, shuffle=True, sampler=[0]),
    "argument 'workers'": lambda: with_sharded_sampler(DATA, 2, workers=2),
    "tuple of columns": lambda: with_sharded_sampler(DATA.tensors, 2),
    "dict of columns": lambda: with_sharded_sampler({"x": [1, 2]}, 2),
    "only once": lambda: with_sharded_sampler((n for n in range(3)), 2),
    "expected a dataset": lambda: with_sharded_sampler("data.csv", 2),
    "expected a function from a Shard": lambda: ddpfn.with_batches(DataLoader(DATA)),
    "has no data": lambda: run(train_step(mse), 2),
    "has no state": lambda: run(compose(train_step(mse), FEED), 2),
    "state is a Sequential": lambda: ddpfn.with_state(mlp()),
    "not this model's": lambda: ddpfn.TrainState.create(mlp(), sgd(mlp().parameters())),
    "no values yet": lambda: ddpfn.TrainState.create(nn.LazyLinear(2)),
    "has no optimizer": lambda: train_step(mse)(ddpfn.TrainState.create(mlp()), DATA[:]),
    "must be a scalar": lambda: call(train_step(lambda model, batch: model(batch[0]))),
    "expected a loss": lambda: call(train_step(lambda *a: mse(*a).item())),
    "do not detach": lambda: call(train_step(lambda *a: mse(*a).detach())),
    "rather than a model from outside": outside_model,
    "cannot be merged": lambda: call(train_step(lambda *a: (mse(*a), {"x": torch.ones(3)}))),
    r"must return \(state, metrics\)": lambda: call(compose(lambda state, batch: state)),
    "already has with_no_sync": lambda: compose(
        idle, ddpfn.with_no_sync(2), passing, ddpfn.with_no_sync(3)
    ),
    "already has with_sharded": lambda: compose(idle, FEED, ddpfn.with_batches(list)),
    r"Write with_donation\(": lambda: compose(idle, ddpfn.with_donation),
    "with_no_sync.* would do nothing": lambda: call(compose(idle, ddpfn.with_no_sync(2))),
    "with_compile.* would do nothing": lambda: call(compose(idle, ddpfn.with_compile())),
    "wrap_with.* would do nothing": lambda: compose(ddpfn.eval_step(mse), ddpfn.wrap_with(DDP)),
    "needs a metric": lambda: run(compose(train_step(mse), plateau(), FEED), 1),
    "no scheduler": lambda: run(training(mlp(), DATA, 2, ddpfn.with_schedule()), 1),
    "unknown, frozen": lambda: state_of(mlp()).apply_gradients({"typo": torch.ones(1)}),
    "above 0, or None, got nan": lambda: run(training(mlp(), DATA, 2), 2, timeout=float("nan")),
    "min_delta must be a finite": lambda: ddpfn.with_early_stopping(min_delta=float("nan")),
    "rtol must be a finite": lambda: assert_equivalent(training(mlp(), DATA, 2), rtol=float("nan")),
    "drop_last must be True or": lambda: with_sharded_sampler(DATA, 2, drop_last="false"),
    "shuffle must be True or": lambda: with_sharded_sampler(DATA, 2, shuffle="False"),
    "replicate must be True or": lambda: with_sharded_sampler(DATA, 2, replicate="0"),
    "pin_memory must be True or": lambda: with_sharded_sampler(DATA, 2, pin_memory="no"),
    "best must be True or": lambda: ddpfn.load_weights(
        ROOT / "tests/fixtures/version-1", mlp(), best="no"
    ),
    "with_checkpoints: .* is a URL": lambda: ddpfn.with_checkpoints("s3://bucket/run", every=1),
    "'gs:/bucket' is a URL": lambda: ddpfn.logs.TensorBoard(Path("gs://bucket")),
    "logs: .* is a URL": lambda: ddpfn.logs.CSV("hdfs://host/log.csv"),
    "load_weights: .* is a URL": lambda: ddpfn.load_weights("s3://bucket/run", mlp()),
    "world_size must be at most 4096": lambda: simulate(training(mlp(), DATA, 2), 10**6),
    "n must be at most 4096": lambda: ddpfn.with_virtual_ranks(10**6),
    r"batch\['again'\] refers back": lambda: train_step(mse)(state_of(mlp()), endless()),
    r"state\['again'\] refers back": lambda: ddpfn.with_state(endless()),
    r"rows\[0\]\['again'\] refers": lambda: simulate(with_sharded_sampler([endless()], 1)(idle), 1),
    "no field 'ema'": lambda: state_of(mlp()).replace(ema=1),
}


@pytest.mark.parametrize("message", BEFORE_LAUNCH)
def test_refused_before_any_launch(message, monkeypatch):
    monkeypatch.delattr("ddpfn.run.api.launch")
    with pytest.raises((TypeError, ValueError), match=message):
        BEFORE_LAUNCH[message]()


@pytest.mark.parametrize("transform", [ddpfn.with_no_sync(2), ddpfn.wrap_with(DDP)], ids=repr)
def test_a_run_refuses_a_transform_that_its_step_ignores(transform):
    with pytest.raises(ValueError, match=r"never calls ddpfn\.grad"):
        run(compose(idle, transform, FEED), 2)


def test_a_run_setting_hidden_in_a_closure_is_refused(tmp_path):
    hidden = passing(ddpfn.with_checkpoints(tmp_path, every=1)(idle))
    with pytest.raises(ValueError, match="hidden inside a plain function"):
        simulate(compose(hidden, FEED), 2)


def test_transforms_work_directly_and_as_decorators():
    @ddpfn.wrap_with(lambda module: 1 / 0)
    @ddpfn.with_no_sync(2)
    def step(state, batch):
        return train_step(lambda m, b: (mse(m, b), {"calls": ddpfn.Sum(1)}))(state, batch)

    assert repr(step) == "compose(step, with_no_sync(2), wrap_with(<lambda>))"
    assert call(step)[1]["calls"].compute() == 2


def test_a_setting_behind_a_closure_is_not_ignored():
    def hiding(transform):
        inner = transform(lambda state, batch: (state, {}))
        return ddpfn.with_sharded_sampler([1, 2], 2)(lambda state, batch: inner(state, batch))

    with pytest.raises(ValueError, match="hidden inside"):
        simulate(hiding(ddpfn.with_virtual_ranks(2)), 2)
    with pytest.raises(ValueError, match="would do nothing"):
        simulate(hiding(ddpfn.with_no_sync(2)), 2)


def test_a_metric_that_is_no_loss_needs_its_direction():
    with pytest.raises(ValueError, match='mode="min" or "max"'):
        ddpfn.with_best_state("val_accuracy")
