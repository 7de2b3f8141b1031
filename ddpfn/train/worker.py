"""What `grad` and `eval_step` keep for one model, from one call to the next."""

import functools
from typing import Any

from ddpfn.checks.leftovers import Leftovers
from ddpfn.checks.scratch import Scratch
from ddpfn.core.context import Context
from ddpfn.core.settings import LossFn
from ddpfn.gradients.buffers import Statistics
from ddpfn.gradients.engine import Engine
from ddpfn.loss.plan import Plan
from ddpfn.loss.trace import skip_plain_layers
from ddpfn.state.replica import kept_for, replica_for
from ddpfn.state.state import TrainState, adopted
from ddpfn.state.walks import params_of, template_of
from ddpfn.train.planning import Planner
from ddpfn.util import arguments, rng
from ddpfn.wrappers.engine import WrappedEngine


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
        if run.mesh is not None and run.mesh.shard is not None:
            shard = functools.partial(run.mesh.shard, replica.model)
            replica.rewire(shard, "with_mesh", params_of(state), run.device)
        skip_plain_layers(replica.model)
        self.statistics, self.leftovers = Statistics(replica), Leftovers(replica)
        self._native = Engine(replica, run)
        self._wrapped: WrappedEngine | None = None
        self._planners: dict[Any, Planner] = {}
        self._losses: dict[Any, tuple[Any, LossFn]] = {}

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

    def planner(self, fn: LossFn, here: Context, train: bool) -> Planner:
        """A run may make its loss anew at each step, so there a function is known by its code."""
        inner = fn.func if isinstance(fn, functools.partial) else fn
        key = getattr(inner, "__code__", type(inner)), train
        known = self._planners.get(key)
        if known is None or not (here.run.active or known.fn == fn):
            known = self._planners[key] = Planner(fn, Plan(self._shapes))
        return known

    def wrapped(self, fn: LossFn, here: Context) -> LossFn:
        """`fn` inside the wraps of `with_loss`. The result is kept, since a wrap may compile."""
        wraps, name = here.settings.loss_wraps, getattr(fn, "__code__", type(fn))
        if wraps and self._losses.get(name, (None,))[0] != (fn, wraps):
            self._losses[name] = (fn, wraps), arguments.wrapped("with_loss", wraps, fn)
        return self._losses[name][1] if wraps else fn
