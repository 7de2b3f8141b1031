"""Stop code that changes the user's own model or optimizer, which the run does not use."""

import types
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ddpfn.run.code import Code
from ddpfn.state import optim
from ddpfn.state.walks import opt_state_of, params_of, states_in, template_of
from ddpfn.util import captured, dtensor, tree

_FREEZING = (
    "A state fixes what is trained. Create it with every parameter trainable, and drop the names "
    "that are frozen for now from the grads, as in docs/recipes.md."
)
#: A hook that calls one of these may be using the model with the state's values.
_LOADS = {"load_state_dict", "load_weights", "copy_to", "vector_to_parameters", "functional_call"}
_GLIMPSED = 256
#: By id, the settings and a few values of models and optimizers.
Noted = dict[int, dict[str, Any]]


def is_original(held: Any, state: Any) -> bool:
    """Whether it is, or steps, a model that one of the states in `state` was made from."""
    templates = [template_of(one) for one in states_in(state)]
    known = [any(template.is_original(p) for template in templates) for p in _params(held)]
    return all(known) and bool(known) if isinstance(held, nn.Module) else any(known)


def held_by(code: Code, state: Any) -> list[Any]:
    """Those that `code` has captured, even inside another module, as an average may hold one."""
    found, held = [], [one for _, one in code.holds(nn.Module, Optimizer, nn.Parameter)]
    for one in held:
        if is_original(one, state):
            found.append(one)
        elif isinstance(one, nn.Module):
            held += one.children()
    return found


class Originals:
    """Watches the models and optimizers that a state was made from, where code can reach them."""

    def __init__(
        self, code: Code, state: Any, is_built_in: bool, since: Noted | None = None
    ) -> None:
        """With `since`, they must be as they were then, whatever the code may use them for."""
        self._templates = [template_of(one) for one in states_in(state)]
        self._watched = held_by(Code([] if is_built_in else code.in_step, code.in_hooks), state)
        in_step = set(map(id, held_by(Code(code.in_step, []), state)))
        functions = (
            f for f in captured.reach(*code.in_hooks).values() if type(f) is types.FunctionType
        )
        loads = any(not _LOADS.isdisjoint(captured.names_in(f.__code__)) for f in functions)
        #: The ids of the models that the run does use: as a teacher, or to hold the state's values.
        self._in_use = {id(one) for one in self._watched if loads or id(one) in in_step}
        self._in_use = self._in_use if since is None else set()
        self._before = [(since or {}).get(id(one)) or self._settings(one) for one in self._watched]

    def check(self, state: Any, who: str, in_full: bool = True) -> None:
        """Without `in_full` it looks only at the optimizers, which is quick."""
        if not in_full:
            pairs = zip(self._watched, self._before, strict=True)
            optimizers = (pair for pair in pairs if isinstance(pair[0], Optimizer))
            if all(
                self._settings(one) == old or _has_options_of(one, state) for one, old in optimizers
            ):
                return
        for one in states_in(state):
            if name := next((n for n, p in params_of(one).items() if p.requires_grad), None):
                raise RuntimeError(
                    f"{who} set requires_grad on state.params[{name!r}], which has no effect on "
                    f"training. {_FREEZING}"
                )
        templates = [template_of(one) for one in states_in(state)]
        now = list(map(self._settings, self._watched))
        # A hook may well change them in order to make a new state from them.
        is_as_made = set(templates) <= set(self._templates)
        for held, old, new in (
            zip(self._watched, self._before, now, strict=True) if is_as_made else ()
        ):
            changed = [key for key in new if old.get(key, new[key]) != new[key]]
            if changed and isinstance(held, nn.Module) and _has_loaded(held, changed, state):
                self._in_use.add(id(held))
                changed = [key for key in changed if key in self._settings(held)]
            if changed and not _has_options_of(held, state):
                raise RuntimeError(
                    f"{who} changed {changed[0]} of your own {type(held).__name__}, which has no "
                    "effect: the run trains the copy that TrainState.create made. "
                    + _remedy(changed[0], held)
                )
        self._templates, self._before = templates, now

    def _settings(self, held: Any) -> dict[str, Any]:
        return _settings(held, with_values=id(held) not in self._in_use)


def noted(code: Code) -> Noted:
    """For `since`, before any state is known."""
    return {id(one): _settings(one, True) for _, one in code.holds(nn.Module, Optimizer)}


def _settings(held: Any, with_values: bool) -> dict[str, Any]:
    if isinstance(held, nn.Parameter):
        return {"requires_grad": held.requires_grad, "the values": glimpse(held)}
    if isinstance(held, Optimizer):
        groups = enumerate(map(optim.hyperparameters, held.param_groups))
        return {f"{k!r} in group {n}": repr(v) for n, one in groups for k, v in one.items()}
    params = dict(held.named_parameters())
    found: dict[str, Any] = {f"requires_grad of {n!r}": p.requires_grad for n, p in params.items()}
    if not with_values:
        return found
    found |= {name: glimpse(t) for name, t in (*params.items(), *held.named_buffers())}
    for path, module in held.named_modules():
        for key, value in vars(module).items():
            if type(value) in (int, float, bool, str):
                found[f"{path}.{key}".lstrip(".")] = repr(value)
    return found


def glimpse(tensor: Tensor) -> int | None:
    return None if dtensor.is_sharded(tensor) else tree.glimpse(tensor, _GLIMPSED)


def _has_loaded(model: nn.Module, changed: list[str], state: Any) -> bool:
    """Whether its weights have become those of the state, or of an average in its extras."""
    has_new_weights = not dict(model.named_parameters()).keys().isdisjoint(changed)
    tables = [(params_of(s), s.extras) for s in states_in(state) if s.step or has_new_weights]
    tensors = (leaf for _, leaf in tree.leaves(tables) if isinstance(leaf, Tensor))
    known = set(map(glimpse, tensors))
    trained = [param for param in model.parameters() if param.requires_grad]
    return None in known or (bool(trained) and all(glimpse(param) in known for param in trained))


def _has_options_of(held: Any, state: Any) -> bool:
    """Whether it is an optimizer whose options have been passed on to the state."""
    if not isinstance(held, Optimizer):
        return False

    def is_like(group: Any, known: dict[str, Any]) -> bool:
        # A scheduler that is made after the state adds options of its own.
        return all(repr(group[key]) == repr(known[key]) for key in known.keys() & group.keys())

    groups, count = held.param_groups, len(held.param_groups)
    lists = (saved["groups"] for one in states_in(state) if (saved := opt_state_of(one)))
    stretches = (
        one[start : start + count] for one in lists for start in range(len(one) - count + 1)
    )
    return any(all(map(is_like, groups, stretch)) for stretch in stretches)


def _remedy(what: str, held: Any) -> str:
    if isinstance(held, Optimizer):
        return (
            "Go on with state.with_hyperparameters(like=optimizer), which takes over the options "
            "of all its groups, or with state.with_hyperparameters(lr=...). A scheduler that the "
            "state has steps by itself, so do not step yours too."
        )
    if what.startswith("requires_grad"):
        return _FREEZING
    return (
        "Load weights before TrainState.create, and later go on with state.replace(...). Set a "
        "mode or a flag in the loss function, on the model that it is given. For a model to use "
        "between steps, call state.to_module()."
    )


def _params(held: Any) -> list[Tensor]:
    if isinstance(held, nn.Module):
        return list(held.parameters())
    if isinstance(optimizer := getattr(held, "optimizer", held), Optimizer):
        return [param for group in optimizer.param_groups for param in group["params"]]
    return [held] if isinstance(held, Tensor) else []
