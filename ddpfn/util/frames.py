"""Tell the user's frames from ddpfn's, without naming any module that might move."""

import contextlib
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_PLUMBING = (f"{Path(torch.__file__).parent}{os.sep}", contextlib.__file__, threading.__file__)
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_entries: set[CodeType] = set()


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_library(file: str) -> bool:
    """Whether it is a file of ddpfn's or torch's, which only pass a user's calls along."""
    return file.startswith((_PACKAGE, *_PLUMBING))


def is_installed(file: str) -> bool:
    return is_library(file) or file.startswith(_STANDARD) or f"-packages{os.sep}" in file


def is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or bool(file and not is_installed(file))


def entry(fn: F) -> F:
    """Mark where a rank's work begins. The frames outside it are left out of messages."""
    _entries.add(fn.__code__)
    return fn


def innermost_user_line() -> str:
    """As ` at file:line`, or nothing if this thread's work is all in ddpfn and torch."""
    for frame, line in traceback.walk_stack(None):
        if frame.f_code in _entries:
            break
        if not is_library(frame.f_code.co_filename):
            return f" at {frame.f_code.co_filename}:{line}"
    return ""


def from_entry(stack: traceback.StackSummary) -> str:
    """The text of a stack, from where the rank's work begins."""
    marked = {(code.co_filename, code.co_name) for code in _entries}
    starts = [n for n, frame in enumerate(stack) if (frame.filename, frame.name) in marked]
    return "".join(traceback.format_list(stack[max(starts, default=0) :]))
