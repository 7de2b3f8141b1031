"""Keep the module names that `torch.save` has written into users' files.

A pickle names each class by its module. Earlier releases had these modules, so a `TrainState` or a
`Result` that was stored with one opens only while their names lead somewhere.
"""

import sys

from ddpfn import metrics, run, state
from ddpfn.metrics import dormant, foreign, values
from ddpfn.run import result
from ddpfn.state import template, update

vars(state).update(TrainState=state.state.TrainState, _Lease=update.Lease)
sys.modules.update(
    {
        "ddpfn.core.metrics": metrics,
        "ddpfn.core.metrics.dormant": dormant,
        "ddpfn.core.metrics.foreign": foreign,
        "ddpfn.core.metrics.values": values,
        "ddpfn.core.ownership": update,
        "ddpfn.core.state": state.state,
        "ddpfn.core.template": template,
        "ddpfn.runner": run,
        "ddpfn.runner.result": result,
        "ddpfn.template": template,
    }
)
