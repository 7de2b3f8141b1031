"""A folder of checkpoints on disk: each is complete and verified, or is not used."""

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

FORMAT, VERSION = "ddpfn checkpoint", 2
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d{8,})")
_OWN_FILE = re.compile(r"manifest\.json|state\.json|history\.jsonl|tensors-\d+\.safetensors")
_DRAFT = ".ddpfn-draft"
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
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The kernel drops the lock however the process ends."""
    with (folder / ".ddpfn-lock").open("ab") as file:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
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


def _set_aside(path: Path) -> Path:
    return path.rename(path.with_name(f"set-aside-{path.name}-{time.time_ns()}"))


def digest(file: io.BufferedReader) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    # Windows cannot open a folder, and flushes a file only for a writer.
    if (windows := sys.platform == "win32") and path.is_dir():
        return
    fd = os.open(path, os.O_RDWR if windows else os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def check_shared(folder: Path, names: list[str]) -> None:
    if missing := [name for name in names if not (draft(folder) / name).exists()]:
        raise FileNotFoundError(
            f"rank 0 cannot see {missing[0]}. The folder must be on a file system that all "
            "machines share"
        )


def publish(target: Path, files: Mapping[str, str], version: int, replaces: bool = False) -> None:
    """Turn the draft, whose `files` are on disk, into a checkpoint with one rename.

    With `replaces`, a checkpoint of this step is the run's own, and need not be kept.
    """
    source = draft(folder := target.parent)
    check_shared(folder, list(files))
    manifest = {"format": FORMAT, "version": version, "files": dict(sorted(files.items()))}
    (source / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    sync(source / MANIFEST)
    sync(source)
    aside = _set_aside(target) if os.path.lexists(target) else None
    source.rename(target)
    sync(folder)
    if aside is not None and replaces and _may_delete(aside):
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


def verify(checkpoint: Path, part: int = 0, parts: int = 1) -> None:
    """Check every `parts`-th file against the manifest."""
    name = MANIFEST
    try:
        manifest = json.loads((checkpoint / name).read_bytes())
        if manifest["format"] == FORMAT and manifest["version"] > VERSION:
            raise RuntimeError(
                f"{checkpoint} has format version {manifest['version']}, and this ddpfn reads up "
                f"to {VERSION}. Upgrade ddpfn."
            )
        if not {"state.json", "history.jsonl"} <= manifest["files"].keys():
            raise ValueError("it does not list every file")
        with contextlib.ExitStack() as stack:
            files = {}  # All are opened first, since a live run may prune them at any moment.
            for name in sorted(manifest["files"])[part::parts]:
                if not _OWN_FILE.fullmatch(name):
                    raise ValueError("it is not a file of a checkpoint")
                files[name] = stack.enter_context((checkpoint / name).open("rb"))
            for name, file in files.items():
                if digest(file) != manifest["files"][name]:
                    raise ValueError("its checksum does not match the manifest")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise Damaged(f"{checkpoint / name} is damaged: {reason}") from error
