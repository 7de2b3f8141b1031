"""Run as one rank of a world that torchrun or another launcher has made."""

import atexit
import contextlib
import os
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ddpfn.comm.distributed import polite_threads
from ddpfn.launch import startup
from ddpfn.launch.failure import lost_peer, timed_out
from ddpfn.launch.process import Options, Preempted, Process, own_gloo
from ddpfn.launch.watchdog import Watchdog
from ddpfn.util import rng, signals, torch_private
from ddpfn.util.exceptions import summary


def size() -> int | None:
    """The size of the world that this process is part of, if it is part of one."""
    if dist.is_initialized():
        return dist.get_world_size()
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return int(os.environ["WORLD_SIZE"])
    return None


def _fresh(store: Any, rank: int, options: Options) -> Any:
    """A part of the store that nothing has used. A store outlives runs, and torchrun's restarts.

    Each rank asks under a new name, and rank 0 answers every name that it sees, old ones too.
    """
    name, waiting = secrets.token_hex(8), set(range(1, options.size))

    def unanswered() -> Iterator[int]:
        return iter([] if store.check([f"ddpfn/told/{name}"]) else [0])

    def answer() -> Iterator[int]:
        for peer in list(waiting):
            if store.check([f"{name}/has/{peer}"]):
                waiting.remove(peer)
            elif store.check([key := f"ddpfn/asks/{peer}"]):
                store.set(f"ddpfn/told/{store.get(key).decode()}", name)
        return iter(sorted(waiting))

    if rank:
        store.set(f"ddpfn/asks/{rank}", name)
    startup.wait(unanswered if rank else answer, "to call run_distributed", options.timeout)
    if rank:
        name = store.get(f"ddpfn/told/{name}").decode()
        store.set(f"{name}/has/{rank}", "")
    return dist.PrefixStore(name, store)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def join(
    fn: Callable[[Process], Any], options: Options, on_message: Callable[[Any], object]
) -> Any:
    """Call `fn` as this process's rank, and tell the other ranks if it fails."""
    existing = dist.is_initialized()
    current = torch.cuda.current_device() if existing and options.device.type == "cuda" else 0
    local = os.environ.get("LOCAL_RANK", current)
    # A launcher that made the group may have chosen a device too.
    device = options.claim_device(current or int(local))
    with contextlib.ExitStack() as stack:
        terminated = stack.enter_context(signals.noting_sigterm(options.handles_sigterm))
        stack.enter_context(signals.sparing_loader_workers(options.handles_sigterm))
        if existing:
            rank = dist.get_rank()
            store = _fresh(torch_private.default_store(), rank, options)
        else:
            store, rank, _ = next(dist.rendezvous("env://"))
            store = _fresh(store, rank, options)
            # The group outlives this run, and each run gives a gloo group its own timeout.
            limit = options.limit if options.backend == "nccl" else None
            with polite_threads():
                dist.init_process_group(
                    options.torch_backend, None, limit, options.size, rank, store
                )
            atexit.register(_leave)
        watchdog = Watchdog(store, rank, options.size, options.timeout)
        stack.callback(watchdog.stop)
        messages = own_gloo([list(range(options.size))], options, stack)
        stack.enter_context(rng.preserved())
        try:
            result = fn(Process(options, device, messages, watchdog, on_message, terminated, stack))
        except Preempted:
            raise SystemExit(signals.EXIT_CODE) from None
        except BaseException as error:
            _raise_from_first_cause(error, watchdog, rank)
            raise
    if terminated():
        raise SystemExit(signals.EXIT_CODE)
    return result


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
