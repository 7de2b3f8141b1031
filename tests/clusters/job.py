"""A training job that notes each step that it takes, and the first time waits in its third."""

import os
import pathlib
import signal
import time

import torch
from support import batches_of, close, mlp, plain, rows, training

import ddpfn


def model():
    torch.manual_seed(0)
    return mlp()


def train(folder, world_size, every, wait):
    folder = pathlib.Path(folder)

    def note(state, moment):
        with (folder / f"steps-{ddpfn.rank()}").open("a") as file:
            print(moment.step, file=file)
        if moment.step == 3 and not (folder / "go").exists():
            wait(folder / f"waiting-{ddpfn.rank()}")

    saving = ddpfn.with_checkpoints(folder / "saved", every=every)
    step = training(model(), rows(23), 5, ddpfn.with_hook(note, every=1), saving)
    result = ddpfn.run_distributed(step, world_size, device="cpu")
    torch.save(result.state.params, folder / f"result-{torch.distributed.get_rank()}")


def until_killed(sign):
    sign.write_text(str(os.getpid()))
    time.sleep(3600)


def until_a_signal(sign):
    read, write = os.pipe()
    os.set_blocking(write, False)
    signal.set_wakeup_fd(write)
    sign.touch()
    os.read(read, 1)


def assert_done(folder, steps):
    expected = dict(plain(model(), batches_of(rows(23), 5)).state_dict())
    for rank in range(2):
        close(torch.load(folder / f"result-{rank}"), expected)
        assert list(map(int, (folder / f"steps-{rank}").read_text().split())) == steps
