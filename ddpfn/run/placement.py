"""Put a run's starting state on its device, in shards from the first where the step shards it."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from ddpfn.core.context import NO_SETTINGS, Context, Run
from ddpfn.core.hook import BEST
from ddpfn.core.settings import Settings
from ddpfn.run import drift, frozen
from ddpfn.state import walks
from ddpfn.state.replica import Replica
from ddpfn.state.state import TrainState, sharded_like
from ddpfn.step import Step
from ddpfn.train.worker import Worker
from ddpfn.util import tree

Memory = dict[str, dict[str, Any]]


def placed(state: Any, memory: Memory, settings: Settings, run: Run) -> tuple[Any, Memory]:
    """Copies of the state and of the hooks' memory that are the run's own. A collective."""
    trained = [one for one in walks.states_in(state) if one.opt_state is not None]
    # Of several models, only the step knows which it will pass to the wrapper.
    if len(trained) == 1 and (settings.wrap or (run.mesh and run.mesh.shard)):
        new = _wrapped(trained[0], Context(settings, run))
        state = walks.map_states(lambda one: new if one is trained[0] else one, state)
    own = functools.partial(walks.private_copy, device=run.device)
    copiers = {key: walks.copy_on_host if key == BEST else own for key in memory}
    memory = {key: copiers[key](_sharded(value, run)) for key, value in memory.items()}
    return own(_sharded(state, run)), walks.exposed(memory)


class Placer:
    """For a loop of the user's, which may pass any state to any call."""

    def __init__(self, run: Run) -> None:
        self._run = run
        #: The leases of the states that steps have returned, and of those that have only been
        #: compared and moved for an evaluation.
        self._own: weakref.WeakSet[Any] = weakref.WeakSet()
        self._evaluated: weakref.WeakSet[Any] = weakref.WeakSet()

    def note(self, returned: Any) -> None:
        leases = map(walks.lease_of, walks.states_in(returned))
        self._own.update(lease for lease in leases if lease not in self._evaluated)

    def placed(self, value: Any, step: Step | None) -> Any:
        """`value` on the device and equal on all ranks. A collective, if it has a new state."""
        run, states = self._run, walks.states_by_path(value)
        if run.world.step == 1 and any(isinstance(one, Tensor) for _, one in tree.leaves(value)):
            value = drift.equalised(walks.at_rest(value), run.world)
            value = tree.map_tensors(lambda tensor: tensor.to(run.device), value)
            states = walks.states_by_path(value)
        made: dict[int, TrainState] = {}
        for _, one in sorted(states.items()):
            if walks.lease_of(one) not in self._own and id(one) not in made:
                with torch.inference_mode(False):
                    made[id(one)] = self._placed(one, step, is_only=len(states) == 1)
        return walks.map_states(lambda one: made.get(id(one), one), value) if made else value

    def _placed(self, state: TrainState, step: Step | None, is_only: bool) -> TrainState:
        run, only_evaluates = self._run, step is not None and step.trains is False
        if only_evaluates and walks.lease_of(state) in self._evaluated:
            return state
        equal = drift.equalised(at_rest := walks.at_rest(state), run.world)
        if only_evaluates and equal is at_rest:
            # The loop will pass the same state again, so a copy would be made for each batch.
            walks.lease_of(state).bound_for = run.device if _is_elsewhere(at_rest, run) else None
            self._evaluated.add(walks.lease_of(state))
            return state
        for replica in run.kept.all(Replica):  # They may hold a state that the loop has dropped.
            replica.finish_update()
            replica.let_go()
        new = placed(equal, {}, step.settings if step and is_only else NO_SETTINGS, run)[0]
        new = walks.exposed(frozen.separated(new, equal, run.group.common is None, run.group))
        self._own.add(walks.lease_of(new))
        return new


def _is_elsewhere(state: TrainState, run: Run) -> bool:
    return any(tensor.device != run.device for tensor in (state.params | state.buffers).values())


def _wrapped(state: TrainState, here: Context) -> TrainState:
    """Build the wrapper, which reads the parameters, and return the state with what it has read."""
    state = walks.evolved(state, buffers=walks.private_copy(state.buffers, here.run.device))
    worker = Worker.of(state, here, "run")
    worker.engine(state, here, train=True)
    params = {name: param.detach() for name, param in worker.replica.params.items()}
    if worker.replica.wrapper_owns_params:
        params = worker.replica.copies(params)
    return walks.evolved(state, params=params)


def _sharded(value: Any, run: Run) -> Any:
    shapes = {replica.template: replica.params for replica in run.kept.all(Replica)}
    return walks.map_states(lambda s: sharded_like(s, shapes.get(walks.template_of(s), {})), value)
