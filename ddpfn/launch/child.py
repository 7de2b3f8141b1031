"""A launched rank's process, from the fork to its last message."""

import atexit
import contextlib
import ctypes
import faulthandler
import functools
import gc
import io
import os
import pickle
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from ddpfn.comm.distributed import polite_threads
from ddpfn.comm.shelf import Shelf
from ddpfn.launch import failure, inherit, relay
from ddpfn.launch.ending import Stops
from ddpfn.launch.options import Options
from ddpfn.launch.process import Preempted, Process
from ddpfn.launch.surroundings import Surroundings
from ddpfn.launch.watchdog import Watchdog
from ddpfn.util import allocator, pickling, signals

#: Whether this process is a launched rank.
inside = False


class Files(NamedTuple):
    """The descriptors that all ranks share with the caller."""

    setup: int
    job: int
    store: int
    result: int
    stacks: int
    #: It is empty until the caller wants the run to stop.
    stop: int
    stdout: int
    stderr: int
    #: A datagram socket for loader workers, whose messages would tear a rank's own.
    asides: int


class Setup(NamedTuple):
    options: Options
    surroundings: Surroundings
    threads: int


class _Line:
    """The rank's end of its channel to the caller."""

    def __init__(self, fd: int, asides: int) -> None:
        self.channel, self._pid, self._lock = Connection(fd), os.getpid(), threading.RLock()
        self._asides = asides

    def send(self, *message: Any) -> None:
        if os.getpid() != self._pid:
            os.write(self._asides, pickling.dumps(message))
            return
        with self._lock:
            self.channel.send_bytes(pickling.dumps(message))

    def ask(self, *message: Any) -> Any:
        self.send(*message)
        return self.channel.recv()


class _Input(io.TextIOBase):
    """Reads the caller's input, so that a debugger works from a terminal or a notebook."""

    def __init__(self, line: _Line, alone: bool) -> None:
        self._line, self._alone = line, alone

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        if not self._alone:
            raise RuntimeError(
                "Several ranks cannot share one input, so breakpoint() and input() need world "
                "size 1. To debug several ranks, use ddpfn.testing.simulate."
            )
        sys.stdout.flush()
        return self._line.ask("input")


def read_setup(files: Files) -> Setup:
    return pickle.loads(os.pread(files.setup, os.fstat(files.setup).st_size, 0))


def main_afresh(rank: int, channel: int, files: Files, store: str) -> None:
    """For a new interpreter, on a system where a process that has loaded torch may not fork."""
    supervisor = os.getppid()

    def end_with_the_supervisor() -> None:
        while os.getppid() == supervisor:
            time.sleep(0.25)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_the_supervisor, daemon=True).start()
    for fd in (channel, *files):
        os.set_inheritable(fd, False)
    (setup := read_setup(files)).surroundings.enter()
    main(rank, setup, files, channel, store)


def main(rank: int, setup: Setup, files: Files, channel: int, store_path: str) -> None:
    global inside
    inside, line, size = True, _Line(channel, files.asides), setup.options.size
    terminated = threading.Event()
    signal.signal(
        signal.SIGTERM,
        (lambda *_: terminated.set()) if setup.options.handles_sigterm else signal.SIG_DFL,
    )
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_WORLD_SIZE=str(size))
    loopback = "lo0" if "lo0" in dict(socket.if_nameindex()).values() else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    sys.stdin = _Input(line, size == 1)
    sys.stdout, sys.stderr = (
        open(fd, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR2, files.stacks)
    # A TCPStore would listen on every interface.
    store = dist.FileStore(store_path, -1)
    watchdog = Watchdog(dist.PrefixStore("ddpfn", store), rank, size, setup.options.timeout)
    # Never closed: until the caller has the cause, the other ranks must not lose this one.
    stack = contextlib.ExitStack()
    try:
        torch.set_num_threads(setup.threads)
        # LLVM's OpenMP, which conda's torch uses, gives a forked process the server's cores again.
        setup.surroundings.take_cores()
        index = setup.options.index
        device = setup.options.claim_device(rank if index is None else index)
        allocator.keep_freed_memory()
        with warnings.catch_warnings(action="ignore"):  # The caller has had those of imports.
            fn, inheritance, twins = pickling.read(files.job, mapped=True)
            missed = inheritance.install(functools.partial(line.ask, "places"))
        sender = relay.Sender(functools.partial(line.send, "remark"))
        sender.install(setup.surroundings.log_levels)
        inherit.warn(missed)
        watchdog.wait_for_all()
        with polite_threads(), _silenced():
            dist.init_process_group(
                setup.options.torch_backend, None, setup.options.backend_limit, size, rank, store
            )
        watchdog.on_stalled_device = lambda error: line.send(
            "failed", failure.describe(error, rank, watchdog.silent)
        )
        tell = functools.partial(line.send, "message")
        outbox = stack.enter_context(open(files.result, "wb", closefd=False))  # noqa: SIM115
        stops = Stops(
            fail=lambda error: line.send("failing", failure.describe(error, rank, [])),
            request=lambda: "the caller's error" if os.fstat(files.stop).st_size else None,
            terminated=terminated.is_set,
        )
        process = Process(
            *(setup.options, device, dist.group.WORLD, watchdog, tell, stops, stack),
            shelf=lambda _, size: None if rank else Shelf.in_file(outbox, size),
        )
        try:
            with signals.sparing_loader_workers(setup.options.handles_sigterm), twins.watching():
                result = fn(process)
        finally:
            # torch's handler raises when a loader worker dies, which would cut the report short.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if rank == 0:
            pickling.write(result, outbox)
        _finish(line, "done")
    except Preempted:
        _finish(line, "preempted")
    except BaseException as error:
        if failure.lost_peer(error):
            watchdog.give_up()
        error = watchdog.explain(error) if failure.timed_out(error) else error
        _finish(line, "failed", failure.describe(error, rank, watchdog.silent))


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Some releases of gloo print a line for each rank that connects."""
    sys.stdout.flush()
    with open(os.dup(1), "wb") as stdout, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)


def _finish(line: _Line, *message: Any) -> NoReturn:
    """The process is killed rather than left to exit, which takes longer than a small run."""
    if message[0] != "failed":
        atexit._run_exitfuncs()
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                file.flush()
    ctypes.CDLL(None).fflush(None)
    line.send(*message)
    while True:
        time.sleep(3600)
