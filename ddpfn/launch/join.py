"""Run as one rank of a world that torchrun or another launcher has made."""

import atexit
import contextlib
import functools
import os
import secrets
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ddpfn.comm.distributed import polite_threads
from ddpfn.comm.shelf import Shelf
from ddpfn.launch import child, seats, startup
from ddpfn.launch.ending import Ending
from ddpfn.launch.failure import lost_peer, timed_out
from ddpfn.launch.options import Options
from ddpfn.launch.process import Preempted, Process, own_gloo
from ddpfn.launch.watchdog import Watchdog
from ddpfn.util import rng, signals, torch_private
from ddpfn.util.exceptions import summary

#: The variables for a rank and for the number of ranks: torchrun's, then those of `srun`.
_VARIABLES = ("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")


def _place() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if a launcher has said where to meet."""
    for names in _VARIABLES:
        # One task of srun, or a shell inside it, may start ranks of its own.
        lone_task = names[0] != "RANK" and os.environ.get(names[1]) == "1"
        if not lone_task and {*names, "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return int(os.environ[names[0]]), int(os.environ[names[1]])
    return None


def size() -> int | None:
    """The size of the world that this process is part of, if it is part of one."""
    if dist.is_initialized():
        return dist.get_world_size()
    return place[1] if (place := _place()) else None


def size_of_users_world() -> int:
    """The size of torch's default group, if ddpfn has not made it. Otherwise 1."""
    is_users = dist.is_available() and dist.is_initialized() and not child.inside
    return dist.get_world_size() if is_users and dist.group.WORLD is not _own_group.made else 1


def warn_of_copies(where: str, wanted: int) -> None:
    """Without an address to meet at, each task of `srun` would do the whole run by itself."""
    if wanted > 1 and os.environ.get("SLURM_STEP_NUM_TASKS") == str(wanted):
        warnings.warn(
            f"{where}: srun has started {wanted} copies of this script, and each will "
            f"start {wanted} ranks of its own. To make the copies the ranks of one run, export "
            "MASTER_ADDR and MASTER_PORT.",
            stacklevel=4,
        )


def _fresh(store: Any, rank: int, options: Options) -> Any:
    """A part of the store that nothing has used. A store outlives runs, and torchrun's restarts.

    Each rank asks under a new name, and rank 0 answers every name that it sees, old ones too.
    """
    name, waiting = secrets.token_hex(8), set(range(1, options.size))

    def is_answered() -> bool:
        return store.check([f"ddpfn/told/{name}"])

    def answer() -> bool:
        for peer in list(waiting):
            if store.check([f"{name}/has/{peer}"]):
                waiting.remove(peer)
            elif store.check([key := f"ddpfn/asks/{peer}"]):
                store.set(f"ddpfn/told/{store.get(key).decode()}", name)
        return not waiting

    if rank:
        store.set(f"ddpfn/asks/{rank}", name)
    is_done, what = is_answered if rank else answer, f"to call {options.where}"
    startup.wait(is_done, lambda: [0] if rank else sorted(waiting), what, options.timeout)
    if rank:
        name = store.get(f"ddpfn/told/{name}").decode()
        store.set(f"{name}/has/{rank}", "")
    return dist.PrefixStore(name, store)


class _OwnGroup:
    """torch's default group, where a run has made it. It lasts until the process exits."""

    #: A failed run may have left a collective on a device, and a tidy end would wait for it.
    unsound = False
    made: Any = None

    def make(self, store: Any, rank: int, options: Options) -> None:
        # Each run gives a gloo group its own timeout.
        limit = None if options.torch_backend == "gloo" else options.backend_limit
        with polite_threads():
            dist.init_process_group(options.torch_backend, None, limit, options.size, rank, store)
        self.made = dist.group.WORLD
        atexit.register(self._end)

    def _end(self) -> None:
        self.made = None
        if dist.is_initialized():
            torch_private.abort_process_groups() if self.unsound else dist.destroy_process_group()


_own_group = _OwnGroup()


def join(
    fn: Callable[[Process], Any],
    options: Options,
    on_message: Callable[[Any], object],
    ending: Ending,
) -> Any:
    """Call `fn` as this process's rank, and tell the other ranks if it fails."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(signals.sparing_loader_workers(options.handles_sigterm))
        if existing := dist.is_initialized():
            store, rank = torch_private.default_store(), dist.get_rank()
        else:
            store, rank, _ = next(dist.rendezvous("env://", *(_place() or ())))
        store = _fresh(store, rank, options)
        device, options = seats.take(store, rank, options)
        if not existing:
            _own_group.make(store, rank, options)
        watchdog = Watchdog(store, rank, options.size, options.timeout)
        stack.callback(watchdog.stop)
        watchdog.on_stalled_device = functools.partial(_report_a_stall, watchdog, rank)
        messages = own_gloo([list(range(options.size))], options, stack)
        stack.enter_context(rng.preserved())
        shelf = functools.partial(Shelf.of_host, stack=stack)
        stops = ending.stops
        try:
            return fn(Process(options, device, messages, watchdog, on_message, stops, stack, shelf))
        except Preempted:
            raise SystemExit(signals.EXIT_CODE) from None
        except BaseException as error:
            _own_group.unsound |= options.torch_backend != "gloo"
            _raise_from_first_cause(error if ending.error is None else ending.error, watchdog, rank)
            raise


def _report_a_stall(watchdog: Watchdog, rank: int, error: TimeoutError) -> None:
    """No error can reach a thread that waits for its device. The backend will end the process."""
    watchdog.post_failure(f"Rank {rank} failed first, with {summary(error)}")
    print(summary(error), file=sys.stderr, flush=True)


def _raise_from_first_cause(error: BaseException, watchdog: Watchdog, rank: int) -> None:
    """Tell the other ranks of this failure, or raise a better error if it is not the first."""
    better = None
    if timed_out(error) and not watchdog.first_failure():
        better = watchdog.explain(error)
    elif timed_out(error) or lost_peer(error):
        raise ConnectionError(
            watchdog.await_first_failure()
            or f"Rank {rank} lost another rank, which was killed or cut off. See its log."
        ) from error
    watchdog.post_failure(f"Rank {rank} failed first, with {summary(better or error)}")
    if better is not None:
        raise better from error
