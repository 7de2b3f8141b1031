"""Time contenders that take turns of a few steps each, while the others wait.

The speed of a shared host changes from one second to the next, by more than contenders differ.
Short turns give them all the same host.
"""

import collections
import contextlib
import os
import socket
import subprocess
import tempfile
import time

from workloads import WARM_UP, WORKLOADS, loss_fn, peak_megabytes

RANKS = 2
_ADDRESS = "BENCHMARK_SOCKET"


class Clock:
    """A loss function that waits for its turns. Every contender calls it once a step."""

    def __init__(self, workload):
        *_, self._timed, self._turn = WORKLOADS[workload]
        self._calls, self._steps = collections.Counter(), 0

    def __call__(self, model, batch):
        # Audits and virtual ranks have other copies of the model. The one that is ahead counts.
        if self._calls[id(model)] == self._steps:
            if (done := self._steps - WARM_UP) >= 0 and done % self._turn == 0:
                _wait("")
            assert done <= self._timed, "The loss was called twice in one step."
            if done == self._timed:
                _wait(peak_megabytes())
            self._steps += 1
        self._calls[id(model)] += 1
        return loss_fn(model, batch)


def _wait(message):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(os.environ[_ADDRESS])
        line.sendall(f"{message}\n".encode())
        if not line.recv(1):
            raise SystemExit("The benchmark has ended.")


class _Contender:
    def __init__(self, command, stack):
        path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        self._server = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        self._server.settimeout(1)
        self._process = subprocess.Popen(command, env=os.environ | {_ADDRESS: path})
        self._waiting = []
        stack.callback(self._process.terminate)

    def release(self):
        while self._waiting:
            with self._waiting.pop() as line:
                line.sendall(b"\n")

    def advance(self):
        """Let its ranks run until all wait again, and return what they say."""
        self.release()
        while len(self._waiting) < RANKS:
            with contextlib.suppress(TimeoutError):
                self._waiting.append(self._server.accept()[0])
            if self._process.poll() is not None:
                raise subprocess.CalledProcessError(self._process.returncode, self._process.args)
        return [line.recv(64) for line in self._waiting]

    def check_ending(self):
        if code := self._process.wait():
            raise subprocess.CalledProcessError(code, self._process.args)


def race(commands, workload):
    """For each command, the mean milliseconds of a step and the peak megabytes of a rank."""
    *_, steps, turn = WORKLOADS[workload]
    with contextlib.ExitStack() as stack:
        seconds = {_Contender(command, stack): 0 for command in commands}
        for contender in seconds:
            contender.advance()  # It warms up.
        for _ in range(steps // turn):
            for contender in seconds:
                start = time.perf_counter()
                contender.advance()
                seconds[contender] += time.perf_counter() - start
        peaks = [max(map(float, contender.advance())) for contender in seconds]
        for contender in seconds:
            contender.release()
        for contender in seconds:
            contender.check_ending()
    return [(1000 * own / steps, peak) for own, peak in zip(seconds.values(), peaks, strict=True)]
