"""Whether a checkpoint belongs to the run that wants it, and if not, what differs."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ddpfn.checkpoint.codec import composite_class
from ddpfn.state import optim, walks
from ddpfn.state.state import TrainState
from ddpfn.util import tree


def _refuse(checkpoint: Path, difference: str) -> ValueError:
    return ValueError(
        f"with_checkpoints: {checkpoint} is from another run: {difference}. Undo that change, or "
        "use another folder. ddpfn.load_weights takes the weights alone."
    )


def models(start: Any) -> dict[str, Any]:
    """What a saved state does not show about itself."""
    states = walks.states_in(start)
    templates = [walks.template_of(one) for one in states]
    return {
        "list of state seeds": [one.seed for one in states],
        "list of models": [template.name for template in templates],
        "list of optimizers": [template.optimizer_names for template in templates],
        "list of schedulers": [template.schedulers for template in templates],
    }


def with_models_in(order: list[str], start: Any) -> Any:
    """A stand-in for `start` whose states come in the `order` of their paths."""
    found = walks.states_by_path(start)
    if order == list(found) or set(order) != found.keys():
        return start
    others = walks.map_states(lambda _: None, start)
    return [*(found[path] for path in order), others]


def groups(start: Any) -> dict[str, list[list[str]]]:
    """For each state's path, the names of the parameters in each of its optimizer's groups."""
    return {at: walks.template_of(one).groups() for at, one in walks.states_by_path(start).items()}


def same_groups(checkpoint: Path, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A group's learning rate and the scheduler's numbers for it are saved by its position."""
    for path, members in now.items():
        before = {name: n for n, names in enumerate(saved.get(path, ())) for name in names}
        for number, names in enumerate(members):
            if moved := [name for name in names if before.get(name, number) != number]:
                was = f"its optimizer has {moved[0]!r} in group {before[moved[0]]}"
                raise _refuse(checkpoint, f"{was}, not in group {number}")


def same_base(checkpoint: Path, differing: list[str]) -> None:
    if differing:
        raise _refuse(
            checkpoint,
            f"it was trained on another base model, whose frozen {differing[0]!r} differs in its "
            "values or its dtype",
        )


def outline(value: Any) -> dict[str, Any]:
    """By path, the dtype and shape of what a resume expects to find again."""
    found: dict[str, Any] = {}
    for path, leaf in tree.leaves(value, "state"):
        if isinstance(leaf, TrainState):
            found[path] = "a TrainState"
            found |= {at: str(t.dtype) for at, t in tree.leaves(leaf.buffers, path)}
            tensors = dict(tree.leaves(leaf.params, path))
        else:
            tensors = {path: leaf} if isinstance(leaf, Tensor) and leaf.numel() else {}
        found |= {at: f"{t.dtype} of shape {tuple(t.shape)}" for at, t in tensors.items()}
    return found


def buffer_shapes(value: Any) -> set[tuple[str, tuple[int, ...]]]:
    buffers = (pair for state in walks.states_in(value) for pair in state.buffers.items())
    return {(name, tuple(buffer.shape)) for name, buffer in buffers}


def reshaped_in(data: Any, saved: Mapping[str, Tensor], now: Mapping[str, Tensor]) -> set[str]:
    """The buffers that differ in shape only because the saved run's forward has changed it."""
    first = {(name, tuple(shape)) for name, shape in data.get("first_shapes", ())}

    def is_as_it_began(name: str) -> bool:
        # Versions 1 and 2 do not say. A placeholder has one value or none.
        known = "first_shapes" in data
        return (name, tuple(now[name].shape)) in first if known else now[name].numel() <= 1

    differing = (name for name in saved if name in now and saved[name].shape != now[name].shape)
    return set(filter(is_as_it_began, differing))


def departure(start: Mapping[str, Any], value: Any) -> str | None:
    """How `value` differs from the `outline` of the starting state. Losing a model is an error."""
    now = outline(value)
    for path, was in start.items():
        if path not in now and (was == "a TrainState" or start.keys().isdisjoint(now)):
            raise TypeError(
                f"with_checkpoints: {path} was {was} and is now gone, so nothing was saved. A step "
                "must return (state, metrics), with a state like the one that it was given."
            )
    for path, was in start.items():
        if now.get(path) != was:
            return f"{path} was {was} and is now {now.get(path, 'gone')}"
    return None


def identities(
    checkpoint: Path, saved: Mapping[str, Any], now: Mapping[str, Any], batch: int
) -> None:
    for name, value in saved.items():
        # Between epochs, data that shards itself can be dealt out anew.
        if now.get(name) != value and not (name == "world size" and batch == 0):
            why = ", and with_batches can change it only between epochs" * (name == "world size")
            raise _refuse(checkpoint, f"its {name} is {value!r}, not {now.get(name)!r}{why}")


def difference(
    saved: Mapping[str, Tensor],
    now: Mapping[str, Tensor],
    reshaped: Container[str] = (),
    dtypes: bool = True,
) -> str | None:
    if extra := saved.keys() - now.keys():
        return f"it has {min(extra)!r}, which the model lacks"
    if missing := now.keys() - saved.keys():
        return f"it lacks the model's {min(missing)!r}"
    for name, tensor in now.items():
        if saved[name].shape != tensor.shape and name not in reshaped:
            return f"its {name!r} has shape {tuple(saved[name].shape)}, not {tuple(tensor.shape)}"
        was, is_now = (composite_class(one) or "plain tensor" for one in (saved[name], tensor))
        if was.rpartition(":")[2] != is_now.rpartition(":")[2]:  # A library may move a class.
            return f"its {name!r} is a {was}, not a {is_now}"
        # A composite tensor cannot be cast.
        if (dtypes or composite_class(tensor)) and saved[name].dtype != tensor.dtype:
            return f"its {name!r} is {saved[name].dtype}, not {tensor.dtype}"
    return None


def fitted(checkpoint: Path, data: Any, saved: Any, start: Any) -> Any:
    """`saved`, checked against the starting state and with the same memory layouts."""
    if isinstance(start, TrainState) and isinstance(saved, TrainState):
        problem = difference(saved.params, start.params)
        reshaped = reshaped_in(data, saved.buffers, start.buffers)
        if problem := problem or difference(saved.buffers, start.buffers, reshaped):
            raise _refuse(checkpoint, problem)
        counts = [len((one.opt_state or {}).get("groups", ())) for one in (saved, start)]
        if counts[0] != counts[1]:
            raise _refuse(checkpoint, "its optimizer has {} groups, not {}".format(*counts))
        params, buffers = (
            {name: optim.laid_out_like(tensor, theirs[name]) for name, tensor in ours.items()}
            for ours, theirs in ((start.params, saved.params), (start.buffers, saved.buffers))
        )
        return walks.evolved(saved, params=params, buffers=buffers)
    if isinstance(start, Tensor) and isinstance(saved, Tensor):
        # An empty tensor is how a list that grows begins.
        if start.numel() and (problem := difference({"state": saved}, {"state": start})):
            raise _refuse(checkpoint, problem.replace("its 'state'", "a tensor of its state"))
        return optim.laid_out_like(start, saved).requires_grad_(start.requires_grad)
    ours, theirs = dict(tree.children(start) or ()), tree.children(saved)
    known = dict(theirs or ())
    for key, child in ours.items():
        if key not in known and (isinstance(child, Tensor) or walks.states_in(child)):
            raise _refuse(checkpoint, f"its state lacks {key!r}")
    if theirs is None:
        if isinstance(start, TrainState):
            raise _refuse(checkpoint, f"its state is a {type(saved).__name__}, not a TrainState")
        return saved
    pairs = [(key, fitted(checkpoint, data, child, ours.get(key))) for key, child in theirs]
    return tree.rebuild(saved, pairs)
