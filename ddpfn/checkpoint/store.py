"""How all ranks together find, write and publish the checkpoints in a folder."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddpfn.checkpoint import folder, frozen, health, logged
from ddpfn.checkpoint.codec import Unsavable
from ddpfn.checkpoint.contents import Contents
from ddpfn.checkpoint.files import Files, bytes_in
from ddpfn.checkpoint.health import Health
from ddpfn.checkpoint.record import Record
from ddpfn.checkpoint.writing import Writing
from ddpfn.core import context
from ddpfn.core.settings import Settings
from ddpfn.state import walks
from ddpfn.state.state import TrainState, in_mode
from ddpfn.util import allocator

#: A smaller checkpoint is written at once, which takes hardly longer than copying it.
_LARGE = 16 << 20


class Store:
    """One rank's hold on the folder, for one run."""

    def __init__(
        self, settings: Settings, run: context.Run, start: Any, data: dict[str, Any]
    ) -> None:
        assert settings.checkpoints is not None
        self._where, self._run, self._world = settings.checkpoints, run, run.world
        self._logs = settings.logging is not None
        self._base = frozen.Base(start, run.world)
        self.contents = Contents(run, self._where.folder, start, data, self._base)
        #: The checkpoint that a rerun would resume from.
        self.newest: Path | None = None
        self.consent = self._where.folder / "accept-other-data"
        self._damaged: list[Path] = []
        self._health: dict[Path, Health] = {}
        #: The save that is being written, with its folder.
        self._pending: tuple[Writing, Path] | None = None
        self._saves = 0

    def resume(self, start: Any, stack: contextlib.ExitStack) -> tuple[Any, Record] | None:
        """Lock the folder until `stack` closes, and load the newest sound checkpoint."""
        root, found = self._where.folder, None
        if self._world.rank == 0:
            with self._explaining_the_folder():
                root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(folder.locked(root))
                folder.discard_draft(root)
                folder.finish_replacements(root)
            found = folder.listed(root)
        stack.push(self._outlast_the_last_save)
        problems: list[str] = []
        for checkpoint in self._patiently("listing the checkpoints", found)[0]:
            if (problem := self._damage_in(checkpoint)) is None:
                for text in problems:
                    self._run.warn_once(f"with_checkpoints: {text}. Resuming from {checkpoint}.")
                self.newest = checkpoint
                state, record = self.contents.load(checkpoint, start)
                if found and self._logs:
                    complete = record.position.step - (record.owed is not None)
                    logged.resume(root, folder.step_of(found[0]), complete)
                return state, record
            problems.append(problem)
            self._damaged.append(checkpoint)
        if problems:
            raise ValueError(
                f"with_checkpoints: no checkpoint is sound: {'; '.join(problems)}. Restore one. "
                "To start again, delete them or use another folder."
            )
        return None

    def _damage_in(self, checkpoint: Path) -> str | None:
        problem = None
        try:
            folder.verify(checkpoint, self._world.rank, self._world.size)
        except folder.Damaged as error:
            problem = str(error)
        return next(filter(None, self._patiently("verifying a checkpoint", problem)), None)

    def takes_consent_to_other_data(self) -> bool:
        """Whether the user has given it. It holds for one resume. A collective."""
        if given := self._world.rank == 0 and self.consent.exists():
            self.consent.unlink()
        return self._world.any("looking for consent", given)

    def prepare(self, will_save: bool) -> None:
        if will_save:
            self._try_the_folder()
        if self._base.labels:
            self._store_the_base(will_save)
        self._base.let_go()

    def _try_the_folder(self) -> None:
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
                if self._logs and self.newest is None:
                    logged.begin(root)

    def _store_the_base(self, will_save: bool) -> None:
        place = self._where.folder / self._base.folder
        if not any(self._patiently("looking for the frozen weights", place.exists())):
            wanted = will_save
        elif wanted := bool(problem := self._damage_in(place)):
            self._run.warn_once(f"with_checkpoints: {problem}. It is written again.")
        if wanted:
            self._base.store(self._where.folder, self._finish_base)

    def _finish_base(self, files: Files, texts: dict[str, bytes], target: Path) -> None:
        publish = functools.partial(folder.publish, target)
        writing = Writing(files, texts, publish, self._where.folder, self._world)
        self._finish(writing, "the frozen weights")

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

    def save(self, value: Any, record: Record, best: Any = None, is_routine: bool = False) -> None:
        """A large save that `is_routine` returns once it has a copy, and is written meanwhile.

        `best` is a best state that the end of the run has found, and that is not in memory.
        """
        self.finish()
        world, root, contents = self._world, self._where.folder, self.contents
        contents.check_resumable(value)
        parts = {"state": value, "memory": record.memory}
        if best is not None:
            parts["best"] = walks.map_states(_weights_alone, best)
        if any(walks.template_of(one).has_modes for one in walks.states_in(value)):
            parts["evaluated"] = walks.map_states(_weights_alone, value)
        named = self._base.unchanged(parts)
        size, board = bytes_in(parts, named), self._run.board
        is_later = is_routine and board is not None and world.any("sizing a save", size >= _LARGE)
        # Ranks that share a host hold up to the whole checkpoint between them.
        has_room = is_later and 2 * size < allocator.available_memory()
        files = Files(folder.draft(root), world.rank, world.size, named, copies=has_room)
        parts = walks.with_all_slots(parts, self._run.group, files.place)
        files.deal(parts, world)
        labels = sorted({stored.key for stored in named.values()})
        bookmarks = self._run.group.gather_objects("saving the streams", contents.bookmark(record))
        texts, unsavable = {}, None
        try:
            if world.rank == 0:
                texts = contents.texts(parts, record, files, labels, bookmarks)
        except Unsavable as error:
            unsavable = str(error)
        found = world.gather_objects("checking the weights", (health.of_state(value), unsavable))
        if unsavable := found[0][1]:
            raise Unsavable(unsavable)
        target = folder.path_of(root, record.position.step)
        self._health[target] = max(one for one, _ in found)
        publish = functools.partial(self._publish, target)
        self._pending = (writing := Writing(files, texts, publish, root, world)), target
        if not is_later or board is None:
            return self.finish()
        if not has_room:
            writing.write()
        self._saves += 1
        writing.start(board, f"save/{self._saves}")

    def has(self, step: int) -> bool:
        """Whether a rerun would resume from that step."""
        return self.newest is not None and folder.step_of(self.newest) == step

    def has_failed(self) -> bool:
        """Whether this rank knows that the save which is being written will not be published."""
        return self._pending is not None and self._pending[0].has_failed

    def check(self) -> None:
        """As `finish`, if that would raise. A collective."""
        if self._pending is not None and self._world.any("looking at a save", self.has_failed()):
            self.finish()

    def finish(self) -> None:
        """Wait for the save that is being written, and raise its error. A collective."""
        if self._pending is not None:
            writing, target = self._pending
            try:
                self._finish(writing, f"step {folder.step_of(target)}")
            except Exception:  # Not where another rank has broken off, which ends in a second try.
                self._pending = None
                raise
            self._pending, self.newest = None, target

    def _outlast_the_last_save(self, kind: object, error: BaseException | None, _: object) -> None:
        if self._pending is not None and not isinstance(error, KeyboardInterrupt):
            with contextlib.suppress(RuntimeError):  # The store may have gone with its host.
                self._pending[0].outlast()

    def _finish(self, writing: Writing, what: str) -> None:
        if problem := writing.finish():
            root = self._where.folder
            raise OSError(
                f"with_checkpoints: could not save {what} in {root}: {problem}. Earlier "
                "checkpoints are intact, and a rerun resumes from the newest."
            )

    def _publish(self, target: Path, digests: dict[str, str]) -> None:
        root, step = self._where.folder, folder.step_of(target)
        folder.publish(target, digests, replaces=target == self.newest)
        logged.saved(root, step if self._logs else None)
        self._damaged = [path for path in self._damaged if path != target]
        folder.prune(root, step, self._where.keep, self._damaged + self._to_go_back_to(target))

    def _to_go_back_to(self, newest: Path) -> list[Path]:
        """If its weights are not finite, the newest checkpoint among those with the soundest."""
        best, found = self._health[newest], None
        for path in folder.listed(self._where.folder):
            if best is not Health.FINITE and path not in self._damaged:
                if path not in self._health:
                    self._health[path] = health.of_checkpoint(path)
                if self._health[path] < best:
                    best, found = self._health[path], path
        if found is None:
            return []
        harm = "NaN" if self._health[newest] is Health.NAN else "infinities"
        self._run.warn_once(
            f"with_checkpoints: the weights of step {folder.step_of(newest)} hold {harm}, so "
            f"{found.name} is not pruned. To go back to it, delete the later checkpoints.",
            topic="weights that are not finite",
        )
        return [found]


def _weights_alone(state: TrainState) -> TrainState:
    return walks.evolved(in_mode(state, "eval"), opt_state=None)
