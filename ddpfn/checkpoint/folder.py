"""A folder of checkpoints on disk: each is complete and verified, or is not used."""

import contextlib
import errno
import hashlib
import io
import json
import os
import re
import shutil
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

FORMAT, VERSION = "ddpfn checkpoint", 3
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d{8,})")
_OWN_FILE = re.compile(r"manifest\.json|state\.json|history\.jsonl|tensors-\d+\.safetensors")
_TENSOR_FILE = re.compile(rb'\{"tensor": \["(tensors-\d+\.safetensors)"')
#: The limit on a manifest, which is room for 150,000 files.
_MOST_BYTES = 16 << 20
#: How a file system says that it lacks a call. 524 is the kernel's ENOTSUPP, from Lustre and Cray.
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, 524}
_DRAFT, _REPLACED = ".ddpfn-draft", "being-replaced-"
_PATIENCE = 5  # Seconds that the ranks of a killed run may take to go.
_locks: set[IO[bytes]] = set()


class Damaged(ValueError):
    pass


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08}"


def listed(folder: Path) -> list[Path]:
    """The checkpoints, newest first, whether sound, damaged or emptied."""
    found = [path for path in folder.iterdir() if _NAME.fullmatch(path.name) and not path.is_file()]
    return sorted(found, key=step_of, reverse=True)


@contextlib.contextmanager
def if_supported(otherwise: Callable[[OSError], object] = lambda _: None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        otherwise(error)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The kernel drops the lock however the process ends."""

    def warn(error: OSError) -> None:
        warnings.warn(
            f"with_checkpoints: {folder} cannot be locked ({error}), so the run goes on without a "
            "lock. Start no second run on that folder.",
            stacklevel=1,
        )

    with (folder / ".ddpfn-lock").open("ab") as file:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                with if_supported(warn):
                    _lock(file)
                break
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise RuntimeError(
                        f"with_checkpoints: another run is using {folder}. Wait for it, or use "
                        "another folder."
                    ) from None
                time.sleep(0.05)
        _locks.add(file)
        try:
            yield
        finally:
            _locks.discard(file)


def _lock(file: IO[bytes]) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not lockf, whose lock ends when any code in the process closes the file, as a copy does.
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _close_locks() -> None:
    """A forked child, such as a loader worker, would hold the lock for as long as it lived."""
    while _locks:
        _locks.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_locks)


def draft(folder: Path) -> Path:
    return folder / _DRAFT


def discard_draft(folder: Path) -> None:
    shutil.rmtree(draft(folder), ignore_errors=True)
    if draft(folder).exists():  # It cannot be deleted, and would block every save.
        _set_aside(draft(folder))


def _set_aside(path: Path, name: str = "") -> Path:
    return path.rename(path.with_name(f"set-aside-{name or path.name}-{time.time_ns()}"))


def digest(file: io.BufferedReader) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    # Windows cannot open a folder, and flushes a file only for a writer.
    if (windows := sys.platform == "win32") and path.is_dir():
        return
    fd = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        with if_supported():
            os.fsync(fd)
    finally:
        os.close(fd)


def check_shared(folder: Path, names: list[str]) -> None:
    if missing := [name for name in names if not (draft(folder) / name).exists()]:
        raise FileNotFoundError(
            f"rank 0 cannot see {missing[0]}. The folder must be on a file system that all "
            "machines share"
        )


def publish(target: Path, files: Mapping[str, str], replaces: bool = False) -> None:
    """Turn the draft, whose `files` are on disk, into a checkpoint with one rename.

    With `replaces`, a checkpoint of this step is the run's own, and need not be kept.
    """
    source = draft(folder := target.parent)
    check_shared(folder, list(files))
    manifest = {"format": FORMAT, "version": VERSION, "files": dict(sorted(files.items()))}
    (source / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    sync(source / MANIFEST)
    sync(source)
    if os.path.lexists(target) and replaces:
        target.rename(folder / f"{_REPLACED}{target.name}")
    elif os.path.lexists(target):
        _set_aside(target)
    source.rename(target)
    sync(folder)
    finish_replacements(folder)


def finish_replacements(folder: Path) -> None:
    """Delete a checkpoint that was replaced, or put it back if a kill came between the renames."""
    for old in list(folder.glob(f"{_REPLACED}*")):
        if not os.path.lexists(target := folder / old.name.removeprefix(_REPLACED)):
            old.rename(target)
        elif _may_delete(aside := _set_aside(old, target.name)):
            _delete(aside)


def prune(folder: Path, step: int, keep: int, spared: list[Path]) -> None:
    older = [path for path in listed(folder) if step_of(path) <= step and path not in spared]
    for path in list(filter(_may_delete, older))[keep:]:
        _delete(path)


def _own_files(checkpoint: Path) -> list[Path]:
    return [file for file in checkpoint.iterdir() if _OWN_FILE.fullmatch(file.name)]


def _may_delete(checkpoint: Path) -> bool:
    """Write protection is how a user keeps a checkpoint, so it counts for root too."""
    own = _own_files(checkpoint) if os.access(checkpoint, os.R_OK | os.W_OK | os.X_OK) else []
    return bool(own) and all(path.stat().st_mode & stat.S_IWUSR for path in (checkpoint, *own))


def _delete(checkpoint: Path) -> None:
    own = _own_files(checkpoint)
    if len(own) == len(os.listdir(checkpoint)) and not checkpoint.is_symlink():
        # The rename comes first, so that a kill leaves no half of it among the others.
        checkpoint.rename(draft(checkpoint.parent))
        discard_draft(checkpoint.parent)
    else:  # Someone keeps a file of their own in it.
        for file in own:
            file.unlink()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        raise Damaged(f"{path} is damaged: it is missing") from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged: {error}") from error


def listing(checkpoint: Path) -> dict[str, str]:
    """The manifest's checksum for each file, by name."""
    with _reading(path := checkpoint / MANIFEST):
        if (size := path.stat().st_size) > _MOST_BYTES:
            raise ValueError(f"it has {size:,} bytes, and the limit is {_MOST_BYTES:,}")
        manifest = json.loads(path.read_bytes())
        if manifest["format"] == FORMAT and manifest["version"] > VERSION:
            raise RuntimeError(
                f"{checkpoint} has format version {manifest['version']}, and this ddpfn reads up "
                f"to {VERSION}. Upgrade ddpfn."
            )
        if not {"state.json", "history.jsonl"} <= manifest["files"].keys():
            raise ValueError("it does not list every file")
        if not all(map(_OWN_FILE.fullmatch, manifest["files"])):
            raise ValueError("it lists what is not a file of a checkpoint")
    return manifest["files"]


def verify(checkpoint: Path, part: int = 0, parts: int = 1) -> None:
    """Check every `parts`-th file against the manifest."""
    digests = listing(checkpoint)
    with contextlib.ExitStack() as stack:
        files = {}  # All are opened first, since a live run may prune them at any moment.
        for name in sorted(digests)[part::parts]:
            with _reading(checkpoint / name):
                files[name] = stack.enter_context((checkpoint / name).open("rb"))
        for name, file in files.items():
            if digest(file) != digests[name]:
                raise Damaged(
                    f"{checkpoint / name} is damaged: its checksum does not match the manifest"
                )
        if state := files.get("state.json"):
            state.seek(0)
            needed = set(map(bytes.decode, _TENSOR_FILE.findall(state.read())))
            if unlisted := needed - digests.keys():
                raise Damaged(f"{checkpoint / MANIFEST} is damaged: it omits {min(unlisted)}")
