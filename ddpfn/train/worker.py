"""What `grad` and `eval_step` keep for one model, from one call to the next."""

import functools
import itertools
from typing import Any

from ddpfn.checks.scratch import Scratch
from ddpfn.core.context import Call, Context, Run
from ddpfn.core.settings import LossFn
from ddpfn.gradients.buffers import Statistics
from ddpfn.gradients.engine import Engine
from ddpfn.loss.plan import Plan
from ddpfn.loss.trace import skip_plain_layers
from ddpfn.state import attributes
from ddpfn.state.replica import kept_for, replica_for
from ddpfn.state.state import TrainState, adopted
from ddpfn.state.walks import params_of, template_of
from ddpfn.train.planning import Planner
from ddpfn.util import captured, rng
from ddpfn.wrappers.engine import WrappedEngine

_MOST_LOSSES = 256
#: The names that `grad` was given as `wrt`, or None for all that is trained.
Wrt = tuple[str, ...] | None


class Worker:
    def __init__(self, state: TrainState, here: Context) -> None:
        run, template = here.run, template_of(state)
        self.replica = replica = replica_for(template, run)
        replica.bind_buffers(state.buffers)
        trainable = {name: params_of(state)[name] for name in replica.trainable}
        layout = [(name, p.shape, p.stride(), p.dtype) for name, p in trainable.items()]
        self._shapes = frozenset(tuple(param.shape) for param in params_of(state).values())
        number = len(run.kept.all(Worker)) + 1
        name = f"{template.name} #{number} (layout {rng.mix(layout):x})"
        #: By `train`. Ranks compare it before they reduce, so that models' gradients never mix.
        self.names = {True: f"grad on {name}", False: f"eval_step on {name}"}
        #: For each name of a parameter, the first, under which a state has a tied weight.
        self._first_names = {
            name: replica.names[id(param)]
            for name, param in replica.model.named_parameters(remove_duplicate=False)
        }
        self._selections: dict[Wrt, frozenset[str] | None] = {None: None}
        if run.mesh is not None and run.mesh.shard is not None:
            shard = functools.partial(run.mesh.shard, replica.model)
            replica.rewire(shard, "with_mesh", params_of(state), run.device)
        skip_plain_layers(replica.model)
        self.statistics = Statistics(replica)
        self._note_attributes(run)
        self._native = Engine(replica, run)
        self._wrapped: WrappedEngine | None = None
        self._planners: dict[Any, Planner] = {}
        self._called_directly: dict[Any, Any] = {}
        #: By the id of a step's function: a number for it, and what it has captured.
        self._captured: dict[int, tuple[int, dict[int, Any]]] = {}
        self._numbers = itertools.count()
        self._limits_of_direct_calls: dict[str, int] = {}

    @classmethod
    def of(cls, state: Any, here: Context, where: str) -> "Worker":
        if not isinstance(state, TrainState):
            raise TypeError(
                f"{where}: the state must be a TrainState, got {type(state).__name__}. Build it "
                "with TrainState.create(model, optimizer), and give it to a run with "
                "with_state(state)."
            )
        if here.slice is not None:
            raise RuntimeError(
                f"{where}: call it in the step, not inside a loss function. There, use "
                "torch.autograd.grad, or state.to_module() for another model."
            )
        template = template_of(state)
        worker = kept_for(template, here.run).get(cls, template, lambda: cls(state, here))
        worker.replica.finish_update()
        return worker

    def engine(self, state: TrainState, here: Context, train: bool) -> Engine:
        """The wrapper's engine, if it has gradients to reduce or holds the model in shards."""
        wrap = here.settings.wrap if here.run.active and not here.settings.plain else None
        if train and wrap is not None and self._wrapped is None:
            state = state if self.replica.holds(params_of(state)) else adopted(state, self.replica)
            self.replica.bind_buffers(state.buffers)
            self._wrapped = WrappedEngine(self.replica, here.run, wrap, params_of(state))
            self._note_attributes(here.run)
        if self._wrapped is None or not (train or self._wrapped.sharded):
            return self._native
        if train and self._wrapped.wrap is not wrap:
            raise ValueError(
                "wrap_with: a model has one wrapper for a whole run, but this one is also trained "
                "under another, or none. Put one wrap_with round the whole step."
            )
        return self._wrapped

    @functools.cached_property
    def scratch(self) -> Scratch:
        return Scratch(self.replica.template)

    def slice_limits(self, here: Context) -> dict[str, int]:
        return here.run.slice_limits if here.run.active else self._limits_of_direct_calls

    def selected(self, wrt: Wrt) -> frozenset[str] | None:
        """The trained parameters that these names stand for."""
        if wrt not in self._selections:
            self._selections[wrt] = frozenset().union(*map(self._trained_in, wrt or ()))
        return self._selections[wrt]

    def _trained_in(self, part: str) -> set[str]:
        names = self._first_names
        found = {first for name, first in names.items() if f"{name}.".startswith(f"{part}.")}
        if not found:
            parts = list(dict.fromkeys(name.partition(".")[0] for name in names))
            raise ValueError(
                f"wrt: the model has no parameter {part!r}, and no submodule of that name with "
                f"any. Its names begin with {', '.join(parts[:8])}{', ...' * (len(parts) > 8)}."
            )
        if not (trained := found & self.replica.trainable.keys()):
            raise ValueError(f"wrt: all of {part!r} is frozen. Thaw it before TrainState.create.")
        return trained

    def planner(self, fn: LossFn, here: Context, train: bool, wrt: Wrt) -> Planner:
        call, settings = here.call, here.settings
        if here.run.active:
            wraps = tuple(map(_code_of, settings.loss_wraps))
            key: Any = *self._which_loss(fn, call), wraps, train, wrt, call.collated_whole
        else:  # A direct call has no step before it, so a function is known by its identity.
            key = _code_of(fn), train, wrt
            if self._called_directly.get(key) != (fn, settings.loss_wraps):
                self._called_directly[key] = fn, settings.loss_wraps
                self._planners.pop(key, None)
        if (planner := self._planners.pop(key, None)) is None:
            planner = Planner(fn, Plan(self._shapes))
        self._planners[key] = planner
        _forget_the_oldest(self._planners)
        return planner

    @property
    def has_split_a_loss(self) -> bool:
        """Whether some loss has been called on a part of a batch. Under Whole none is."""
        return any(one.has_split for one in self._planners.values())

    @property
    def has_repeated_a_pass(self) -> bool:
        return any(one.has_repeated for one in self._planners.values())

    def _note_attributes(self, run: Run) -> None:
        #: As `attributes.marks`, before the first forward. Only rank 0 of a run has a use for them.
        self.first_attributes = (
            attributes.marks(self.replica) if run.active and not run.world.rank else {}
        )

    def _which_loss(self, fn: LossFn, call: Call) -> tuple[Any, ...]:
        """A loss that its step has captured is known by its identity.

        One that the step makes anew each time is known by its code and by its place in the step.
        """
        if (known := self._captured.get(id(call.owner))) is None:
            # The number tells it from an earlier step that had the same address.
            known = self._captured[id(call.owner)] = next(self._numbers), captured.reach(call.owner)
            _forget_the_oldest(self._captured)
        number, reached = known
        if id(holder := getattr(fn, "__self__", fn)) in reached:
            return number, _code_of(fn), id(holder)
        alike = [other for other in call.losses if _code_of(other) is _code_of(fn)]
        if fn not in alike:
            call.losses.append(fn)
        return number, _code_of(fn), [*alike, fn].index(fn)


def _code_of(fn: Any) -> Any:
    inner = fn.func if isinstance(fn, functools.partial) else fn
    return getattr(inner, "__code__", type(inner))


def _forget_the_oldest(table: dict[Any, Any]) -> None:
    """A hook may build a new step for each evaluation."""
    if len(table) > _MOST_LOSSES:
        del table[next(iter(table))]
