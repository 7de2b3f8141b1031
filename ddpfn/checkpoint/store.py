"""How all ranks together find, write and publish the checkpoints in a folder."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ddpfn.checkpoint import folder, frozen, logged
from ddpfn.checkpoint.contents import Contents
from ddpfn.checkpoint.files import Files
from ddpfn.checkpoint.record import Record
from ddpfn.core import context, walks
from ddpfn.core.settings import Checkpoints
from ddpfn.core.state import TrainState, in_mode
from ddpfn.util import dtensor


class Store:
    """One rank's hold on the folder, for one run."""

    def __init__(
        self, where: Checkpoints, run: context.Run, start: Any, data: dict[str, Any]
    ) -> None:
        self._where, self._run, self._world = where, run, run.world
        self._base = frozen.Base(start, run.world)
        self.contents = Contents(run, start, data, self._base)
        #: What pruning must leave: damaged checkpoints, and the last before the weights went bad.
        self._spared: list[Path] = []
        self._newest: Path | None = None

    def resume(self, start: Any, stack: contextlib.ExitStack) -> tuple[Any, Record] | None:
        """Lock the folder until `stack` closes, and load the newest sound checkpoint."""
        root, found = self._where.folder, None
        if self._world.rank == 0:
            with self._explaining_the_folder():
                root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(folder.locked(root))
                folder.discard_draft(root)
            found = folder.listed(root)
        problems: list[str] = []
        for checkpoint in self._patiently("listing the checkpoints", found)[0]:
            problem = None
            try:
                folder.verify(checkpoint, self._world.rank, self._world.size)
            except folder.Damaged as error:
                problem = str(error)
            problem = next(filter(None, self._patiently("verifying a checkpoint", problem)), None)
            if problem is None:
                for text in problems:
                    self._run.warn_once(f"with_checkpoints: {text}. Resuming from {checkpoint}.")
                self._newest = checkpoint
                return self.contents.load(checkpoint, start)
            problems.append(problem)
            self._spared.append(checkpoint)
        if problems:
            raise ValueError(
                f"with_checkpoints: no checkpoint is sound: {'; '.join(problems)}. Restore one. "
                "To start again, delete them or use another folder."
            )
        return None

    def prepare(self, logs: bool) -> None:
        """Fail now, and not at the first save, if some rank cannot write to the folder."""
        root, world = self._where.folder, self._world
        with self._explaining_the_folder():
            folder.draft(root).mkdir(parents=True, exist_ok=True)
            (folder.draft(root) / f"rank-{world.rank}").write_bytes(b"\0")
        self._patiently("trying the folder", None)
        if world.rank == 0:
            with self._explaining_the_folder():
                folder.check_shared(root, [f"rank-{rank}" for rank in range(world.size)])
                folder.discard_draft(root)
                if logs and self._newest is None:
                    logged.begin(root)
        if self._base.labels:
            self._patiently("clearing the folder", None)
            self._base.store(root, self._finish_base)

    def _finish_base(self, files: Files, texts: dict[str, bytes], target: Path) -> None:
        publish = functools.partial(folder.publish, target, version=folder.VERSION)
        self._finish(files, texts, "the frozen weights", publish)

    @contextlib.contextmanager
    def _explaining_the_folder(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise type(error)(
                f"with_checkpoints: cannot save in {self._where.folder}: {error}. Use a folder "
                "that can be written to. ddpfn.load_weights reads one that cannot."
            ) from error

    def _patiently(self, call: str, value: Any) -> list[Any]:
        self._run.wait_for_all()
        return self._world.gather_objects(call, value)

    def save(self, value: Any, record: Record, best: Any = None) -> None:
        """`best` is a best state that the end of the run has found, and that is not in memory."""
        world, root, contents = self._world, self._where.folder, self.contents
        contents.check_resumable(value)
        parts = {"state": value, "memory": record.memory}
        if best is not None:
            parts["best"] = walks.map_states(_weights_alone, best)
        if any(walks.template_of(one).has_modes for one in walks.states_in(value)):
            parts["evaluated"] = walks.map_states(_weights_alone, value)
        named = self._base.unchanged(parts)
        files = Files(folder.draft(root), world.rank, world.size, named)
        parts = walks.with_all_slots(parts, self._run.group, files.place)
        files.deal(parts, world)
        labels = sorted({stored.key for stored in named.values()})
        bookmarks = self._run.group.gather_objects("saving the streams", contents.bookmark(record))
        texts = contents.texts(parts, record, files, labels, bookmarks) if world.rank == 0 else {}
        has_nan, step = world.any("checking the weights", _has_nan(value)), record.position.step
        # A checkpoint that needs nothing of version 2 stays open to older releases.
        publish = functools.partial(self._publish, step, 2 if labels else 1, has_nan)
        self._finish(files, texts, f"step {step}", publish)

    def _finish(
        self,
        files: Files,
        texts: dict[str, bytes],
        what: str,
        publish: Callable[[dict[str, str]], object],
    ) -> None:
        """Write the rest of the draft, and have rank 0 `publish` it, given its checksums."""
        world, root = self._world, self._where.folder
        digests, problem = {}, None
        try:
            digests = files.finish(texts)
        except OSError as error:
            problem = str(error)
        outcomes = world.gather_objects("saving a checkpoint", (digests, problem))
        problem = next((problem for _, problem in outcomes if problem), None)
        if world.rank == 0:
            try:
                if problem is None:
                    publish({name: sha for part, _ in outcomes for name, sha in part.items()})
            except OSError as error:
                problem = str(error)
            folder.discard_draft(root)
        # It also keeps a quick rank from writing the next draft into this one.
        if problem := world.gather_objects("publishing a checkpoint", problem)[0]:
            raise OSError(
                f"with_checkpoints: could not save {what} in {root}: {problem}. Earlier "
                "checkpoints are intact, and a rerun resumes from the newest."
            )

    def _publish(self, step: int, version: int, has_nan: bool, digests: dict[str, str]) -> None:
        root, before = self._where.folder, self._newest
        self._newest = folder.path_of(root, step)
        folder.publish(self._newest, digests, version, replaces=before == self._newest)
        logged.saved(root)
        self._spared = [path for path in self._spared if path != self._newest]
        if has_nan and before is not None and self._run.first_time("weights with NaN"):
            self._spared.append(before)
            self._run.warn_once(
                f"with_checkpoints: the weights of step {step} hold NaN, so this run will not "
                f"prune {before.name}. To go back to it, delete the later checkpoints."
            )
        folder.prune(root, step, self._where.keep, self._spared)


def _weights_alone(state: TrainState) -> TrainState:
    return walks.evolved(in_mode(state, "eval"), opt_state=None)


def _has_nan(value: Any) -> bool:
    params = (param for one in walks.states_in(value) for param in one.params.values())
    return any(dtensor.local(param).isnan().any() for param in params)
