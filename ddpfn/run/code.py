"""The user's functions in a step, by when they run."""

from typing import Any, NamedTuple

from ddpfn.step import Step
from ddpfn.util import captured


class Code(NamedTuple):
    #: The step's function, with the wraps of its loss and its update.
    in_step: list[Any]
    #: The hooks, and the code of the steps that they evaluate.
    in_hooks: list[Any]

    @classmethod
    def of(cls, step: Step) -> "Code":
        hooks = step.innermost_settings().hooks
        in_hooks = [one for hook in hooks for one in (hook.users_fn, hook.validates) if one]
        return cls(_opened([step]), _opened(in_hooks))

    def holds(self, *kinds: type, only_step: bool = False) -> list[tuple[str, Any]]:
        """The objects of these kinds that it has captured, each with the name of its variable."""
        roots = self.in_step if only_step else [*self.in_step, *self.in_hooks]
        found = captured.named(roots, (*kinds, Step), {})
        return [(name, one) for name, one in found if not isinstance(one, Step)]


def _opened(code: list[Any]) -> list[Any]:
    """With each step, even a captured one, as its functions. Its data and state are left out."""
    functions, seen = [], dict[int, Any]()
    for one in code:
        if isinstance(one, Step):
            settings = one.innermost_settings()
            parts = [one.fn, *settings.loss_wraps, *settings.update_wraps]
        else:
            parts = [one]
        functions += parts
        code += captured.held_by(parts, (Step,), seen)
    return functions
