"""A large routine save is written while training goes on."""

import os
import signal
import time

import pytest
import torch
from support import (
    Crash,
    assert_matches,
    close,
    mse,
    plain,
    report,
    rows,
    run,
    training,
    wait_until,
)
from torch import nn
from torch.utils.data import IterableDataset

import ddpfn
from ddpfn.checkpoint import folder
from ddpfn.util import allocator

DATA = rows(24)
BATCHES = [DATA[start : start + 4] for start in range(0, 24, 4)]

pytestmark = pytest.mark.skipif(not allocator.available_memory(), reason="Linux must report it")


def large():
    """With its momentum, it has 19 MB."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 1100), nn.Linear(1100, 1100), nn.Linear(1100, 2)).double()


def slow_sgd(params):
    return torch.optim.SGD(params, lr=0.001, momentum=0.9)


def after(steps):
    return plain(large(), BATCHES[:steps], optimizer=slow_sgd)


def saved(root):
    return sorted(int(path.name[5:]) for path in root.glob("step-*"))


def assert_holds(root, steps):
    close(ddpfn.load_weights(root, large()).state_dict(), after(steps).state_dict())


def job(root, before_write, between=lambda step: None, data=DATA, every=2):
    """Each rank calls `before_write` before it writes a file, and `between` after each step."""

    def hook(state, moment):
        if moment.step == 1:
            files, rank = ddpfn.checkpoint.files.Files, ddpfn.rank()
            write = files._write
            files._write = lambda self, name, save: write(
                self, name, lambda path: (before_write(rank), save(path))
            )
        between(moment.step)

    more = ddpfn.with_hook(hook, every=1), ddpfn.with_checkpoints(root / "run", every=every)
    return training(large(), data, 4, *more, loss=mse, optimizer=slow_sgd)


def until(path):
    return lambda rank: wait_until(path.exists, 30)


def test_later_steps_run_meanwhile_and_do_not_reach_the_save(tmp_path):
    def between(step):
        if step == 5:
            assert not saved(tmp_path / "run")
            ddpfn.all_sum(1)
            (tmp_path / "go").touch()
            wait_until(lambda: saved(tmp_path / "run"), 30)
            assert_holds(tmp_path / "run", 3)

    result = run(job(tmp_path, until(tmp_path / "go"), between, every=3), 2)
    assert_matches(result.state, after(6))
    assert saved(tmp_path / "run") == [3, 6]


def test_a_kill_while_it_is_written_leaves_the_one_before(tmp_path):
    def before_write(rank):
        if rank == 1 and saved(tmp_path / "run"):
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(RuntimeError, match="SIGKILL"):
        run(job(tmp_path, before_write), 2)
    assert saved(tmp_path / "run") == [2]
    assert_matches(run(job(tmp_path, bool), 3).state, after(6))


def test_its_error_ends_the_run_before_the_next_save(tmp_path):
    def between(step):
        if step == 4:
            wait_until((tmp_path / "tried").exists, 30)
            time.sleep(0.5)

    def before_write(rank):
        if rank == 1:
            (tmp_path / "tried").touch()
            raise OSError("No space left on device")

    with pytest.raises(OSError, match=r"could not save step 3 .* No space left") as caught:
        run(job(tmp_path, before_write, between, every=3), 2)
    state = caught.value.result.state
    assert_matches(state, after(state.step))
    assert not saved(tmp_path / "run") and not folder.draft(tmp_path / "run").exists()
    assert state.step == 4 and "Saving failed too" in report(caught.value)


class Stream(IterableDataset):
    def __iter__(self):
        return (DATA[index] for index in range(len(DATA)))


@pytest.mark.parametrize("data", [DATA, Stream()], ids=["rows", "a stream"])
def test_the_end_of_the_run_waits_for_it(tmp_path, data):
    def slowly(rank):
        time.sleep(0.3)

    run(job(tmp_path, slowly, data=data, every=5), 2)
    assert saved(tmp_path / "run") == [5, 6]
    assert_holds(tmp_path / "run", 6)


def test_an_error_that_keeps_no_step_waits_for_it(tmp_path):
    def spoil(state, moment):
        if moment.step == 3:
            state.params["0.bias"].add_(1)
            (tmp_path / "go").touch()
            raise Crash

    with pytest.raises(Crash) as caught:
        run(ddpfn.with_hook(spoil, every=1)(job(tmp_path, until(tmp_path / "go"))), 2)
    assert "are not kept" in report(caught.value) and saved(tmp_path / "run") == [2]
    assert_holds(tmp_path / "run", 2)


def test_a_rank_without_memory_for_a_copy_writes_before_it_goes_on(tmp_path):
    def between(step):
        if ddpfn.rank() == 1:
            allocator.available_memory = lambda: 1 << 20
            assert (tmp_path / "wrote1").exists() == (step > 3)
        if step == 5:
            wait_until(lambda: saved(tmp_path / "run"), 30)
            assert_holds(tmp_path / "run", 3)

    def before_write(rank):
        time.sleep(0.3)
        (tmp_path / f"wrote{rank}").touch()

    run(job(tmp_path, before_write, between, every=3), 2)
    assert saved(tmp_path / "run") == [3, 6]


def test_any_error_of_one_ranks_writing_keeps_the_last_step(tmp_path):
    def before_write(rank):
        if rank == 1 and not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise MemoryError

    with pytest.raises(OSError, match=r"could not save step 2 .* MemoryError") as caught:
        run(job(tmp_path, before_write), 2)
    step = caught.value.result.state.step
    assert saved(tmp_path / "run") == [step]
    assert_holds(tmp_path / "run", step)
