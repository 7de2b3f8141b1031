"""Carry an exception or a warning to another process as its own type, or else as text."""

import contextlib
import itertools
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ddpfn.util import pickling


class SplitError(RuntimeError):
    """The run cannot give the answer that one process gives, so it has stopped."""


class SplitWarning(UserWarning):
    """Some steps may depend on how their batch was split, and ddpfn could not tell or undo that.

    To make it an error on every rank, use `warnings.simplefilter("error", ddpfn.SplitWarning)`.
    """


class Drift(RuntimeError):
    """Ranks hold different states."""


class Packed(NamedTuple):
    #: Its pickles, the most faithful first.
    forms: list[bytes]
    summary: str

    @classmethod
    def of(cls, error: BaseException, *, by_name: bool = False) -> "Packed":
        """`by_name` is for a forked child, whose parent has the very classes that it has."""
        forms = []
        makers: list[Callable[[], Any]] = [
            lambda: error,
            lambda: _Bare(error, error.args),
            lambda: _Bare(error, (str(error),)),
        ]
        picklers: list[Callable[[Any], bytes]] = [pickle.dumps] if by_name else []
        for make, dumps in itertools.product(makers, [*picklers, pickling.dumps]):
            with contextlib.suppress(Exception):
                forms.append(dumps(make()))
        return cls(forms, summary(error))

    def unpacked(self, otherwise: type[Exception]) -> Any:
        for form in self.forms:
            with contextlib.suppress(Exception):
                if summary(found := pickle.loads(form)) == self.summary or form is self.forms[-1]:
                    return found
        return otherwise(self.summary)


def summary(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], held: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(held)
    return error


class _Bare:
    """Pickles as an exception whose `__init__` is not called, since it may want other arguments."""

    def __init__(self, error: BaseException, args: tuple[Any, ...]) -> None:
        held = {key: value for key, value in vars(error).items() if pickling.pickles(value)}
        self._parts = (type(error), args, held)

    def __reduce__(self) -> Any:
        return _rebuild, self._parts


def is_out_of_memory(error: BaseException) -> bool:
    """A device's libraries allocate too, and torch passes their failures on as plain errors."""
    words = "out of memory", "_STATUS_ALLOC_FAILED"
    is_named = isinstance(error, RuntimeError) and any(one in str(error) for one in words)
    return is_named or isinstance(error, torch.OutOfMemoryError)
