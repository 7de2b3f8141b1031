"""A mark in the checkpoint folder says which rows the logs have had, so that none comes twice."""

import contextlib
import os
import sys
from pathlib import Path

_MARK = ".ddpfn-logged"
_NEWEST = ".ddpfn-newest"
# Its name has no leading dot, so that `rm -r folder/*` deletes it.
_NOT_YET_SAVED = "not-yet-saved"
#: In place of a number of sinks: all of them.
ALL = sys.maxsize


def begin(folder: Path) -> None:
    """For a run from step 0. The mark holds only if the last attempt ended before it saved."""
    if not (folder / _NOT_YET_SAVED).exists():
        (folder / _MARK).unlink(missing_ok=True)
        (folder / _NOT_YET_SAVED).touch()
    (folder / _NEWEST).unlink(missing_ok=True)


def saved(folder: Path, step: int | None) -> None:
    """`step` is None for a run without logs."""
    if step is not None:
        _write(folder / _NEWEST, b"%20d" % step)
    (folder / _NOT_YET_SAVED).unlink(missing_ok=True)


def resume(folder: Path, newest: int, logged_to: int) -> None:
    """If the user has deleted checkpoints in order to go back, those steps are logged again.

    Args:
        newest: The step of the newest checkpoint that is there now, sound or not.
        logged_to: The last step whose row is complete in the checkpoint that the run resumes from.
    """
    with contextlib.suppress(FileNotFoundError, ValueError):
        if int((folder / _NEWEST).read_bytes()) > newest and (mark := read(folder)):
            write(folder, *min(mark, (logged_to, ALL)))
    saved(folder, newest)


def read(folder: Path) -> tuple[int, int] | None:
    """The last row's step, and how many sinks have had that row. None if the mark is damaged."""
    try:
        step, *sinks = map(int, (folder / _MARK).read_bytes().split())
    except FileNotFoundError:
        return 0, ALL
    except ValueError:
        return None
    return step, sinks[0] if sinks else ALL


def write(folder: Path, step: int, sinks: int) -> None:
    _write(folder / _MARK, (b"%20d" % step) + (b"%20d" % sinks if sinks != ALL else b" " * 20))


def _write(path: Path, data: bytes) -> None:
    """In place and at a fixed length, so that neither a kill nor a full disk can empty it."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.write(fd, data)
    finally:
        os.close(fd)
