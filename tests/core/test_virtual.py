"""Virtual ranks give the same bits at any world size."""

import pytest
import torch
from support import (
    adamw,
    assert_matches,
    assert_same_bits,
    batches_of,
    mlp,
    mse,
    plain,
    rows,
    run,
    state_of,
    training,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate

SIX = ddpfn.with_virtual_ranks(6)


def noisy(*transforms, **options):
    torch.manual_seed(0)
    model = mlp(nn.BatchNorm1d(6), nn.Dropout(), dtype=torch.float32)
    options |= {"optimizer": adamw, "epochs": 2, "shuffle": True, "clip": 0.5}
    return training(model, rows(75, torch.float32), 31, SIX, *transforms, **options)


@pytest.mark.parametrize(
    ("world", "backend"), [(2, "shm"), (3, "gloo"), (4, "shm"), (6, "shm"), (6, "gloo")]
)
def test_dropout_and_batchnorm_give_the_same_bits(world, backend):
    alone, spread = run(noisy(), 1), run(noisy(), world, backend=backend)
    assert_same_bits(spread.state, alone.state)
    assert (spread.history, spread.epochs) == (alone.history, alone.epochs)


def test_the_same_bits_across_a_resume_and_in_a_simulation(tmp_path):
    saves, whole = ddpfn.with_checkpoints(tmp_path, every=1), run(noisy(), 2)
    run(noisy(saves, steps=2), 3)
    run(noisy(saves, steps=4), 1)
    for other in (run(noisy(saves), 6), simulate(noisy(), 4)):
        assert_same_bits(other.state, whole.state)
        assert other.history == whole.history


def test_a_direct_call_replays_a_step_of_the_run():
    model, data = mlp(nn.BatchNorm1d(6), nn.Dropout(), dtype=torch.float32), rows(13, torch.float32)
    step = training(model, data, 13, SIX)
    state, metrics = step(state_of(model), data[:])
    result = run(step, 3)
    assert_same_bits(state, result.state)
    assert metrics["loss"].compute() == result.metrics["loss"]


def test_they_compute_the_plain_result_even_with_empty_shares():
    model, data = mlp(), rows(23)
    evaluate = ddpfn.with_validation(ddpfn.with_sharded_sampler(data, 9)(ddpfn.eval_step(mse)))
    result = run(training(model, data, 10, SIX, ddpfn.with_no_sync(2), evaluate), 2)
    assert_matches(result.state, expected := plain(model, batches_of(data, 10)))
    assert result.metrics["val_loss"] == pytest.approx(mse(expected, data[:]).item(), abs=1e-9)


def test_an_exception_names_the_virtual_rank():
    step = ddpfn.compose(
        lambda s, b: (s, {"x": 1 / (ddpfn.rank() - 4)}),
        SIX,
        ddpfn.with_sharded_sampler(range(6), 6),
    )
    with pytest.raises(ZeroDivisionError, match=r"virtual rank 4, in step 1\.\nOn rank 1:"):
        run(step, 2)


def test_what_cannot_keep_the_promise_is_refused():
    with pytest.raises(ValueError, match="6 or less"):
        run(noisy(), 7)
    with pytest.raises(ValueError, match="cannot keep its promise"):
        run(noisy(ddpfn.wrap_with(DDP)), 2)


def test_a_direct_call_never_spends_its_argument():
    step = ddpfn.compose(ddpfn.train_step(mse), ddpfn.with_virtual_ranks(3), ddpfn.with_donation())
    model, batch = mlp(), rows(7)[:]
    states = [state_of(model)]
    for _ in range(3):
        states.append(step(states[-1], batch)[0])
    for count, state in enumerate(states):
        assert_matches(state, plain(model, [batch] * count))


@pytest.mark.parametrize("world", [1, 2, 3, 5])
def test_a_sum_of_many_chunks_adds_the_virtual_ranks_in_order(world):
    def term(rank):
        return torch.randn(300_001, generator=torch.Generator().manual_seed(rank)) * 10.0**rank

    def step(state, batch):
        expected = term(0) + term(1) + term(2) + term(3) + term(4)
        return state, {"same": ddpfn.Min(ddpfn.all_sum(term(ddpfn.rank())).eq(expected).int())}

    data = ddpfn.with_sharded_sampler(range(5), 5)
    for backend in ("shm", "gloo"):
        composed = ddpfn.compose(step, data, ddpfn.with_virtual_ranks(5))
        assert run(composed, world, backend=backend).metrics["same"] == 1
