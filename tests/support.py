"""Small models and data, and the plain PyTorch run that ddpfn is held to."""

import contextlib
import copy
import functools
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import ddpfn

ROOT = Path(__file__).parents[1]
F64 = torch.float64

run = functools.partial(ddpfn.run_distributed, device="cpu")
RUNNERS = {
    "shm": run,
    "gloo": functools.partial(run, backend="gloo"),
    "simulated": ddpfn.testing.simulate,
}
every_transport = pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)


def mlp(*middle, dtype=F64):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 2)).to(dtype)


def rows(count, dtype=F64):
    generator = torch.Generator().manual_seed(count)
    return TensorDataset(*(torch.randn(count, n, dtype=dtype, generator=generator) for n in (4, 2)))


def batches_of(dataset, size, epochs=1):
    return [dataset[start : start + size] for start in range(0, len(dataset), size)] * epochs


def mse(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def two_lines(state, batch):
    state, grads, metrics = ddpfn.grad(mse)(state, batch)
    return state.apply_gradients(grads), metrics


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01)


def state_of(model, optimizer=sgd, **options):
    return ddpfn.TrainState.create(model, optimizer(model.parameters()), **options)


def training(model, dataset, size, *transforms, loss=mse, optimizer=sgd, clip=None, **options):
    return ddpfn.compose(
        ddpfn.train_step(loss, max_grad_norm=clip),
        ddpfn.with_state(state_of(model, optimizer)),
        ddpfn.with_sharded_sampler(dataset, size, **options),
        *transforms,
    )


def plain(model, batches, loss=mse, optimizer=sgd, clip=None, losses=None):
    """A trained copy of `model`, with no ddpfn involved."""
    model = copy.deepcopy(model)
    optimizer = optimizer(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        value = loss(model, batch)
        value.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        if losses is not None:
            losses.append(value.item())
    return model


def in_phases(model, batches, trains, optimizer):
    """As `plain` with clipping to 0.3, where `trains(step, name)` sets requires_grad."""
    optimizer = optimizer((model := copy.deepcopy(model)).parameters())
    for step, batch in enumerate(batches):
        for name, param in model.named_parameters():
            param.requires_grad_(trains(step, name))
        optimizer.zero_grad()
        mse(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return model


def close(got, expected, atol=1e-9):
    torch.testing.assert_close(got, expected, rtol=0, atol=atol)


def assert_matches(state, model, atol=1e-9):
    close(state.params, {name: p.detach() for name, p in model.named_parameters()}, atol)
    close(state.buffers, dict(model.named_buffers()), atol)


def assert_same_bits(a, b):
    close((a.params, a.buffers, a.step), (b.params, b.buffers, b.step), 0)
    close(a.opt_state["slots"], b.opt_state["slots"], 0)


TIMINGS = "step_seconds", "rows_per_second", "data_wait_seconds"


def untimed(log):
    """The rows of a log, without the columns that differ from run to run."""
    return [{key: value for key, value in row.items() if key not in TIMINGS} for row in log]


def environment(**extra):
    """For a process of its own, which finds these helpers and does not think it is in pytest."""
    ours = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    return {**ours, "PYTHONPATH": str(ROOT / "tests"), "CUDA_VISIBLE_DEVICES": "", **extra}


def script(folder, text):
    path = folder / "script.py"
    path.write_text(textwrap.dedent(text))
    return path


def python(*arguments, cwd=None, stdin=None, **extra):
    """What a Python process prints. It must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        input=stdin,
        env=environment(**extra),
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def launched():
    """The processes of a launch: all those below this process's children, the launch servers."""
    below = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):  # A loader worker may have just ended.
            below += child.children(recursive=True)
    return list(filter(alive, below))


def assert_no_process_left():
    wait_until(lambda: not launched())


def report(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def asking(fn, world=2, **options):
    """What `fn()` gives on each rank."""
    step = ddpfn.compose(
        lambda state, batch: (state, {"answers": ddpfn.Gather([fn()])}),
        ddpfn.with_sharded_sampler(range(world), world),
    )
    return run(step, world, **options).metrics["answers"]


class Crash(Exception):
    pass


def crash_after(count):
    """It raises in the step after that many."""

    def transform(step):
        def wrapped(state, batch):
            if state.step == count:
                raise Crash
            return step(state, batch)

        return wrapped

    return transform


def sequences(lengths):
    tokens = torch.randint(7, (len(lengths), 40))
    labels = torch.where(torch.arange(40) < torch.tensor(lengths)[:, None], tokens.roll(1, 1), -100)
    return nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7)).double(), TensorDataset(
        tokens, labels
    )


def token_mean(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def token_loss(model, batch):
    count = (batch[1] != -100).sum()
    return ddpfn.Mean(token_mean(model, batch) * count, count)  # NaN where nothing counts.


def contrastive(model, batch, gather=ddpfn.all_gather):
    a, b = gather(model(batch[0])), gather(batch[1])
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def functional_step(summed):
    def step(params, batch):
        def total(params):
            return (batch[0] @ params["weight"].T - batch[1]).square().mean(1).sum()

        grads, count = torch.func.grad(total)(params), ddpfn.all_sum(len(batch[0]))
        grads = ddpfn.all_sum(grads) if summed else grads
        return {name: p - 0.1 * grads[name] / count for name, p in params.items()}, {}

    return step


class Idle(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *inputs):
        return self.module(*inputs)


def cpu_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def per_block(module):
    mesh = cpu_mesh()
    for child in module.children():
        if isinstance(child, nn.Linear):
            fully_shard(child, mesh=mesh)
    return fully_shard(module, mesh=mesh)


def validating(fn, data):
    return ddpfn.with_validation(ddpfn.with_sharded_sampler(data, 6)(ddpfn.eval_step(fn)))


class Box:
    def __init__(self, value):
        self.value = value
