"""The caller's side of a launch: hand over the job, then relay what the ranks send."""

import codecs
import contextlib
import os
import pickle
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import IO, Any, TextIO

from ddpfn.comm import shelf
from ddpfn.launch import client, failure, inherit, relay, twins
from ddpfn.launch.child import Setup
from ddpfn.launch.ending import Ending
from ddpfn.launch.options import Options
from ddpfn.launch.process import Process
from ddpfn.launch.server import NOTICE
from ddpfn.launch.surroundings import Surroundings
from ddpfn.util import cores, memory_file, pickling, signals

# How long an error that may be an echo waits for its cause, and the caller for the clean-up.
_GRACE, _CLEAN_UP = 6.0, 2.0
_MOST_RANKS = 1024


class Unsendable(Exception):
    """The function cannot be pickled. The cause says why."""


def launch(
    fn: Callable[[Process], Any],
    options: Options,
    on_message: Callable[[Any], object],
    write: Callable[[TextIO, str], object],
    ending: Ending,
) -> Any:
    """Call `fn` in a fresh process for each rank, and return what it returns on rank 0.

    A rank's exception is raised here. An error that leaves the ranks able to end in good order goes
    to `ending` instead. `write` passes the ranks' output on to a stream.
    """
    # Each rank takes two descriptors here, and has a connection to every other rank.
    most = min(_MOST_RANKS, (os.sysconf("SC_OPEN_MAX") % 2**31 - 64) // 2)
    if options.size > most:
        raise ValueError(
            f"{options.where}: world_size must be at most {most} on one machine, got "
            f"{options.size}. The limit is {_MOST_RANKS}, or less if `ulimit -n` is low."
        )
    with contextlib.ExitStack() as stack:
        return _Launch(fn, options, on_message, write, ending, stack).run()


class _Launch:
    def __init__(
        self,
        fn: Callable[[Process], Any],
        options: Options,
        on_message: Callable[[Any], object],
        write: Callable[[TextIO, str], object],
        ending: Ending,
        stack: contextlib.ExitStack,
    ) -> None:
        self._size, self._tell, self._write, self._stack = options.size, on_message, write, stack
        self._pids: dict[int, int] = {}
        self._ended: dict[int, str] = {}
        self._remarks = relay.Receiver()
        self._echo: tuple[float, BaseException] | None = None
        self._signalled: set[int] = set()
        self._ending = ending
        files = [self._file() for _ in range(6)]
        setup, job, _, self._result, self._stacks, self._stop = files
        try:
            self._survey = inherit.Survey()
            pickling.write((fn, self._survey, twins.Search(self._survey)), job, self._survey.met)
        except (TypeError, ValueError, RuntimeError, AttributeError, pickle.PickleError) as error:
            raise Unsendable(str(error)) from error
        pickle.dump(Setup(options, Surroundings.here(), cores.per_rank(options.size)), setup)
        setup.flush()
        self._selector = stack.enter_context(selectors.DefaultSelector())
        self._outputs: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        with contextlib.ExitStack() as theirs:
            fds = [file.fileno() for file in files]
            fds += [self._output(name, theirs) for name in ("stdout", "stderr")]
            fds.append(self._open_asides(theirs))
            fds += [self._channel(rank, theirs) for rank in range(options.size)]
            self._control = stack.enter_context(client.connect(self._survey.modules()))
            self._survey.met.clear()  # It holds the copies that were made for pickling.
            stack.callback(self._hang_up)
            with contextlib.suppress(ConnectionError):  # The server's end is reported below.
                for fd in fds:
                    socket.send_fds(self._control, [b"+"], [fd])
                self._control.send(b".")
        self._selector.register(self._control, selectors.EVENT_READ, self._on_notice)

    def _file(self) -> IO[bytes]:
        return self._stack.enter_context(memory_file.create())

    def _output(self, name: str, theirs: contextlib.ExitStack) -> int:
        read, write = os.pipe()
        self._stack.callback(os.close, read)
        theirs.callback(os.close, write)
        os.set_blocking(read, False)
        self._outputs[read] = name, codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._selector.register(read, selectors.EVENT_READ, self._relay_output)
        return write

    def _open_asides(self, theirs: contextlib.ExitStack) -> int:
        self._asides, other = socket.socketpair(type=socket.SOCK_DGRAM)
        self._stack.enter_context(self._asides).setblocking(False)
        self._selector.register(self._asides, selectors.EVENT_READ, self._relay_asides)
        return theirs.enter_context(other).fileno()

    def _channel(self, rank: int, theirs: contextlib.ExitStack) -> int:
        ours, other = socket.socketpair()
        channel = self._stack.enter_context(Connection(ours.detach()))
        self._selector.register(
            channel, selectors.EVENT_READ, lambda: self._on_message(rank, channel)
        )
        return theirs.enter_context(other).fileno()

    def run(self) -> Any:
        while len(self._ended) < self._size:
            for key, _ in self._selector.select(0.05):
                key.data()
            if self._echo is not None and time.monotonic() > self._echo[0]:
                raise self._echo[1]
            if self._ending.error is not None:
                os.ftruncate(self._stop.fileno(), 1)
            if self._ending.terminated() and 0 in self._pids.keys() - self._signalled:
                self._signalled.add(0)  # It tells the others.
                os.kill(self._pids[0], signal.SIGTERM)
        self._hang_up()
        self._relay_asides()
        if "preempted" in self._ended.values():
            raise SystemExit(signals.EXIT_CODE)
        fd = self._result.fileno()
        return pickling.read(fd, mapped=os.fstat(fd).st_size >= shelf.WORTH_IT)

    def _passing_on(self, take: Callable[..., object], *what: Any) -> None:
        """A sink may fail, or a stream be closed, while the ranks are sound."""
        try:
            take(*what)
        except (Exception, SystemExit) as error:
            self._ending.note(error)

    def _hang_up(self) -> None:
        """Have the supervisor end the ranks, and wait until it has."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
            self._control.settimeout(_CLEAN_UP if self._pids else 0.1)
            while self._control.recv(NOTICE.size):
                pass
        self._relay_output()

    def _relay_output(self) -> None:
        for fd, (name, decoder) in self._outputs.items():
            with contextlib.suppress(BlockingIOError):
                if text := decoder.decode(os.read(fd, 1 << 20)):
                    self._passing_on(self._write, getattr(sys, name), text)

    def _relay_asides(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._remarks(pickle.loads(self._asides.recv(1 << 20))[1])

    def _on_notice(self) -> None:
        notice = b""
        with contextlib.suppress(ConnectionError):
            notice = self._control.recv(NOTICE.size, socket.MSG_WAITALL)
        if not notice:
            raise RuntimeError(f"ddpfn's launch process has ended.\n{client.last_words()}".strip())
        rank, pid, status = NOTICE.unpack(notice)
        if status == -1:
            self._pids[rank] = pid
        elif rank not in self._ended:
            raise RuntimeError(f"Rank {rank} {signals.fate(os.waitstatus_to_exitcode(status))}")

    def _on_message(self, rank: int, channel: Connection) -> None:
        try:
            data = channel.recv_bytes()
        except (EOFError, OSError):  # The supervisor will say how it died.
            self._selector.unregister(channel)
            return
        kind, *body = pickle.loads(data)
        self._relay_output()
        if kind == "message":
            self._passing_on(self._tell, *body)
        elif kind == "remark":
            self._remarks(*body)
        elif kind == "input":
            channel.send(_read_line())
        elif kind == "places":
            channel.send(self._survey.pickles(*body))
        elif kind == "failing":
            self._ending.note(body[0].exception())
        elif kind == "failed":
            self._on_failure(*body)
        elif kind in ("done", "preempted"):
            self._ended[rank] = kind

    def _on_failure(self, failed: failure.Failure) -> None:
        error = failed.exception()
        for rank in failed.silent[:4]:
            found = failure.whereabouts(rank, self._pids[rank], self._stacks.fileno())
            error.args = (f"{error}\n{found}".rstrip(),)
        if not failed.echo or self._ending.error is not None:
            raise error
        self._echo = self._echo or (time.monotonic() + _GRACE, error)


def _read_line() -> str:
    try:
        return input() + "\n"
    except (EOFError, OSError):  # As under pytest's capture.
        return ""
