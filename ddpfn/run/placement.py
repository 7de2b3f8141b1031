"""Put a run's starting state on its device, in shards from the first where the step shards it."""

import functools
from typing import Any

from ddpfn.core.context import Context, Run
from ddpfn.core.hook import BEST
from ddpfn.core.settings import Settings
from ddpfn.state import walks
from ddpfn.state.replica import Replica
from ddpfn.state.state import TrainState, sharded_like
from ddpfn.train.worker import Worker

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
