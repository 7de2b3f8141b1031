"""Open a checkpoint without a run."""

import os
import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from ddpfn.checkpoint import compatibility, folder, frozen
from ddpfn.checkpoint.codec import Codec, Stored
from ddpfn.checkpoint.files import opened
from ddpfn.core.hook import BEST
from ddpfn.state import state
from ddpfn.state.copying import tensors_of
from ddpfn.util import arguments, subclasses, torch_private, tree, unread

M = TypeVar("M", bound=nn.Module)


def load_weights(
    path: str | os.PathLike[str], model: M, *, key: Any = None, best: bool = False
) -> M:
    """Load a checkpoint's parameters and buffers into a plain model, and return the model.

    Args:
        path: One checkpoint, or the folder of a run, whose newest sound checkpoint is used.
        model: A module with the same names and shapes. It keeps its dtype and device.
        key: Which model, if the state was a dict or list of several.
        best: Load the state that `with_best_state` kept.
    """
    checkpoint, data, from_files = _newest(arguments.path("load_weights", path))

    def get(file: str, key: str) -> Any:
        return Stored(file, key) if file == frozen.FILE else from_files(file, key)

    targets = tensors_of(model)
    codec = Codec(targets)  # A quantised weight may hold its settings in classes of its own.
    with torch.no_grad():
        if not arguments.flag("load_weights", "best", best):
            saved = codec.decode(data.get("evaluated", data["state"]), get)
        elif "best" in data:
            saved = codec.decode(data["best"], get)
        else:
            saved = codec.decode(data["memory"], get).get(BEST, {}).get("state")
            if saved is None:
                raise ValueError(
                    f"load_weights: {checkpoint} has no best state. A run keeps one only with "
                    "with_best_state."
                )
        models = {k: child for k, child in tree.children(saved) or () if _is_model(child)}
        fields = saved if _is_model(saved) else models.get(key)
        if key is None and len(models) == 1:
            (fields,) = models.values()
        if fields is None:
            what = f"the models {list(models)}. Choose one with key=" if models else "no such model"
            raise ValueError(f"load_weights: {checkpoint} has {what}.")
        weights = fields["params"] | fields["buffers"]
        weights |= _frozen(checkpoint, data, weights, targets)
        reshaped = compatibility.reshaped_in(data, fields["buffers"], targets)
        if problem := compatibility.difference(weights, targets, reshaped, dtypes=False):
            raise ValueError(f"load_weights: {checkpoint} is of another model: {problem}.")
        for name, target in targets.items():
            if target.is_meta:
                raise ValueError(
                    f"load_weights: {name!r} is on the meta device, which holds no values. Call "
                    'model.to_empty(device="cpu") first.'
                )
            values = unread.read(weights[name])
            if torch_private.is_composite(values):
                subclasses.point(target, unread.copy(values, target.device))
            else:
                (target.resize_(values.shape) if name in reshaped else target).copy_(values)
    return model


def _frozen(checkpoint: Path, data: Any, weights: Any, targets: Any) -> dict[str, Any]:
    """The tensors that the checkpoint only names. The model may have them already."""
    labels = {name: one.key for name, one in weights.items() if isinstance(one, Stored)}
    held = {n: t for n, t in targets.items() if n in labels and frozen.label(n, t) == labels[n]}
    if not (lacking := labels.keys() - held.keys()):
        return held
    try:
        stored = frozen.stored(checkpoint, data, Codec(targets))
    except folder.Damaged as error:
        raise ValueError(
            f"load_weights: {checkpoint} holds only what was trained, and the model has another "
            f"{min(lacking)!r}. Pass the same base model, or restore its copy: {error}."
        ) from error
    return held | {name: stored[labels[name]] for name in lacking}


def _is_model(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() == set(state.FIELDS)


def _candidates(path: Path) -> list[Path]:
    return [path] if (path / folder.MANIFEST).exists() else folder.listed(path)


def _newest(path: Path) -> tuple[Path, Any, Any]:
    """Open the newest sound checkpoint, in a folder that a live run may be pruning."""
    found, problems = _candidates(path), list[Exception]()
    while len(problems) < len(found):
        checkpoint = found[len(problems)]
        try:
            try:
                data, get = opened(checkpoint)
            finally:  # If the files would not open, this says what is wrong with them.
                folder.verify(checkpoint)
        except folder.Damaged as error:
            now = _candidates(path)
            found, problems = now, [*problems, error] if now == found else []
            continue
        for problem in problems:
            warnings.warn(f"load_weights: {problem}. Trying the one before it.", stacklevel=3)
        return checkpoint, data, get
    if problems:
        raise problems[0]
    raise FileNotFoundError(f"load_weights: there is no checkpoint in {path}.")
