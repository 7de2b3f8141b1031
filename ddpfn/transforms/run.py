"""Transforms that say where a run starts, how its ranks are laid out, and what it leaves."""

import os
from collections.abc import Callable
from typing import Any

import attrs

from ddpfn.comm.threads import MOST_RANKS
from ddpfn.core import walks
from ddpfn.core.settings import Checkpoints, Logging, Mesh, Virtual
from ddpfn.core.step import BuiltIn, Reach, Transform, name_of
from ddpfn.run import plan
from ddpfn.util import checks


def with_state(state: Any) -> Transform:
    """Start a run from this state, which it does not change.

    Args:
        state: A `TrainState`, any container of them or of tensors, or a function that builds one
            on each rank. Ranks whose function gives other values take rank 0's.
    """
    plan.check_leaves(state)
    state = walks.at_rest(state)
    return BuiltIn(
        f"with_state({name_of(state)})", lambda s: attrs.evolve(s, state=state), "state", Reach.RUN
    )


def with_checkpoints(
    folder: str | os.PathLike[str], *, every: int | str, keep: int = 3
) -> Transform:
    """Save the run as it goes, and resume it from `folder`, at any world size.

    It also saves at the end, and on SIGTERM, after which the process exits.

    Args:
        folder: It must be visible to all ranks.
        every: A number of steps, or `"epoch"`.
        keep: How many checkpoints to keep.
    """
    path = checks.path("with_checkpoints", folder)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"with_checkpoints: {path} is a file. Give a folder.")
    every = checks.period("with_checkpoints", every)
    where = Checkpoints(path, every, checks.whole("with_checkpoints", "keep", keep))
    text = f"with_checkpoints({os.fspath(folder)!r}, every={every!r})"
    return BuiltIn(text, lambda s: attrs.evolve(s, checkpoints=where), "checkpoints", Reach.RUN)


def with_virtual_ranks(n: int, *, threads: int = 1) -> Transform:
    """Compute as `n` ranks would, on any world size up to `n`, bit for bit.

    Each virtual rank has its own share of the batch, random numbers, batch statistics and copy of
    the state. The bits repeat on the same hardware and torch build. It refuses `wrap_with` and
    `with_mesh`.

    Args:
        n: The number of virtual ranks, at most 4,096.
        threads: The CPU threads that each computes with. It too decides the bits.
    """
    n = checks.whole("with_virtual_ranks", "n", n, most=MOST_RANKS)
    virtual = Virtual(n, checks.whole("with_virtual_ranks", "threads", threads))
    return BuiltIn(
        f"with_virtual_ranks({n})", lambda s: attrs.evolve(s, virtual=virtual), "virtual", Reach.RUN
    )


def with_mesh(
    make: Callable[[], Any],
    dim: str | int | None = None,
    *,
    shard: Callable[[Any, Any], Any] | None = None,
) -> Transform:
    """Share out the data over a part of the world, as with tensor parallelism.

    The sampler, gradients, metrics, collectives and wrapper all use that part.

    Args:
        make: Called on each rank. It returns a `DeviceMesh`, or this rank's data-parallel group.
        dim: The mesh's data dimension.
        shard: `(model, mesh)`, which shards each rank's working copy of the model in place.
    """
    checks.function("with_mesh", "make", make)
    text = f"with_mesh({name_of(make)}, {dim!r})"
    mesh = Mesh(make, dim, shard)
    return BuiltIn(text, lambda s: attrs.evolve(s, mesh=mesh), "mesh", Reach.RUN)


def with_logging(*sinks: Callable[[dict[str, Any]], Any], every: int = 1) -> Transform:
    """Give each step's global scalars to `sinks`, once, in the process that started the run.

    A row has `"step"`, `"epoch"`, the step's values and any validation. The last row of an epoch
    also has the epoch's values, as `"epoch_loss"` and so on. A resume repeats no rows.

    Args:
        *sinks: Functions of a dict, such as `print`, `wandb.log` and those in `ddpfn.logs`.
        every: Log every so many steps. Rows with validation or an epoch's end are always logged.
    """
    if not sinks or any(isinstance(sink, str | os.PathLike) for sink in sinks):
        raise TypeError('with_logging: give a sink, such as print or ddpfn.logs.CSV("log.csv").')
    for sink in sinks:
        checks.function("with_logging", "each sink", sink)
    logging = Logging(sinks, checks.whole("with_logging", "every", every))
    text = f"with_logging({', '.join(map(name_of, sinks))})"
    return BuiltIn(text, lambda s: attrs.evolve(s, logging=logging), "logging", Reach.RUN)
