"""Put a run's starting state on its device, in shards from the first where the step shards it."""

from typing import Any

from ddpfn.core import walks
from ddpfn.core.context import Context, Run
from ddpfn.core.hook import BEST
from ddpfn.core.replica import Replica
from ddpfn.core.state import TrainState, spread
from ddpfn.core.step import Step
from ddpfn.gradients.worker import Worker
from ddpfn.util import devices

Memory = dict[str, dict[str, Any]]


def placed(state: Any, memory: Memory, step: Step, run: Run) -> tuple[Any, Memory]:
    """Copies of the state and of the hooks' memory that are the run's own. A collective."""
    settings = step.settings
    trained = [one for one in walks.states_in(state) if one.opt_state is not None]
    # Of several models, only the step knows which it will pass to the wrapper.
    if len(trained) == 1 and (settings.wrap or (run.mesh and run.mesh.shard)):
        new = _wrapped(trained[0], Context(settings, run))
        state = walks.map_states(lambda one: new if one is trained[0] else one, state)
    memory = {key: _own(value, run, at_hand=key != BEST) for key, value in memory.items()}
    return _own(state, run, at_hand=True), walks.exposed(memory)


def _wrapped(state: TrainState, here: Context) -> TrainState:
    """Build the wrapper, which reads the parameters, and return the state with what it has read."""
    state = walks.evolved(state, buffers=walks.private_copy(state.buffers, here.run.device))
    worker = Worker.of(state, here, "run")
    worker.engine(state, here, train=True)
    params = {name: param.detach() for name, param in worker.replica.params.items()}
    if worker.replica.pinned:
        params = worker.replica.copies(params)
    return walks.evolved(state, params=params)


def _own(value: Any, run: Run, at_hand: bool) -> Any:
    shapes = {replica.template: replica.params for replica in run.kept.all(Replica)}
    value = walks.map_states(lambda s: spread(s, shapes.get(walks.template_of(s), {})), value)
    return walks.private_copy(value, run.device if at_hand else devices.CPU, keep_shards=True)
