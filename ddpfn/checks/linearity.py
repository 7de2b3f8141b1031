"""Find out whether a loss's gradient grows in proportion to the number that backward starts from.

A pass may start backward from a guess at the count, and correct the gradient afterwards. That is
wrong if a hook or a custom function clips the gradient of an activation, or takes its sign.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ddpfn.checks import fitting
from ddpfn.checks.fitting import Tolerance
from ddpfn.checks.scratch import Scratch, Trial
from ddpfn.loss.rules import LOSS
from ddpfn.util.exceptions import is_out_of_memory
from ddpfn.util.still import Still

#: `Scratch.run` on some rows. It still takes a `scale` and a `nudge`.
Run = Callable[..., Trial]
#: The first reaches any clip, and the second is for a loss that then overflows or raises. As powers
#: of two they round nothing.
_FACTORS = 2.0**40, 2.0**12
#: A smaller gradient may have lost digits to underflow, which the larger one keeps.
_LEAST = 1e-20


def live(grads: dict[str, Tensor]) -> frozenset[str]:
    """The parameters whose gradients can show anything."""
    return frozenset(name for name, grad in grads.items() if _LEAST < grad.norm() < math.inf)


def linear_in(
    run: Run, scratch: Scratch, still: Still, device: torch.device
) -> frozenset[str] | None:
    """The parameters that show it. None if it is not so."""
    # float16 has no room for a larger gradient, and rounds a smaller one in another way.
    if torch.float16 in still.dtypes:
        return frozenset()
    tolerance = Tolerance.of(still.dtypes, device)
    with scratch.without_zero_weights():
        if (found := _at_a_large_scale(run)) is None:
            return frozenset()
        base, large = run().grads, found[1].grads
        names = live(base)

        def differs(*reruns: dict[str, Tensor]) -> bool:
            return any(
                tolerance.tensor_error(base[name], large[name], [one.get(name) for one in reruns])
                for name in names & large.keys()
            )

        # Some kernels add in another order each time, which is all of a gradient that should be 0.
        return None if differs() and differs(run().grads) else names


def clips_across_rows(whole: Run, sliced: Run, scratch: Scratch, tolerance: Tolerance) -> bool:
    """Whether a clip depends on the split, as one by norm does. It may be idle at true scale."""
    with scratch.without_zero_weights():
        if (found := _at_a_large_scale(whole)) is None:
            return False
        scale, wanted = found
        if (got := _unless_it_fails(sliced, scale)) is None:
            return False

        def differs(tolerance: Tolerance) -> bool:
            return LOSS in fitting.differences(wanted, got, {}, tolerance)

        return differs(tolerance) and differs(
            tolerance.with_noise(lambda nudge: whole(nudge=nudge, scale=scale))
        )


def _at_a_large_scale(run: Run) -> tuple[float, Trial] | None:
    for scale in _FACTORS:
        if (trial := _unless_it_fails(run, scale)) is not None:
            return scale, trial
    return None


def _unless_it_fails(run: Run, scale: float) -> Trial | None:
    """A gradient may overflow, or a hook may refuse so large a one. Neither is a clip."""
    try:
        trial = run(scale=scale)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
    return trial if all(grad.isfinite().all() for grad in trial.grads.values()) else None
