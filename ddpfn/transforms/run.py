"""Transforms that say where a run starts, how its ranks are laid out, and what it leaves."""

import os
from collections.abc import Callable
from typing import Any

import attrs

from ddpfn.comm.threads import MOST_RANKS
from ddpfn.core.settings import (
    Checkpoints,
    Logging,
    Mesh,
    Outputs,
    Scope,
    Settings,
    Update,
    Virtual,
)
from ddpfn.metrics.values import wide
from ddpfn.run import preflight
from ddpfn.state import walks
from ddpfn.step import BuiltIn, Transform, name_of, on_update
from ddpfn.util import arguments, dtensor, tree


def with_state(state: Any) -> Transform:
    """Start a run from this state, which it does not change.

    Args:
        state: A `TrainState`, any container of them or of tensors, or a function that builds one
            on each rank. Ranks whose function gives other values take rank 0's.
    """
    preflight.check_leaves(state)
    state = walks.at_rest(state)
    return BuiltIn(
        f"with_state({name_of(state)})", lambda s: attrs.evolve(s, state=state), "state", Scope.RUN
    )


def with_checkpoints(
    folder: str | os.PathLike[str], *, every: int | str, keep: int = 3
) -> Transform:
    """Save the run as it goes, and resume it from `folder`, at any world size.

    It also saves when the run ends, even by an error, Ctrl-C or SIGTERM. A resume with other rows
    is refused.

    Args:
        folder: It must be visible to all ranks.
        every: A number of steps, or `"epoch"`.
        keep: How many checkpoints to keep.
    """
    path = arguments.path("with_checkpoints", folder)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"with_checkpoints: {path} is a file. Give a folder.")
    every = arguments.period("with_checkpoints", every)
    where = Checkpoints(path, every, arguments.whole("with_checkpoints", "keep", keep))
    text = f"with_checkpoints({os.fspath(folder)!r}, every={every!r})"
    return BuiltIn(text, lambda s: attrs.evolve(s, checkpoints=where), "checkpoints", Scope.RUN)


def with_virtual_ranks(n: int, *, threads: int = 1) -> Transform:
    """Compute as `n` ranks would, on any world size up to `n`, bit for bit.

    Each virtual rank has its own share of the batch, random numbers, batch statistics and copy of
    the state. The bits repeat on the same hardware and torch build. It refuses `wrap_with` and
    `with_mesh`.

    Args:
        n: The number of virtual ranks, at most 4,096.
        threads: The CPU threads that each computes with. It too decides the bits.
    """
    n = arguments.whole("with_virtual_ranks", "n", n, most=MOST_RANKS)
    virtual = Virtual(n, arguments.whole("with_virtual_ranks", "threads", threads))
    return BuiltIn(
        f"with_virtual_ranks({n})", lambda s: attrs.evolve(s, virtual=virtual), "virtual", Scope.RUN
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
    arguments.function("with_mesh", "make", make)
    text = f"with_mesh({name_of(make)}, {dim!r})"
    mesh = Mesh(make, dim, shard)
    return BuiltIn(text, lambda s: attrs.evolve(s, mesh=mesh), "mesh", Scope.RUN)


def with_logging(
    *sinks: Callable[[dict[str, Any]], Any], every: int = 1, optimizer: bool = False
) -> Transform:
    """Give each step's global values to `sinks`, once, in the process that started the run.

    A row has `"step"`, `"epoch"`, the step's numbers, and whatever a validation or a hook has
    logged, be it an image or text. The last row of an epoch also has the epoch's numbers, as
    `"epoch_loss"` and so on. A resume repeats no rows.

    Args:
        *sinks: Functions of a dict, such as `print`, `wandb.log` and those in `ddpfn.logs`.
        every: Log every so many steps. Rows with validation or an epoch's end are always logged.
        optimizer: Add each update's learning rate as `"lr"`, and the 2-norm of its gradient before
            clipping as `"grad_norm"`. Further groups have `"lr_1"` and so on, and further models
            `"lr_model_1"` and `"grad_norm_model_1"`.
    """
    if not sinks or any(isinstance(sink, str | os.PathLike) for sink in sinks):
        raise TypeError('with_logging: give a sink, such as print or ddpfn.logs.CSV("log.csv").')
    for sink in sinks:
        arguments.function("with_logging", "each sink", sink)
    logging = Logging(sinks, arguments.whole("with_logging", "every", every))
    text = f"with_logging({', '.join(map(name_of, sinks))})"
    measuring = arguments.flag("with_logging", "optimizer", optimizer)
    plain = on_update(_measuring, text) if measuring else BuiltIn(text)

    def change(settings: Settings) -> Settings:
        return attrs.evolve(plain.change(settings), logging=logging)

    return attrs.evolve(plain, change=change, key="logging", scope=Scope.RUN)


def _measuring(update: Update) -> Update:
    models: dict[Any, int] = {}

    def measured(state: Any, grads: Any) -> tuple[Any, Any]:
        groups = enumerate(state.opt_state["groups"])
        rates = {f"lr_{n}" if n else "lr": g["lr"] for n, g in groups if g.get("lr") is not None}
        values = tree.map_tensors(wide, rates)  # The scheduler may overwrite a tensor.
        values["grad_norm"] = dtensor.total_norm(grads.values()) if grads else 0.0
        if number := models.setdefault(walks.template_of(state), len(models)):
            values = {f"{name}_model_{number}": value for name, value in values.items()}
        state, metrics = update(state, grads)
        return state, {**values, **metrics}

    return measured


def with_outputs(sink: Callable[[dict[str, Any]], Any]) -> Transform:
    """Hand each batch's outputs to `sink` as they come, in the process that started the run.

    The outputs are the step's `Gather` metrics that have no `then`. The run does not keep them, and
    waits for a slow sink, so its memory is bounded.

    Args:
        sink: Called once a global batch, in order, with a dict of the rows that each one gathered.

    Examples:
        >>> predict = ddpfn.eval_step(lambda model, rows: {"id": ddpfn.Gather(rows.tolist())})
        >>> start, data = ddpfn.with_state(state), ddpfn.with_sharded_sampler(range(5), 3)
        >>> _ = ddpfn.testing.simulate(ddpfn.compose(predict, start, data, with_outputs(print)), 2)
        {'id': [0, 1, 2]}
        {'id': [3, 4]}
    """
    arguments.function("with_outputs", "sink", sink)
    text, outputs = f"with_outputs({name_of(sink)})", Outputs(sink)
    return BuiltIn(text, lambda s: attrs.evolve(s, outputs=outputs), "outputs", Scope.RUN)
