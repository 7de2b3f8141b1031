"""ddpfn.testing finds each planted fault, and raises no false alarm."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from support import (
    Idle,
    adamw,
    assert_matches,
    assert_same_bits,
    batches_of,
    close,
    contrastive,
    functional_step,
    mlp,
    mse,
    per_block,
    plain,
    python,
    rows,
    run,
    script,
    sequences,
    sgd,
    state_of,
    token_loss,
    token_mean,
    training,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import ddpfn
from ddpfn.testing import assert_equivalent, assert_pure, simulate


@pytest.mark.filterwarnings("ignore:BatchNorm layer")
def test_a_simulation_is_in_this_process_and_agrees_with_real_ranks():
    def loss(model, batch):
        return mse(model, batch) * random.random(), {"pid": ddpfn.Max(os.getpid())}

    step = training(
        mlp(nn.BatchNorm1d(6), nn.Dropout()), rows(39), 14, ddpfn.with_no_sync(1), loss=loss
    )
    before = torch.get_rng_state()
    simulated = simulate(step, 3)
    assert torch.equal(before, torch.get_rng_state())
    assert_same_bits(simulated.state, run(step, 3).state)
    assert simulated.metrics["pid"] == os.getpid()
    assert simulate(step, 3).collectives == simulated.collectives


def test_256_ranks():
    model, data = mlp(), rows(301)
    assert_matches(
        simulate(training(model, data, 300), 256).state, plain(model, batches_of(data, 300))
    )


def test_wrappers_are_pointed_to_real_processes():
    with pytest.raises(ValueError, match="real processes"):
        simulate(training(mlp(), rows(4), 2, ddpfn.wrap_with(DDP)), 2)


def test_a_debugger_works_on_a_simulated_rank(tmp_path):
    program = """
        import ddpfn
        def step(state, batch):
            if ddpfn.rank() == 2:
                breakpoint()
            return state, {"n": ddpfn.all_sum(1)}
        print(ddpfn.testing.simulate(ddpfn.with_sharded_sampler(range(3), 3)(step), 3).metrics)
    """
    out = python(script(tmp_path, program), stdin="p batch\nc\n")
    assert "tensor([2])" in out and "{'n': 3.0}" in out


def scaled(factor):
    def step(state, batch):
        state, grads, metrics = ddpfn.grad(mse)(state, batch)
        return state.apply_gradients({name: g * factor() for name, g in grads.items()}), metrics

    return step


def local_grads(state, batch):
    model = state.to_module()

    def loss(params):
        return F.mse_loss(torch.func.functional_call(model, params, batch[0]), batch[1])

    return state.apply_gradients(torch.func.grad(loss)(state.params)), {}


def around(step, dtype=torch.float32):
    start = ddpfn.with_state(state_of(mlp(dtype=dtype), adamw))
    return ddpfn.compose(step, start, ddpfn.with_sharded_sampler(rows(30, dtype), 11))


def single(loss, *middle):
    model = mlp(*middle, dtype=torch.float32)
    return training(model, rows(36, torch.float32), 12, loss=loss, optimizer=adamw)


def on_weights(summed):
    start = ddpfn.with_state({"weight": torch.randn(2, 4)})
    return ddpfn.compose(
        functional_step(summed), start, ddpfn.with_sharded_sampler(rows(9, torch.float32), 7)
    )


def masked(loss):
    model, data = sequences([40, 3, 17, 1, 29, 8, 2, 0])
    return training(model.float(), data, 8, loss=loss, optimizer=adamw)


def hidden_count(model, batch):
    losses = F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1], reduction="none")
    return (losses / (batch[1] != -100).sum()).sum()


LOCAL = ddpfn.with_local_statistics()
PLANTED = {
    "uncounted mask": lambda: LOCAL(masked(hidden_count)),
    "BatchNorm": lambda: LOCAL(single(mse, nn.BatchNorm1d(6))),
    "from NumPy": lambda: single(lambda *a: mse(*a) * np.random.rand()),
    "loss across rows": lambda: LOCAL(single(lambda *a: contrastive(*a, gather=lambda t: t))),
    "missing all_sum": lambda: around(local_grads),
    "missing all_sum. Ranks": lambda: on_weights(False),
    "constant factor of 2": lambda: around(scaled(ddpfn.world_size)),
    "sum over rows": lambda: ddpfn.with_audit(False)(
        single(lambda m, b: m(b[0]).flatten().dot(b[1].flatten()))
    ),
    "metric is a scalar": lambda: LOCAL(single(lambda m, b: (mse(m, b), {"top": b[0].max()}))),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_fault_is_caught_with_its_own_explanation(cause):
    with pytest.raises(
        AssertionError, match="World size 2 differs from one process at step 1"
    ) as caught:
        assert_equivalent(PLANTED[cause]())
    found, explanation = str(caught.value).split("Likely cause")
    assert "'" in found  # The tensor's name.
    named = {other.split(".")[0] for other in PLANTED if other in explanation}
    assert named == {cause.split(".")[0]}


def test_the_first_step_that_differs_is_named():
    model, data = sequences([40] * 8 + [40, 3, 17, 1])
    with pytest.raises(AssertionError, match=r"step 3: the gradient of '0.weight' is off by"):
        assert_equivalent(training(model, data, 4, loss=hidden_count))


def test_the_remedies_pass():
    assert_equivalent(masked(token_loss))
    assert_equivalent(masked(token_mean))
    assert_equivalent(single(mse, nn.Dropout()))
    assert_equivalent(single(contrastive))
    assert_equivalent(on_weights(True))
    assert_equivalent(ddpfn.with_sync_batchnorm()(single(mse, nn.BatchNorm1d(6))))
    assert_equivalent(ddpfn.with_virtual_ranks(3)(single(mse, nn.BatchNorm1d(6), nn.Dropout())))
    assert_equivalent(ddpfn.with_autocast()(single(mse)))


@pytest.mark.parametrize("seed", range(30))
def test_no_false_alarm_in_float32(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    middle = draw.choice([[], [nn.LayerNorm(6)], [nn.ReLU(), nn.Linear(6, 6), nn.Softmax(1)]])
    step = training(
        mlp(*middle, dtype=torch.float32),
        rows(draw.randint(1, 200), torch.float32),
        draw.randint(1, 64),
        ddpfn.with_no_sync(draw.randint(1, 4)),
        optimizer=draw.choice([sgd, adamw]),
        clip=draw.choice([None, 0.1]),
        epochs=3,
    )
    assert_equivalent(step, (2, draw.randint(3, 8)), steps=5)


def test_self_sharded_data_and_a_whole_job_have_no_side_effects(tmp_path):
    data, seen = rows(17), []
    step = ddpfn.compose(
        ddpfn.train_step(mse),
        ddpfn.with_state(state_of(mlp())),
        ddpfn.with_batches(lambda shard: DataLoader(data, 4, sampler=shard.sampler(data))),
        lambda inner: lambda state, batch: inner(state, batch),
        *(ddpfn.with_checkpoints(tmp_path, every=1), ddpfn.with_logging(seen.append)),
        *(ddpfn.with_donation(), ddpfn.with_allreduce_metrics(), ddpfn.with_no_sync(2)),
    )
    assert_equivalent(step, steps=None)
    assert not seen and not list(tmp_path.iterdir())


def test_on_real_processes_with_wrappers():
    class Doubling(Idle):
        def finish_grad_sync(self):
            for param in self.parameters():
                torch.distributed.all_reduce(param.grad)
                param.grad *= 2

    for wrapper in (DDP, per_block):
        assert_equivalent(ddpfn.wrap_with(wrapper)(single(mse)), processes=True)
    with pytest.raises(AssertionError, match="factor of 4"), pytest.warns(match="neither the mean"):
        assert_equivalent(ddpfn.wrap_with(Doubling)(single(mse)), processes=True)


def test_a_pure_step_passes():
    state, batch = state_of(mlp(nn.BatchNorm1d(6), nn.Dropout()), adamw), rows(5)[:]
    assert_pure(ddpfn.train_step(mse), state, batch)
    assert_pure(scaled(lambda: 1), state, batch)
    assert_pure(ddpfn.compose(scaled(lambda: torch.rand(()))), state, batch)


def test_each_impurity_is_named_and_tensors_are_put_back():
    state, batch, counter = state_of(model := mlp()), rows(5)[:], itertools.count()
    impure = {
        r"mutated state.params\['0.bias'\]": lambda: state.params["0.bias"].data.add_(1),
        r"mutated batch\[1\]": lambda: batch[1].mul_(2),
        "mutated variable 'model'.*2.weight": lambda: model[2].weight.data.zero_(),
        "mutated variable 'model'.*0.weight.grad": lambda: mse(model, batch).backward(),
        r"mutated state.extras\['new'\]": lambda: state.extras.update(new=1),
        r"random state \(torch's": lambda: torch.rand(()),
        r"random state \(Python's": random.random,
    }
    for message, act in impure.items():
        with pytest.raises(AssertionError, match=message):
            assert_pure(lambda s, b, act=act: (act(), (s, {}))[1], state, batch)
    assert_matches(state, model, 0)
    close(batch, rows(5)[:], 0)
    with pytest.raises(AssertionError, match=r"another metrics\['n'\]"):
        assert_pure(lambda s, b: (s, {"n": next(counter)}), state, batch)


def test_assert_equivalent_checks_the_validation_too():
    def weighted(model, batch):
        labels = (batch[1][:, 0] > 0).long()
        return F.cross_entropy(model(batch[0]), labels, torch.tensor([1.0, 9.0]).double()).sqrt()

    validation = ddpfn.compose(
        ddpfn.eval_step(weighted), ddpfn.with_sharded_sampler(rows(11), 6), LOCAL
    )
    with pytest.raises(AssertionError, match=r"(?s)In with_validation.*masked or weighted"):
        assert_equivalent(training(mlp(), rows(7), 4, ddpfn.with_validation(validation)))
