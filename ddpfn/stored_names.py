"""Keep the module names that `torch.save` has written into users' files.

A pickle names each class by its module. Earlier releases had these modules, so a `TrainState` or a
`Result` that was stored with it opens only while their names lead somewhere.
"""

import sys
import types

from ddpfn import run
from ddpfn.core import metrics, state, template, update
from ddpfn.core.metrics import foreign, values
from ddpfn.run import result

_state = types.ModuleType("ddpfn.state")
vars(_state).update(TrainState=state.TrainState, _Lease=update.Lease)
sys.modules.update(
    {
        "ddpfn.state": _state,
        "ddpfn.core.ownership": update,
        "ddpfn.template": template,
        "ddpfn.metrics": metrics,
        "ddpfn.metrics.values": values,
        "ddpfn.metrics.foreign": foreign,
        "ddpfn.runner": run,
        "ddpfn.runner.result": result,
    }
)
