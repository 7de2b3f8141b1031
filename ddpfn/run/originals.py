"""Notice a step or a hook that changes the user's own objects, which the run does not use."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ddpfn.core import context
from ddpfn.state import optim
from ddpfn.state.walks import states_in, template_of
from ddpfn.util import captured

_FREEZING = (
    "A state fixes what is trained. Create it with every parameter trainable, and drop the names "
    "that are frozen for now from the grads, as in docs/recipes.md."
)


class Originals:
    """Watches the models and optimizers that a state was made from, where `code` can reach them.

    Their weights and modes are not watched, since a hook may load a state into the model to use it.
    """

    def __init__(self, code: list[Any], state: Any) -> None:
        self._templates = [template_of(one) for one in states_in(state)]
        found = captured.held_by(code, (nn.Module, Optimizer, nn.Parameter), {})
        self._watched = [held for held in found if any(map(self._is_original, _params(held)))]
        self._before = list(map(_settings, self._watched))

    def _is_original(self, param: Tensor) -> bool:
        return any(template.is_original(param) for template in self._templates)

    def check(self, state: Any, who: str, run: context.Run) -> None:
        for one in states_in(state):
            if name := next((n for n, p in one.params.items() if p.requires_grad), None):
                run.warn_once(
                    f"{who} set requires_grad on state.params[{name!r}], which has no effect on "
                    f"training. {_FREEZING}",
                    topic="requires_grad",
                )
        templates = [template_of(one) for one in states_in(state)]
        now = list(map(_settings, self._watched))
        # A hook may well change them in order to make a new state from them.
        for held, old, new in zip(self._watched, self._before, now, strict=True):
            changed = [key for key in new if old.get(key) != new[key]]
            if changed and set(templates) <= set(self._templates):
                run.warn_once(
                    f"{who} changed {changed[0]} of your own {type(held).__name__}, which has no "
                    f"effect: the run trains the copy that TrainState.create made. "
                    + _remedy(changed[0])
                )
        self._templates, self._before = templates, now


def _remedy(what: str) -> str:
    if what.startswith("requires_grad"):
        return _FREEZING
    return "Return a changed state instead, from state.replace(...) or state.step_scheduler()."


def _params(held: Any) -> list[Tensor]:
    if isinstance(held, Optimizer):
        return [param for group in held.param_groups for param in group["params"]]
    return list(held.parameters()) if isinstance(held, nn.Module) else [held]


def _settings(held: Any) -> dict[str, Any]:
    if isinstance(held, nn.Parameter):
        return {"requires_grad": held.requires_grad}
    if isinstance(held, Optimizer):
        groups = enumerate(map(optim.hyperparameters, held.param_groups))
        return {f"{k!r} in group {n}": repr(v) for n, group in groups for k, v in group.items()}
    found: dict[str, Any] = {
        f"requires_grad of {name!r}": p.requires_grad for name, p in held.named_parameters()
    }
    for path, module in held.named_modules():
        for key, value in vars(module).items():
            if type(value) in (int, float):
                found[f"{path}.{key}".lstrip(".")] = repr(value)
    return found
