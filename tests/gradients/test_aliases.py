"""Gradients that autograd leaves in one memory, or in that of an activation's gradient."""

import pytest
import torch
from support import F64, RUNNERS, assert_matches, batches_of, mlp, mse, plain, rows, run, training
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn
from ddpfn.testing import simulate


class TwoOffsets(nn.Module):
    """On one row, both offsets and the first layer's output get views of one gradient."""

    def __init__(self, length):
        super().__init__()
        self.first, self.last = nn.Linear(4, 256), nn.Linear(256, 2)
        self.a, self.b = (nn.Parameter(torch.randn(length, 256)) for _ in range(2))
        self.double()

    def forward(self, x):
        hidden = self.first(x[:, None].expand(-1, len(self.a), -1))
        return self.last((hidden + self.a[None] + self.b[None]).tanh()).mean(1)


def assert_exact(runner, world, length, *more, **options):
    model, data = TwoOffsets(length), rows(10)
    result = runner(training(model, data, 4, *more, **options), world)
    assert_matches(result.state, plain(model, batches_of(data, 4), **options))


@pytest.mark.parametrize("transport", RUNNERS)
@pytest.mark.parametrize("length", [3, 1024])
def test_they_are_summed_over_ranks_once(transport, length):
    assert_exact(RUNNERS[transport], 3, length)


def test_backward_may_give_two_large_parameters_the_very_same_tensor():
    def loss(model, batch):
        def tie():
            model.b.grad = model.a.grad

        value = mse(model, batch)
        value.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(tie))
        return value

    model, data = TwoOffsets(1024), rows(8)
    result = run(training(model, data, 4, loss=loss), 2)
    assert_matches(result.state, plain(model, batches_of(data, 4), loss))


@pytest.mark.parametrize("length", [3, 1024])
@pytest.mark.parametrize("world", [1, 2])
def test_a_later_slice_is_added_once(world, length):
    assert_exact(simulate, world, length, ddpfn.with_no_sync(4))


@pytest.mark.parametrize(
    "wrap",
    [ddpfn.wrap_with(DDP), ddpfn.wrap_with(DDP, gradient_as_bucket_view=True)],
    ids=["ddp", "bucket view"],
)
def test_under_ddp(wrap):
    assert_exact(run, 2, 3, wrap, ddpfn.with_no_sync(2), clip=0.01)


def test_under_fsdp():
    assert_exact(run, 2, 3, ddpfn.wrap_with(fully_shard), ddpfn.with_no_sync(2), clip=0.01)


class TwoTables(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Embedding(2, 2, sparse=True, dtype=F64) for _ in range(2))

    def forward(self, x):
        index = (x[:, 0] > 0).long()
        return self.a(index) + self.b(index)


@pytest.mark.parametrize("model", [lambda: TwoOffsets(3), TwoTables], ids=["dense", "sparse"])
def test_a_step_may_scale_each_in_place(model):
    model, batch = model(), rows(1)[:]
    _, grads, _ = ddpfn.grad(mse)(ddpfn.TrainState.create(model), batch)
    for grad in grads.values():
        grad.mul_(0.5)
    expected = torch.autograd.grad(mse(model, batch) / 2, list(model.parameters()))
    for got, wanted in zip(grads.values(), expected, strict=True):
        torch.testing.assert_close(got.to_dense(), wanted.to_dense())


def test_an_ordinary_large_gradient_is_summed_where_autograd_left_it():
    def loss(model, batch):
        model[2].weight.register_hook(lambda grad: places.update({ddpfn.rank(): grad.data_ptr()}))
        return mse(model, batch)

    def step(state, batch):
        grads = ddpfn.grad(loss)(state, batch)[1]
        return state, {"moved": ddpfn.Max(grads["2.weight"].data_ptr() != places[ddpfn.rank()])}

    model, places = mlp(nn.Linear(6, 400), nn.Linear(400, 400), nn.Linear(400, 6)), {}
    more = ddpfn.with_state(ddpfn.TrainState.create(model)), ddpfn.with_audit(False)
    job = ddpfn.compose(step, ddpfn.with_sharded_sampler(rows(4), 4), *more)
    assert simulate(job, 2).metrics["moved"] == 0
