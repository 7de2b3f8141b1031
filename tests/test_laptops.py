"""macOS and Windows, imitated: each process starts with the calls taken away that they lack."""

import pytest
from support import ROOT, python, script

LINUX_ONLY = """
    os.memfd_create os.O_TMPFILE os.posix_fallocate os.pipe2 os.waitid os.sched_getaffinity
    os.sched_setaffinity os.sched_getscheduler os.sched_setscheduler os.SCHED_BATCH os.pidfd_open
    select.epoll signal.sigwaitinfo signal.sigtimedwait socket.SOCK_SEQPACKET
"""
POSIX_ONLY = """
    os.fork os.register_at_fork os.pread os.killpg os.setpgid os.sysconf os.getuid
    signal.SIGKILL signal.SIGCHLD signal.SIGUSR2 signal.pthread_sigmask
    socket.send_fds socket.recv_fds socket.AF_UNIX mmap.MADV_DONTNEED
"""
# These packages were built for Linux, so they are loaded first.
IMITATION = """
import builtins, fcntl, importlib, io, os, sys, types
import torch._dynamo, torch.distributed.fsdp, psutil, pytest, tqdm, concurrent.futures.thread

for name in {missing!r}.split():
    module, name = name.split(".")
    vars(importlib.import_module(module)).pop(name, None)
sys.platform = {platform!r}


def without_proc(call):
    def checked(path, *args, **kwargs):
        if str(path).startswith(("/proc/", "/dev/shm")):
            raise FileNotFoundError(path)
        return call(path, *args, **kwargs)

    return checked


builtins.open, io.open, os.open, os.readlink = map(without_proc, (open, open, os.open, os.readlink))
if sys.platform == "win32":
    def locking(fd, mode, size):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    sys.modules.update(fcntl=None, resource=None)
    sys.modules["msvcrt"] = types.SimpleNamespace(locking=locking, LK_NBLCK=2)
"""
EVERYWHERE = """
    import sys, pytest, ddpfn
    from support import *

    model, data = mlp(), rows(23)
    expected, step = plain(model, batches_of(data, 11)), training(model, data, 11)
    state, _ = ddpfn.train_step(mse)(state_of(model), data.tensors)
    assert_matches(state, plain(model, [data.tensors]))
    ddpfn.testing.assert_equivalent(step, [2, 3])
    for _ in range(2):
        saving = ddpfn.with_checkpoints("saved", every=1)
        assert_matches(ddpfn.testing.simulate(saving(step), 3).state, expected)
"""


def on(platform, missing, program, folder):
    (folder / "sitecustomize.py").write_text(IMITATION.format(platform=platform, missing=missing))
    path = script(folder, f"{EVERYWHERE}{program}    print(sys.platform)")
    printed = python(path, cwd=folder, PYTHONPATH=f"{folder}:{ROOT / 'tests'}")
    assert printed.split()[-1] == platform


def test_windows_has_all_but_real_ranks(tmp_path):
    program = """
    with pytest.raises(NotImplementedError, match="cannot start processes on Windows"):
        run(step, 2)
"""
    on("win32", LINUX_ONLY + POSIX_ONLY, program, tmp_path)


@pytest.mark.slow
def test_macos_has_real_ranks(tmp_path):
    program = """
    def where(state, moment):
        moment.log({"where": (sys.platform, type(ddpfn.core.context.current().run.group).__name__)})

    result = run(ddpfn.with_hook(where)(training(model, data, 11, num_workers=1)), 2)
    assert_matches(result.state, expected)
    assert result.metrics["where"] == ("darwin", "DistributedGroup")
"""
    on("darwin", LINUX_ONLY, program, tmp_path)


@pytest.mark.slow
def test_on_macos_a_failure_and_a_death_are_told_and_leave_no_process(tmp_path):
    program = """
    with pytest.raises(ZeroDivisionError):
        asking(lambda: 1 / ddpfn.rank())
    with pytest.raises(RuntimeError, match="Rank 1 died"):
        asking(lambda: ddpfn.rank() and os._exit(3))
    import builtins, _io
    builtins.open = _io.open  # psutil needs /proc.
    assert_no_process_left()
"""
    on("darwin", LINUX_ONLY, program, tmp_path)
