"""Find out whether a loss's gradient grows in proportion to the number that backward starts from.

A pass may start backward from a guess at the count, and correct the gradient afterwards. That is
wrong if a hook or a custom function clips the gradient of an activation, or takes its sign.
"""

import math
from collections.abc import Callable

from torch import Tensor

from ddpfn.checks.fitting import Tolerance

#: Enough to reach any clip, and far from overflow in bfloat16. As a power of two it rounds nothing.
_FACTOR = 2.0**40
#: A smaller gradient may have lost digits to underflow, which the larger one keeps.
_LEAST = 1e-20


def live(grads: dict[str, Tensor]) -> frozenset[str]:
    """The parameters whose gradients can show anything."""
    return frozenset(name for name, grad in grads.items() if _LEAST < grad.norm() < math.inf)


def linear_in(
    gradient_at: Callable[[float], dict[str, Tensor]], tolerance: Tolerance
) -> frozenset[str] | None:
    """The parameters that show it, since their gradient is not zero. None if it is not so.

    `gradient_at` multiplies the loss by a number, and divides the gradient by it again.
    """
    base, large = gradient_at(1), gradient_at(_FACTOR)
    names = live(base)

    def differs(*reruns: dict[str, Tensor]) -> bool:
        return any(
            tolerance.tensor_error(base[name], large[name], [one.get(name) for one in reruns])
            for name in names & large.keys()
        )

    # Some kernels add in another order each time, which is all of a gradient that should be zero.
    return None if differs() and differs(gradient_at(1)) else names
