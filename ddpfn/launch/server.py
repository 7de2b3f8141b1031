"""The launch server: a clean process that imports torch once, and forks ranks when asked.

The caller's own process is never forked, since its threads and devices would not survive that.
For each launch the server forks a supervisor, which forks the ranks, reports how they end, and
kills whatever is left when the caller hangs up. All sockets are unnamed pairs and all files are
anonymous, so no other user can reach them and nothing stays behind.

Only on Linux is it safe to go on in a fork of a process that has loaded torch. Elsewhere each rank
starts a new interpreter, which takes a few seconds.
"""

import contextlib
import ctypes
import json
import multiprocessing.util
import os
import select
import shutil
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ddpfn.launch import child, libraries
from ddpfn.util import torch_private

#: From the supervisor: a rank, its process id, and its wait status or -1 if it has just begun.
NOTICE = struct.Struct("iii")
_POLL = 0.25
_AFRESH = (
    "import sys; sys.path[:] = {path!r}; from {package} import child; "
    "child.main_afresh({rank}, {channel}, child.{files!r}, {store!r})"
)
_SET_PDEATHSIG, _SET_CHILD_SUBREAPER = 1, 36


def main(fd: int, caller: int) -> NoReturn:
    # A scheduler's SIGTERM is for the ranks, which unblock it once they can handle it.
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGTERM])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if sys.platform == "linux":
        torch_private.preload()
    libraries.prepare_to_fork()
    requests = socket.socket(fileno=fd)
    while os.getppid() == caller:
        if select.select([requests], [], [], _POLL)[0]:
            size, fds, _, _ = socket.recv_fds(requests, 4, 1)
            if not fds:
                break
            # An import may run a program and wait for it, which needs the default handler.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            libraries.keep(json.loads(requests.recv(int.from_bytes(size), socket.MSG_WAITALL)))
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:  # The supervisors that ended meanwhile.
                    pass
            if os.fork() == 0:
                requests.close()
                _exit_after(_supervise, socket.socket(fileno=fds[0]))
            os.close(fds[0])
    # Supervisors take this process's end for the caller's, so it waits for those still at work.
    with contextlib.suppress(ChildProcessError):
        while os.getppid() == caller:
            os.waitpid(-1, os.WNOHANG)
            select.select([], [], [], 0.02)
    os._exit(0)


def _exit_after(function: Callable[..., None], *args: Any) -> NoReturn:
    try:
        function(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _supervise(control: socket.socket) -> None:
    server = os.getppid()
    if sys.platform == "linux":  # Orphaned loader workers are then ours to reap.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    wake, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker)
    fds: list[int] = []
    while (message := socket.recv_fds(control, 1, 1))[0] == b"+":
        fds += message[1]
    if not message[0]:
        return
    files, channels = child.Files(*fds[: len(child.Files._fields)]), fds[len(child.Files._fields) :]
    setup = child.read_setup(files)
    os.dup2(files.stdout, 1)
    os.dup2(files.stderr, 2)
    setup.surroundings.enter()
    # Loader workers keep sockets in this folder, and cannot remove it when they are killed.
    folder = multiprocessing.util.get_temp_dir()
    ranks: dict[int, int] = {}
    try:
        for number, channel in enumerate(channels):
            if (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for fd in (control.detach(), wake, waker, *channels[number + 1 :]):
                    os.close(fd)
                _exit_after(_become_rank, number, setup, files, channel, folder)
            ranks[pid] = number
            with contextlib.suppress(PermissionError):  # It has done so, and started its program.
                os.setpgid(pid, pid)
            os.close(channel)
            control.send(NOTICE.pack(number, pid, -1))
        while os.getppid() == server:
            ready = select.select([control.fileno(), wake], [], [], _POLL)[0]
            if control.fileno() in ready:
                break
            if ready:
                os.read(wake, 4096)
            _reap(ranks, control)
    except ConnectionError:
        pass
    finally:
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
        for pid in ranks:
            _end_group(pid)
            with contextlib.suppress(ChildProcessError):  # It has left its process group.
                os.waitpid(pid, 0)
        shutil.rmtree(folder, ignore_errors=True)


def _become_rank(
    rank: int, setup: child.Setup, files: child.Files, channel: int, folder: str
) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PDEATHSIG, signal.SIGKILL)
        child.main(rank, setup, files, channel, f"/proc/self/fd/{files.store}")
    else:
        for fd in (channel, *files):
            os.set_inheritable(fd, True)
        store = os.path.join(folder, "store")
        program = _AFRESH.format(
            path=sys.path, package=__package__, rank=rank, channel=channel, files=files, store=store
        )
        flags = sys.orig_argv[1 : sys.orig_argv.index("-c")]
        os.execv(sys.executable, [sys.executable, *flags, "-c", program])


def _end_group(leader: int) -> None:
    """Kill what is left of a rank's process group, and wait for those that are our children."""
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses zombies.
        os.killpg(leader, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-leader, 0)


def _reap(ranks: dict[int, int], control: socket.socket) -> None:
    for pid in list(ranks):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _end_group(pid)  # While a group has members, its id cannot pass to another process.
            control.send(NOTICE.pack(ranks.pop(pid), pid, status))
