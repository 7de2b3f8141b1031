"""A folder of checkpoints on disk: each is complete and verified, or is not used."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

FORMAT, VERSION = "ddpfn checkpoint", 1
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d{8,})")
_OWN_FILE = re.compile(r"manifest\.json|state\.json|history\.jsonl|tensors-\d+\.safetensors")
_DRAFT = ".ddpfn-draft"
_PATIENCE = 5  # Seconds that the ranks of a killed run may take to go.
_held: set[Path] = set()


class Damaged(ValueError):
    pass


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def listed(folder: Path) -> list[Path]:
    """The checkpoints, newest first, whether sound or not."""
    found = [
        path
        for path in folder.iterdir()
        if _NAME.fullmatch(path.name)
        and path.is_dir()
        and any(_OWN_FILE.fullmatch(file.name) for file in path.iterdir())
    ]
    return sorted(found, key=step_of, reverse=True)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out. The kernel drops the lock however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    key = folder.resolve()
    busy = RuntimeError(
        f"with_checkpoints: another run is using {folder}. Wait for it, or use another folder."
    )
    if key in _held:  # This kind of lock does not keep out the process that holds it.
        raise busy
    with (folder / ".ddpfn-lock").open("a") as file:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise busy from None
                time.sleep(0.05)
        _held.add(key)
        try:
            discard_draft(folder)
            yield
        finally:
            _held.discard(key)


def draft(folder: Path) -> Path:
    return folder / _DRAFT


def discard_draft(folder: Path) -> None:
    shutil.rmtree(draft(folder), ignore_errors=True)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def publish(folder: Path, step: int, files: Mapping[str, str]) -> None:
    """Turn the draft, whose `files` are on disk, into a checkpoint with one rename."""
    source, target = draft(folder), folder / f"step-{step:08}"
    if missing := [name for name in files if not (source / name).exists()]:
        raise FileNotFoundError(
            f"rank 0 cannot see {missing[0]}. The folder must be on a file system that all "
            "machines share"
        )
    manifest = {"format": FORMAT, "version": VERSION, "files": dict(sorted(files.items()))}
    (source / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    sync(source / MANIFEST)
    sync(source)
    if target.exists():  # It was found damaged, or is not ours.
        target.rename(folder / f"set-aside-{target.name}-{time.time_ns()}")
    source.rename(target)
    sync(folder)


def prune(folder: Path, step: int, keep: int, spared: list[Path]) -> None:
    older = [path for path in listed(folder) if step_of(path) <= step and path not in spared]
    for path in older[keep:]:
        own = [file for file in path.iterdir() if _OWN_FILE.fullmatch(file.name)]
        if len(own) == len(os.listdir(path)) and not path.is_symlink():
            path.rename(draft(folder))  # So that a kill leaves no half of it among the others.
            discard_draft(folder)
        else:  # Someone keeps a file of their own in it.
            for file in own:
                file.unlink()


def verify(checkpoint: Path, part: int = 0, parts: int = 1) -> None:
    """Check one of `parts` shares of the files against the manifest."""
    name = MANIFEST
    try:
        manifest = json.loads((checkpoint / name).read_bytes())
        if manifest["format"] == FORMAT and manifest["version"] > VERSION:
            raise RuntimeError(
                f"{checkpoint} has format version {manifest['version']}, and this ddpfn reads up "
                f"to {VERSION}. Upgrade ddpfn."
            )
        files = sorted(manifest["files"].items())
        if not {"state.json", "history.jsonl"} <= manifest["files"].keys():
            raise ValueError("it does not list every file")
        for name, expected in files[part::parts]:
            if not _OWN_FILE.fullmatch(name) or digest(checkpoint / name) != expected:
                raise ValueError("its checksum does not match the manifest")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise Damaged(f"{checkpoint / name} is damaged: {reason}") from error
