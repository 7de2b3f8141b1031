"""What a running step can see: its settings, its group and its run, in one context variable."""

import contextvars
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from ddpfn.comm.group import Group
from ddpfn.core.rows import Rows

_STRUCTURAL = Rows()
_CPU = torch.device("cpu")


@attrs.frozen(eq=False)
class Setting:
    """What one built-in transform records. `origin` tells a carried setting from a second one.

    Attributes:
        name: The key that readers look up.
        value: What they find. None switches the transform off, in the steps inside too.
        text: The call that made it, for printing.
        for_run: Whether the runner reads it, rather than the step while it is called.
    """

    name: str
    value: Any
    text: str
    for_run: bool = False
    #: The same in a copy with another value, which stands in for the original.
    origin: object = attrs.Factory(object)


@attrs.define(eq=False)
class Run:
    """What lasts from step to step on one rank. A direct call has an inactive one."""

    active: bool = False
    #: The ranks that share out each batch.
    group: Group = attrs.Factory(Group)
    #: All ranks. It is larger than `group` under model parallelism.
    world: Group = attrs.Factory(lambda self: self.group, takes_self=True)
    device: torch.device = _CPU
    #: Every rank sees the whole batch.
    replicated: bool = False
    #: Each rank ran the user's script for itself, as under torchrun, so their steps may differ.
    separate: bool = False
    #: No user code can hold on to a state or its gradients.
    exclusive: bool = False
    #: Steps since the state's own count last moved; it keeps evaluation batches' noise apart.
    idle: int = 0
    #: From `with_mesh`: how to shard a model, and the data dimension as a mesh and as a group.
    parallelize: Callable[[Any], Any] | None = None
    data_mesh: Any = None
    process_group: Any = None
    #: Wait for all ranks, however long they take. For start-up, which `timeout` does not cover.
    wait_for_all: Callable[[], object] = lambda: None
    #: The working modules, by their templates.
    replicas: dict[Any, Any] = attrs.Factory(dict)
    #: The features that some step has used: "grad", "model" and "update".
    used: set[str] = attrs.Factory(set)
    #: The settings of steps that were called from behind a plain function.
    hidden: dict[str, Setting] = attrs.Factory(dict)
    topics: set[str] = attrs.Factory(set)

    def first_time(self, topic: str) -> bool:
        first = topic not in self.topics
        self.topics.add(topic)
        return first

    def warn_once(self, message: str, topic: str = "") -> None:
        if self.first_time(topic or message) and self.world.rank == 0:
            warnings.warn(message, stacklevel=2)


@attrs.define(eq=False)
class Call:
    """What lasts for one call of the outermost step."""

    batch: Any = None
    #: How many rows the sampler loaded into `batch`.
    loaded: int | None = None
    #: The rows that all ranks were given.
    total: int | None = None
    #: Metrics that are global already, and must not be merged over ranks again.
    merged: list[tuple[str, Any]] = attrs.Factory(list)
    #: The updates that all the states in the step's argument have had.
    clock: int = 0
    skipped: bool = False


class Slice(Protocol):
    """The slice of a batch that a loss function is running on."""

    #: The rank whose rows these are, if this rank has none and only stands in.
    lender: int | None
    #: Results of collectives, whose backward other ranks wait for.
    taps: list[Tensor]

    def before_collective(self, name: str) -> None: ...


@attrs.define(eq=False)
class Scope:
    """A `with` block makes it the current one."""

    settings: Mapping[str, Setting] = attrs.Factory(dict)
    run: Run = attrs.Factory(Run)
    call: Call | None = None
    slice: Slice | None = None
    _token: Any = attrs.field(default=None, init=False)

    def __enter__(self) -> "Scope":
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)

    def get(self, name: str, default: Any = None) -> Any:
        setting = self.settings.get(name)
        return default if setting is None or setting.value is None else setting.value

    @property
    def rows(self) -> Rows:
        return self.get("with_rows", _STRUCTURAL)

    @property
    def collated(self) -> bool:
        """Whether the user's own function makes the batches, which may then be lists of rows."""
        source = self.get("data")
        return source is not None and source.collated

    def count(self, batch: Any) -> int:
        if (call := self.call) is None:
            return self.rows.count(batch)
        known = batch is call.batch
        if not known and type(batch) is type(call.batch) is list and self.collated:
            known = len(batch) == len(call.batch) == call.loaded  # A transform has mapped over it.
        return self.rows.count(batch, call.loaded if known else None)


_current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("ddpfn", default=None)


def current() -> Scope:
    return _current.get() or Scope()
