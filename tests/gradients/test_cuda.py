"""The plain result on a GPU: NCCL with a device a rank, and two ranks that share one over gloo."""

import pytest
import torch
from support import (
    adamw,
    assert_matches,
    batches_of,
    close,
    mlp,
    mse,
    plain,
    rows,
    training,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpfn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["nccl", "shared"])
def run(request):
    size, device = {"nccl": (torch.cuda.device_count(), "cuda"), "shared": (2, "cuda:0")}[
        request.param
    ]
    return lambda step: ddpfn.run_distributed(step, size, device=device)


def on_gpu(model, batch):
    assert batch[0].is_cuda
    return mse(model, batch), {
        "targets": ddpfn.Gather(batch[1]),
        "sums": ddpfn.Sum(batch[1].sum(0)),
    }


@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])
def test_ragged_batches(run, wrap):
    model, data = mlp(), rows(23)
    result = run(training(model, data, 11, ddpfn.with_no_sync(3), *wrap, loss=on_gpu, clip=0.3))
    assert_matches(result.state, plain(model, batches_of(data, 11), clip=0.3))
    close(result.metrics["targets"], data.tensors[1])
    close(result.metrics["sums"], data.tensors[1].sum(0))


def test_fsdp():
    model, data = mlp(), rows(23)
    step = training(model, data, 11, ddpfn.wrap_with(fully_shard))
    state = ddpfn.run_distributed(step, torch.cuda.device_count()).state
    assert_matches(state, plain(model, batches_of(data, 11)))


def test_sync_batchnorm(run):
    model, data = mlp(nn.BatchNorm1d(6)), rows(24)
    state = run(training(model, data, 7, ddpfn.with_sync_batchnorm())).state
    assert_matches(state, plain(model, batches_of(data, 7)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(run, dtype):
    model, data = mlp(dtype=torch.float32), rows(23, torch.float32)
    state = run(training(model, data, 12, ddpfn.with_autocast(dtype))).state
    assert_matches(state, plain(model, batches_of(data, 12)), torch.finfo(dtype).eps)


def test_a_checkpoint_moves_between_the_cpu_and_the_gpu(run, tmp_path):
    model, data = mlp(), rows(23)

    def until(steps):
        saving = ddpfn.with_checkpoints(tmp_path, every=1)
        return training(model, data, 5, saving, optimizer=adamw, steps=steps)

    ddpfn.run_distributed(until(1), 2, device="cpu")
    run(until(3))
    state = ddpfn.run_distributed(until(5), 3, device="cpu").state
    assert_matches(state, plain(model, batches_of(data, 5), optimizer=adamw))


def test_virtual_ranks_repeat_their_dropout():
    step = training(mlp(nn.Dropout()), rows(23), 11, ddpfn.with_virtual_ranks(3))
    one, two = (ddpfn.run_distributed(step, size, device="cuda:0").state for size in (1, 2))
    close(one.params, two.params, 0)
