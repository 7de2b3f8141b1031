"""Keep the classes and attributes of a model's tensors through pickle, or say that one is lost."""

import pickle
import pkgutil
import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ddpfn.state.copying import tensors_of
from ddpfn.util import subclasses

#: A tensor, the name of its class, and its attributes.
Marking = tuple[Tensor, str, dict[str, Any]]


def noted(model: nn.Module) -> list[Marking]:
    """What to pickle beside the model. A class goes by a name, which can always be stored.

    Pickle turns a subclass of Parameter into a plain one, and drops all of a tensor's attributes if
    one leads back to it.
    """
    found = []
    for tensor in tensors_of(model).values():
        kind = type(tensor)
        attributes = dict(vars(tensor)) if kind.__getstate__ is object.__getstate__ else {}
        if attributes or kind not in (Tensor, nn.Parameter):
            found.append((tensor, subclasses.name_of(kind), attributes))
    return found


def restore(markings: Iterable[Marking]) -> None:
    for tensor, kind, attributes in markings:
        vars(tensor).update(attributes)
        if type(tensor) is nn.Parameter:  # What is sent to a rank arrives with its class.
            try:
                tensor.__class__ = pkgutil.resolve_name(kind)
            except (ImportError, AttributeError, ValueError):
                warnings.warn(
                    f"A parameter of this TrainState was of the class {kind}, which cannot be "
                    "imported, so it is now a plain Parameter. If the class matters, define it at "
                    "the top of a module that can be imported.",
                    stacklevel=2,
                )


def drop_what_cannot_be_stored(model: nn.Module) -> None:
    """Make such buffers plain, so that what they carry never keeps a state from being saved."""
    for name, buffer in model.named_buffers():
        try:
            pickle.dumps((type(buffer), vars(buffer)))
        except Exception as error:
            warnings.warn(
                f"TrainState.create: the buffer {name!r} loses its class and attributes, since "
                f"they cannot be pickled ({error}). If the model needs them, define the class at "
                "the top of a module, and keep such an attribute outside the buffer.",
                stacklevel=4,
            )
            buffer.__class__ = Tensor
            vars(buffer).clear()
