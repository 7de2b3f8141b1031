"""Every failure explains itself, and leaves no process behind."""

import contextlib
import ctypes
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from support import (
    RUNNERS,
    alive,
    assert_no_process_left,
    environment,
    every_transport,
    mlp,
    mse,
    report,
    rows,
    run,
    script,
    state_of,
    training,
    wait_until,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader

import ddpfn

both_backends = pytest.mark.parametrize("backend", ["shm", "gloo"])


@pytest.fixture(autouse=True)
def _nothing_left():
    yield
    assert_no_process_left()


@pytest.fixture
def no_grace(monkeypatch):
    """An error that is taken for an echo waits for its cause, which now outlasts the test."""
    monkeypatch.setattr("ddpfn.launch.spawn._GRACE", 3600)


def on_rank_one(act, *transforms):
    """A run in whose second step rank 1 calls `act`, while the others wait in a collective."""

    def loss(model, batch):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        calls.append(1)
        if ddpfn.rank() == 1 and len(calls) == 2:
            act()
        return mse(model, batch)

    calls = []
    return training(mlp(), rows(24), 6, *transforms, loss=loss)


@both_backends
@pytest.mark.parametrize("wrap", [[], [ddpfn.wrap_with(DDP)]], ids=["bare", "ddp"])
def test_an_exception_arrives_as_itself_with_rank_step_and_traceback(backend, wrap, no_grace):
    class Mine(LookupError):
        pass

    def go_wrong():
        raise Mine("mine")

    with pytest.raises(Mine) as caught:
        run(on_rank_one(go_wrong, *wrap), 3, backend=backend)
    for part in ("rank 1", "step 2", "in go_wrong", 'raise Mine("mine")', __file__):
        assert part in report(caught.value)


class NeedsTwo(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")
        self.a = a


class Decorates(Exception):
    def __init__(self, text):
        super().__init__(f"<{text}>")


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (lambda: NeedsTwo("salt", "pepper"), NeedsTwo, "salt and pepper"),
        (lambda: Decorates("once"), Decorates, "<once>"),
        (lambda: ValueError("held", threading.Lock()), ValueError, "('held', <unlocked"),
        (lambda: type("Odd", (Exception,), {"l": threading.Lock()})("hi"), RuntimeError, "Odd: hi"),
        (lambda: SystemExit(3), RuntimeError, "Rank 1 called sys.exit(3)"),
        (lambda: RuntimeError("timed out on igloo/nccl.jpg"), RuntimeError, "timed out on igloo"),
    ],
)
def test_an_awkward_exception_still_gets_through(make, kind, text):
    def go_wrong():
        raise make()

    with pytest.raises(kind) as caught:
        run(on_rank_one(go_wrong), 2)
    assert str(caught.value).startswith(text) and "rank 1, in step 2" in report(caught.value)


def test_a_misuse_of_gloo_is_a_cause_and_waits_for_no_other(no_grace):
    def go_wrong():
        dist.broadcast(torch.ones(1), group_src=7)

    with pytest.raises(RuntimeError, match="Gloo"):
        run(on_rank_one(go_wrong), 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stop_iteration_in_a_dataset_shows_its_line(workers):
    class Dry(list):
        def __getitem__(self, index):
            return next(iter(range(3 - index)))

    data = ddpfn.with_sharded_sampler(Dry(range(4)), 2, num_workers=workers)
    with pytest.raises(RuntimeError, match="raised StopIteration") as caught:
        run(data(lambda s, b: (s, {})), 2)
    assert "next(iter(range" in report(caught.value) and "the next batch" in report(caught.value)


def idle(data, **options):
    return ddpfn.with_sharded_sampler(data, 2, num_workers=1, **options)(lambda s, b: (s, {}))


def test_an_exception_in_a_loader_worker():
    class Broken(list):
        def __getitem__(self, index):
            return 1 / (index - 3)

    with pytest.raises(ZeroDivisionError) as caught:
        run(idle(Broken(range(4))), 2)
    assert "rank 1" in report(caught.value) and "1 / (index - 3)" in report(caught.value)


both_datasets = pytest.mark.parametrize("data", [range(4), {0, 1, 2, 3}], ids=["indexed", "stream"])


@both_datasets
@pytest.mark.parametrize("runner", [run, ddpfn.testing.simulate], ids=["launched", "simulated"])
@pytest.mark.parametrize("option", ["collate_fn", "worker_init_fn"])
def test_a_loader_workers_awkward_exception_arrives_as_itself(data, runner, option):
    def needs_two(_):
        raise NeedsTwo("salt", "pepper")

    def unimportable(_):
        raise type("Local", (LookupError,), {})("here")

    with pytest.raises(NeedsTwo) as caught:
        runner(idle(data, **{option: needs_two}), 2)
    assert caught.value.a == "salt" and "in needs_two" in report(caught.value)
    with pytest.raises(LookupError, match="here") as caught:
        runner(idle(data, **{option: unimportable}), 2)
    assert caught.typename == "Local"


@both_datasets
@pytest.mark.parametrize("world", [1, 2])
def test_loader_workers_end_with_their_error_though_it_is_kept(data, world):
    before = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError) as caught:
        ddpfn.testing.simulate(idle(data, collate_fn=lambda _: 1 / 0), world)
    assert "In a loader worker" in report(caught.value)
    assert set(multiprocessing.active_children()) <= before


@both_datasets
@pytest.mark.parametrize(
    ("collate", "kind", "text"),
    [
        (lambda rows: [torch.tensor(rows), {}.keys()], TypeError, "dict_keys"),
        (lambda rows: torch.ones(1, requires_grad=True) * 2, RuntimeError, "requires_grad"),
    ],
    ids=["no pickle", "a graph"],
)
def test_a_batch_that_a_worker_cannot_send_is_an_error(data, collate, kind, text):
    with pytest.raises(kind, match=text) as caught:
        run(idle(data, collate_fn=collate), 2)
    assert "could not send its batch" in report(caught.value)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="Python may then pick a shorter folder")
def test_a_tmpdir_too_long_for_a_workers_socket_is_an_error(short_folder, monkeypatch):
    def under(length):
        (folder := Path(f"{short_folder}/".ljust(length, "x"))).mkdir()
        monkeypatch.setenv("TMPDIR", str(folder))
        return run(idle(range(4)), 2)

    assert len(under(75).history) == 2
    with pytest.raises(OSError, match="path too long") as caught:
        under(76)
    assert "TMPDIR of at most 75 bytes" in report(caught.value)


@both_backends
@pytest.mark.parametrize(
    ("act", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (lambda: os._exit(7), "code 7"),
        (lambda: os._exit(0), "code 0"),
    ],
)
def test_a_death_names_the_rank_and_how(backend, act, text):
    with pytest.raises(RuntimeError, match=f"Rank 1 died.*{text}"):
        run(on_rank_one(act), 3, backend=backend)


def dawdle():
    time.sleep(3600)


def hold_the_lock():
    ctypes.PyDLL(None).sleep(3600)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@both_backends
@pytest.mark.parametrize(
    ("act", "text"),
    [(dawdle, "in dawdle"), (hold_the_lock, "in hold_the_lock"), (freeze, "has been stopped")],
    ids=["asleep", "holding the lock", "stopped"],
)
def test_a_stall_warns_and_then_names_the_late_rank_with_its_stack(backend, act, text):
    with (
        pytest.warns(RuntimeWarning, match="for rank 1, in grad") as warned,
        pytest.raises(TimeoutError, match="waiting for rank 1,") as caught,
    ):
        run(on_rank_one(act), 3, timeout=3, backend=backend)
    assert text in str(caught.value) and len(warned) == 1


@pytest.mark.parametrize("name", ["barrier", "all_reduce"])
def test_a_stall_in_torchs_own_collective(name):
    def step(state, batch):
        arguments = {} if name == "barrier" else {"tensor": batch, "group": dist.new_group()}
        time.sleep(0.5 * (ddpfn.rank() == 2))  # Its wait then ends by rank 0's timeout.
        dawdle() if ddpfn.rank() == 1 else getattr(dist, name)(**arguments)

    with (
        pytest.warns(RuntimeWarning, match=f"for rank 1, in torch.distributed.{name} of step 1"),
        pytest.raises(TimeoutError, match=r"(?s)waiting for rank 1,.*in dawdle"),
    ):
        run(ddpfn.with_sharded_sampler(range(3), 3)(step), 3, timeout=4)


def test_a_stall_in_start_up_warns_and_ends_too():
    def make():
        ddpfn.launch.startup.WARN_AFTER, ddpfn.launch.startup.LIMIT = 1, 2
        return dawdle() if ddpfn.rank() == 1 else torch.ones(1)

    data = ddpfn.with_sharded_sampler(range(3), 3)
    with (
        pytest.warns(RuntimeWarning, match="waited 1 s for rank 1 to start") as warned,
        pytest.raises(TimeoutError, match=r"(?s)2 s waiting for rank 1 to .*in dawdle") as late,
    ):
        run(ddpfn.compose(lambda s, b: (s, {}), ddpfn.with_state(make), data), 3, timeout=1)
    assert len(warned) == 1 and str(late.value).count("The stack of") == 1


@pytest.mark.parametrize(
    ("world", "virtual"),
    [
        (1, None),
        (2, None),
        pytest.param(1, 1, marks=pytest.mark.slow),
        pytest.param(2, 4, marks=pytest.mark.slow),
    ],
)
def test_a_stall_of_every_rank_warns_once_with_a_stack(world, virtual, tmp_path):
    def step(state, batch):
        ddpfn.launch.startup.WARN_AFTER = 0
        time.sleep(0.1)  # Together these steps outlast the timeout, and each is well within it.
        if batch[0] // 4 == 35:
            wait_until(told.exists)
        return state, {}

    spread = [ddpfn.with_virtual_ranks(virtual)] if virtual else []
    step = ddpfn.compose(step, ddpfn.with_sharded_sampler(range(144), 4), *spread)
    told, warned = tmp_path / "told", []
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: (warned.append(str(message)), told.touch())
        assert len(run(step, world, timeout=3).history) == 36
    [stall] = [text for text in warned if "No step has begun" in text]
    assert re.search(r"(?s)for 3 s.*wait_until\(told", stall)


def test_start_up_does_not_count_towards_the_timeout():
    start = ddpfn.with_state(lambda: time.sleep(2 * ddpfn.rank()) or torch.ones(1))
    step = ddpfn.compose(lambda s, b: (s, {}), start, ddpfn.with_sharded_sampler(range(2), 2))
    assert run(step, 2, timeout=1).state == 1


@every_transport
@pytest.mark.parametrize(
    ("other", "text"),
    [
        (lambda: ddpfn.all_gather(torch.ones(2)), "all_gather"),
        (lambda: ddpfn.all_sum(torch.ones(3)), r"torch.float32 \(3,\)"),
        (lambda: ddpfn.all_sum(torch.ones(2, dtype=torch.int32)), "torch.int32"),
        (lambda: None, "checking the step's scalars"),
    ],
)
def test_ranks_that_disagree_name_each_side(runner, other, text):
    def step(state, batch):
        other() if ddpfn.rank() == 1 else ddpfn.all_sum(torch.ones(2))
        return state, {}

    sides = rf"ranks 0, 2: all_sum\(.*float32 \(2,\).*test_failures.py.*\n.*rank 1: .*{text}"
    with pytest.raises(RuntimeError, match=sides):
        runner(ddpfn.with_sharded_sampler(range(3), 3)(step), 3)


@pytest.mark.parametrize("caught", [False, True])
@pytest.mark.parametrize(
    ("runner", "more"),
    [*((one, []) for one in RUNNERS.values()), (run, [ddpfn.with_virtual_ranks(4)])],
)
def test_a_collective_in_backward_on_one_rank(runner, more, caught):
    def loss(model, batch):
        out = model(batch[0])
        strays = out.shape[0] == 1 and ddpfn.rank() == 0  # Only the last batch is so small.
        out.register_hook(lambda grad: grad * ddpfn.all_sum(grad.sum()) if strays else grad)
        return out.square().mean()

    def step(state, batch):
        with contextlib.suppress(*[RuntimeError] * caught):
            return ddpfn.train_step(loss)(state, batch)
        return state, {}

    data = ddpfn.with_sharded_sampler(rows(8 * 7 + 2), 8)
    job = ddpfn.compose(step, ddpfn.with_state(state_of(mlp())), data, *more)
    if caught:  # All ranks get the error, so all skip that batch.
        assert runner(job, 2).state.step == 7
    else:
        with pytest.raises(RuntimeError, match=r"(?s)Ranks disagree.*rank 0.*in step 8"):
            runner(job, 2)


@every_transport
def test_a_stop_on_one_rank_stops_all(runner):
    def hook(state, moment):
        if ddpfn.rank() == 1 and moment.step == 3:
            moment.stop()

    result = runner(training(mlp(), rows(40), 4, ddpfn.with_hook(hook, every=1)), 3)
    assert result.state.step == len(result.history) == 3


STUCK = """
    import os, pathlib, signal, sys, tempfile, time, torch._dynamo, ddpfn
    os.environ["TMPDIR"] = tempfile.tempdir = sys.argv[1]  # After torch's own imports.
    def step(state, batch):
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        pathlib.Path(f"ready{ddpfn.rank()}").touch()
        time.sleep(3600) if ddpfn.rank() else ddpfn.all_sum(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ddpfn.run_distributed(ddpfn.with_sharded_sampler(range(99), 2, num_workers=1)(step), 2)
"""


@pytest.mark.parametrize(
    "number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_ending_the_caller_ends_everything_and_leaves_no_files(tmp_path, short_folder, number):
    env = environment(TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    command = [sys.executable, script(tmp_path, STUCK), short_folder]
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE) as caller:
        try:
            wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
            family = [psutil.Process(caller.pid), *psutil.Process(caller.pid).children(True)]
            shared = {m.path for p in family for m in p.memory_maps() if "/dev/shm" in m.path}
            assert len(family) == 7 and shared
            caller.send_signal(number)
            wait_until(lambda: not any(map(alive, family)))
        finally:
            caller.kill()
        assert (b"KeyboardInterrupt" in caller.stderr.read()) == (number == signal.SIGINT)
    assert not list(short_folder.iterdir()) and not any(map(os.path.exists, shared))


def test_the_launch_server_is_replaced_if_it_dies():
    step = training(mlp(), rows(2), 2)
    run(step, 1)
    server = ddpfn.launch.client._servers[-1].process
    server.kill()
    server.wait()
    assert run(step, 1).state.step == 1


@pytest.mark.parametrize("own_loader", [False, True], ids=["sharded", "own loader"])
@pytest.mark.parametrize(
    ("act", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL|Killed"),
        (lambda: sys.exit(3), r"sys.exit\(3\)|code 3"),
    ],
    ids=["killed", "sys.exit"],
)
@pytest.mark.parametrize("at", [0, 5, 9])
def test_a_loader_worker_that_ends_is_named(own_loader, act, text, at):
    class Fatal(list):
        def __getitem__(self, index):
            return act() if index == at else torch.full([3], index)

    data = Fatal(range(12))
    own = ddpfn.with_batches(lambda s: DataLoader(data, sampler=s.sampler(data), num_workers=1))
    with pytest.raises(RuntimeError, match=rf"Loader worker.*({text})"):
        run(own(lambda s, b: (s, {})) if own_loader else idle(data), 2)
