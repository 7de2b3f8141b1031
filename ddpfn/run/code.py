"""The user's functions in a step, by when they run."""

import types
from collections.abc import Iterator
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

    @classmethod
    def of_function(cls, fn: Any) -> "Code":
        """A loop of the user's runs between steps, as a hook does."""
        return cls([], _opened([fn]))

    def holds(self, *kinds: type, only_step: bool = False) -> list[tuple[str, Any]]:
        """The objects of these kinds that it has captured, each with the name of its variable."""
        roots = self.in_step if only_step else [*self.in_step, *self.in_hooks]
        found = captured.named(roots, (*kinds, Step), {})
        return [(name, one) for name, one in found if not isinstance(one, Step)]

    def names_in_step(self) -> set[str]:
        """The variables, attributes and keys that the step can name.

        A loss may be a method of a trainer that also holds what only its hooks use.
        """
        reached = captured.reach(*self.in_step).values()
        methods = {fn for one in reached for fn in captured.methods(one)}
        own = (one for one in reached if type(one) is not types.FunctionType or one not in methods)
        todo = [one.__func__ if type(one) is types.MethodType else one for one in own]
        names = {"", "__call__", "forward"}
        while True:
            for code in (fn.__code__ for fn in todo if type(fn) is types.FunctionType):
                names.update(captured.names_in(code), code.co_freevars, code.co_varnames)
                names.update(one for one in code.co_consts if type(one) is str)
            if not (todo := [fn for fn in methods if fn.__name__ in names]):
                return names
            methods.difference_update(todo)

    def used_in_step(self, *kinds: type) -> list[tuple[str, Any]]:
        found = self.holds(*kinds, only_step=True)
        names = self.names_in_step() if found else set()
        return [(name, one) for name, one in found if name in names]

    def iterator(self) -> str | None:
        """The name of an iterator that the step reads, which no extra call could put back."""
        found = self.used_in_step(Iterator)
        return next((name for name, one in found if not hasattr(one, "write")), None)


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
