"""What a running step can see. It is frozen, and one context variable holds it."""

import collections
import contextvars
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import torch
from torch import Tensor

from ddpfn.comm.board import Board
from ddpfn.comm.group import Group
from ddpfn.core.settings import Action, Setter, Settings, Slicing
from ddpfn.core.sizes import outline_of
from ddpfn.launch import join
from ddpfn.metrics import Ledger

T = TypeVar("T")
NO_SETTINGS = Settings()


class Kept:
    """Objects that last for a run, such as working copies of models, found by class and key."""

    def __init__(self) -> None:
        self._objects: dict[type, dict[Hashable, Any]] = collections.defaultdict(dict)

    def get(self, kind: type[T], key: Hashable, make: Callable[[], T]) -> T:
        if (found := self._objects[kind].get(key)) is None:
            found = self._objects[kind][key] = make()
        return found

    def clear(self) -> None:
        self._objects.clear()

    def all(self, kind: type[T]) -> list[T]:
        return list(self._objects[kind].values())


@attrs.frozen(eq=False)
class OnMesh:
    """What `with_mesh` has made on this rank."""

    #: The data dimension as a process group, and as a mesh if it is one.
    process_group: Any
    data_mesh: Any
    #: Shards a model in place.
    shard: Callable[[Any], Any] | None


@attrs.frozen(eq=False)
class Run:
    """One rank's place in a run. A direct call has one that is not active."""

    active: bool = False
    #: The ranks that share out each batch.
    group: Group = attrs.Factory(Group)
    #: All ranks. It is larger than `group` under model parallelism.
    world: Group = attrs.Factory(lambda self: self.group, takes_self=True)
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    #: Each rank ran the user's script for itself, as under torchrun, so their steps may differ.
    separate: bool = False
    mesh: OnMesh | None = None
    #: Wait for all ranks, however long they take. For start-up, which `timeout` does not cover.
    wait_for_all: Callable[[], object] = lambda: None
    #: For threads that must talk beside the collectives. Only ranks that are processes have one.
    board: Board | None = None
    #: A test has made this direct call, so it is meant to be local, whatever world it is in.
    is_a_test: bool = False
    kept: Kept = attrs.Factory(Kept)
    #: Sentences for the progress output, which has yet to show them.
    remarks: list[str] = attrs.Factory(list)
    #: For each loss that has run out of memory, the `bulk` of the largest slice that it now gets.
    slice_limits: dict[str, int] = attrs.Factory(dict)
    _topics: set[str] = attrs.Factory(set)

    def first_time(self, topic: str) -> bool:
        first = topic not in self._topics
        self._topics.add(topic)
        return first

    def warn_once(self, message: str, topic: str = "") -> None:
        if self.first_time(topic or message) and self.world.rank == 0:
            warnings.warn(message, stacklevel=2)


class Usage:
    """Which transforms have had something to act on, so that one without can be refused."""

    def __init__(self, transforms: tuple[Setter, ...] = ()) -> None:
        self._known = set(transforms)
        #: Those that need the step to do something, which it has not done yet.
        self.unused = [transform for transform in transforms if transform.needs]

    def expect(self, transform: Setter) -> None:
        if transform.needs and transform not in self._known:
            self._known.add(transform)
            self.unused.append(transform)

    def note(self, settings: Settings, actions: tuple[Action, ...]) -> None:
        used = {one for one in settings.transforms if one.needs in actions}
        self.unused = [one for one in self.unused if one not in used]

    def check(self) -> None:
        if self.unused:
            raise self.unused[0].unused_error()


class Tried(NamedTuple):
    """What a `collate_fn` has made of some rows."""

    batch: Any
    #: How many of them it has kept, and whether it has drawn random numbers.
    rows: int
    drew: bool


class Collation(NamedTuple):
    """How to make batches as the user's `collate_fn` has made this rank's share, by itself."""

    #: Some rows of the global batch as the dataset gives them, from the smallest to the largest.
    rows: Callable[[], list[Any]]
    collate: Callable[[list[Any]], Tried]


class Deal(NamedTuple):
    """What the sampler offers for the plan Dealt. If one rank has a deal, all have."""

    #: What its slices were made for.
    slicing: Slicing
    #: Each was collated by itself, and comes with the numbers of its rows in the share. The one
    #: with the longest rows is first. There are none where they would save no padding.
    slices: list[tuple[Any, list[int]]]
    #: Where `lengths` have chosen each rank's rows, the places of the share's in the global batch.
    places: list[int] | None = None


class CollateWhole(BaseException):
    """Asks the loop to run this step again, on a share of the global batch collated whole.

    Its text is the reason. All ranks raise it together. It is no Exception, so that no step
    catches it.
    """


# Each step makes this and `Context`, and a frozen class is quicker to make without slots.
@attrs.frozen(eq=False, slots=False)
class Call:
    """One call of the outermost step. Outside any, `usage` is None."""

    batch: Any = None
    #: How many rows the sampler loaded into `batch`.
    loaded: int | None = None
    #: The rows of the global batch.
    total: int | None = None
    #: Every rank has the whole batch.
    replicated: bool = False
    #: Every part of the step is built in, so no code of the user's can hold a state or gradients.
    is_built_in: bool = False
    #: The user's own loop has made the call, and so holds the state all the same.
    is_direct: bool = False
    #: The updates that the step's states have had, and the steps since that number last grew.
    #: Together they give each step random numbers of its own.
    clock: int = 0
    idle: int = 0
    usage: Usage | None = None
    ledger: Ledger = attrs.Factory(Ledger)
    #: None unless there is a deal, or each rank has collated its own share with a user's function.
    collation: Collation | None = None
    deal: Deal | None = None
    #: `outline_of` the batch as it was loaded, where the user's code may have changed it unseen.
    outline: Any = None
    #: With `lengths`, the longest of the rows that were collated together.
    longest: float | None = None
    #: The share was cut from the global batch, after that was collated whole.
    collated_whole: bool = False
    #: The outermost step's function, and the loss functions that it has run so far.
    owner: Any = None
    losses: list[Any] = attrs.Factory(list)
    #: For each pass so far, whether it has used the slices of the deal.
    used_deal: list[bool] = attrs.Factory(list)

    @property
    def places(self) -> list[int] | None:
        return self.deal.places if self.deal else None


class Slice(NamedTuple):
    """The slice of a share that a loss function is running on."""

    #: What `rank()` and `world_size()` give inside the loss.
    place: Callable[[], tuple[int, int]]
    #: These are another rank's rows, run only to keep this rank in step, and must add nothing.
    stands_in: bool
    #: From a collective's name and values, its results, or None if the ranks are to make it now.
    intercept: Callable[[str, list[Any]], list[Any] | None]
    #: The results of the collectives that were made, whose backward other ranks wait for.
    taps: list[Tensor]
    #: That of the state that the loss is run for.
    step: int
    #: This is the global batch, which every rank runs under the plan Whole.
    is_whole: bool = False


class OwnLoop(Protocol):
    """What the function of `on_ranks` hands over to: see `run/own_loop.py`."""

    def created(self, state: T, originals: list[Any]) -> T:
        """A state that has just been made from these objects of the user's, as rank 0 has it."""

    def call(self, step: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        """A direct call of a `Step`, made by all ranks together."""

    def updated(self, state: T, update: Callable[[T], T]) -> T:
        """An update that is made outside any step."""

    def check_use(self, used: Any) -> None:
        """Refuse a part of the user's own model or optimizer that training has left behind."""


@attrs.frozen(eq=False, slots=False)
class Context:
    """A `with` block makes it the current one."""

    settings: Settings = NO_SETTINGS
    run: Run = attrs.Factory(Run)
    call: Call = attrs.Factory(Call)
    slice: Slice | None = None
    #: The code that is running is inside the wraps of `with_update`.
    updating: bool = False
    #: Only where the function of `on_ranks` is running, and no step.
    loop: OwnLoop | None = None
    _tokens: list[Any] = attrs.field(factory=list, init=False)

    def __enter__(self) -> "Context":
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._tokens.pop())

    def on(self, device: torch.device) -> "Context":
        """For a direct call, which computes where its state is."""
        if self.run.active or device == self.run.device:
            return self
        return attrs.evolve(self, run=attrs.evolve(self.run, device=device))

    def check_is_alone(self, what: str) -> None:
        """Refuse to compute for one process in a script that has made a world of several."""
        if not (self.run.active or self.run.is_a_test) and (size := join.size_of_users_world()) > 1:
            raise RuntimeError(
                f"{what} was called directly in one of the {size} processes of torch.distributed. "
                "It would see only this rank's rows, so each rank would train a different model. "
                f"Put your loop in a function, and call ddpfn.on_ranks(function, {size}). To "
                "compute on this process alone, use ddpfn.testing.simulate(function, 1)."
            )

    def note(self, *actions: Action) -> None:
        if (usage := self.call.usage) is not None and usage.unused:
            usage.note(self.settings, actions)

    @property
    def collated(self) -> bool:
        """Whether the user's own function makes the batches, which may then be lists of rows."""
        return self.settings.data is not None and self.settings.data.collated

    def is_as_loaded(self, batch: Any) -> bool:
        """Whether `batch` is this rank's share, which the step has not changed."""
        call = self.call
        return batch is call.batch if call.outline is None else outline_of(batch) == call.outline

    def count(self, batch: Any) -> int:
        """The rows of `batch`."""
        call = self.call
        known = batch is call.batch
        if not known and type(batch) is type(call.batch) is list and self.collated:
            known = len(batch) == len(call.batch) == call.loaded  # A transform has mapped over it.
        return self.settings.rows.count(batch, call.loaded if known else None)


_current: contextvars.ContextVar[Context | None] = contextvars.ContextVar("ddpfn", default=None)


def current() -> Context:
    return _current.get() or Context()
