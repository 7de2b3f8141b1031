"""Save and resume a run. All ranks do both together."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ddpfn.checkpoint import compatibility, folder, frozen, logged
from ddpfn.checkpoint.codec import Codec, Stored, Unsavable
from ddpfn.checkpoint.files import Files, opened
from ddpfn.checkpoint.record import Position, Record, Values
from ddpfn.core import context, metrics, walks
from ddpfn.core.settings import Checkpoints
from ddpfn.core.state import TrainState, in_mode
from ddpfn.util import dtensor, unread

# It stands for the finished epochs in state.json, until their cached text takes its place.
_EPOCHS = "\0finished epochs"


class Store:
    """One rank's hold on the folder, for one run."""

    def __init__(
        self, where: Checkpoints, run: context.Run, start: Any, data: dict[str, Any]
    ) -> None:
        self._where, self._run, self._world, self._data = where, run, run.world, data
        self._learn(start)
        self._base = frozen.Base(start, run.world)
        self._outline = compatibility.outline(start)
        #: What pruning must leave: damaged checkpoints, and the last before the weights went bad.
        self._spared: list[Path] = []
        self._newest: Path | None = None
        # The history and finished epochs are encoded once, or each save would take longer.
        self._history, self._encoded = bytearray(), 0
        self._epochs: list[str] = []
        self._epoch_tensors: dict[str, Tensor] = {}

    def _learn(self, start: Any) -> None:
        self._codec = Codec(start)
        self._identity = {**self._data, **compatibility.models(start)}
        self._hyperparameters = compatibility.hyperparameters(start)
        self._groups = compatibility.groups(start)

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
                return self._load(checkpoint, start)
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

    def _load(self, checkpoint: Path, start: Any) -> tuple[Any, Record]:
        """The tensors of the state and of the hooks' memory are left unread."""
        data, from_files = opened(checkpoint)
        labels = data.get(frozen.FILE, {}).get("labels", [])
        base = self._base.lookup(start, labels)
        compatibility.same_base(checkpoint, [frozen.name_in(k) for k in labels if k not in base])

        def get(file: str, key: str) -> Tensor:
            return base[key] if file == frozen.FILE else from_files(file, key)

        # Models are saved by number, and this run may list the same ones in another order.
        order = list(data.get("groups") or Codec.order_of_models(data["state"]))
        self._learn(compatibility.with_models_in(order, start))
        lazily = functools.partial(self._codec.decode, get=get)
        decode = functools.partial(self._codec.decode, get=lambda *at: unread.read(get(*at)))
        fields = {**decode(data["position"]), **decode(data["metrics"])}
        compatibility.identities(
            checkpoint, decode(data["identity"]), self._identity, fields["batch"]
        )
        loaded = compatibility.fitted(checkpoint, lazily(data["state"]), start)
        compatibility.same_groups(checkpoint, data.get("groups", {}), self._groups)
        memory = lazily(data["memory"])
        first = decode(data["hyperparameters"])
        if changed := compatibility.changed(first, self._hyperparameters):
            self._run.warn_once(
                f"with_checkpoints: {changed}, but the run goes on with the optimizer and "
                f"scheduler saved in {checkpoint}. To change them, use a new folder and "
                "ddpfn.load_weights."
            )
        self._hyperparameters = first
        self._history = bytearray((checkpoint / "history.jsonl").read_bytes())
        history = [decode(json.loads(line)) for line in self._history.splitlines()]
        self._encoded = len(history)
        position = Position(*(fields.pop(name) for name in Position._fields))
        stopped_by, closing = fields.pop("stopped_by"), fields.pop("closing")
        values, bookmarks = Values(history, **fields), decode(data.get("bookmarks", []))
        return loaded, Record(position, values, memory, stopped_by, closing, bookmarks)

    def rehearse(self, value: Any, record: Record) -> None:
        """Fail now, not hours from now, if something cannot be saved."""
        self._check_resumable(value)
        parts = {
            "state": value,
            "metrics": _dormant(record.values.partial),
            "memory": record.memory,
        }
        for path, part in parts.items():
            self._codec.encode(part, lambda _: Stored("", ""), path)

    def _check_resumable(self, value: Any) -> None:
        if change := compatibility.departure(self._outline, value):
            self._run.warn_once(
                f"with_checkpoints: {change}, so a resume will be refused. Keep the dtypes and "
                "shapes of the starting state.",
                topic="a changed state",
            )

    def save(self, value: Any, record: Record, best: Any = None) -> None:
        """`best` is a best state that the end of the run has found, and that is not in memory."""
        world, root = self._world, self._where.folder
        self._check_resumable(value)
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
        bookmarks = self._run.group.gather_objects("saving the streams", self._bookmark(record))
        texts = self._texts(parts, record, files, labels, bookmarks) if world.rank == 0 else {}
        has_nan, step = world.any("checking the weights", _has_nan(value)), record.position.step
        # A checkpoint that needs nothing of version 2 stays open to older releases.
        publish = functools.partial(self._publish, step, 2 if labels else 1, has_nan)
        self._finish(files, texts, f"step {step}", publish)

    def _bookmark(self, record: Record) -> Any:
        try:
            self._codec.encode(record.bookmarks, lambda _: Stored("", ""), "its state")
        except Unsavable:
            self._run.warn_once(
                "with_checkpoints: the stream's state_dict() is not plain data, so a resume will "
                "read the epoch again from its start."
            )
            return None
        return record.bookmarks[0] if record.bookmarks else None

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

    def _texts(
        self,
        parts: dict[str, Any],
        record: Record,
        files: Files,
        labels: list[str],
        bookmarks: list[Any],
    ) -> dict[str, Any]:
        encode = functools.partial(self._codec.encode, put=files.place)
        for row in record.values.history[self._encoded :]:
            self._history += json.dumps(encode(row, path="history")).encode() + b"\n"
        self._encoded = len(record.values.history)
        epochs = self._finished_epochs(record, files)
        parts = parts | {
            "identity": self._identity,
            "hyperparameters": self._hyperparameters,
            "position": {
                **record.position._asdict(),
                "epoch_ends": record.values.epoch_ends,
                "logged_at": record.values.logged_at,
                "stopped_by": record.stopped_by,
            },
            "metrics": {
                "partial": _dormant(record.values.partial),
                "epochs": _EPOCHS,
                "logged": self._savable(record.values.logged),
                "closing": record.closing and self._savable(record.closing),
            },
        }
        data = {name: encode(part, path=name) for name, part in parts.items()}
        if labels:
            data[frozen.FILE] = {"folder": self._base.folder, "labels": labels}
        if any(bookmarks):
            data["bookmarks"] = encode(bookmarks, path="bookmarks")
        text = json.dumps(data | {"groups": self._groups})
        text = text.replace(json.dumps(_EPOCHS), epochs)
        return {"state.json": text.encode(), "history.jsonl": self._history}

    def _finished_epochs(self, record: Record, files: Files) -> str:
        def put(tensor: Tensor) -> Stored:
            self._epoch_tensors[key := f"epoch-{len(self._epoch_tensors)}"] = tensor
            return files.keep(key, tensor)

        for key, tensor in self._epoch_tensors.items():
            files.keep(key, tensor)
        for values in record.values.epochs[len(self._epochs) :]:
            encoded = self._codec.encode(self._savable(values), put, "metrics")
            self._epochs.append(json.dumps(encoded))
        return f"[{', '.join(self._epochs)}]"

    def _savable(self, values: dict[str, Any]) -> dict[str, Any]:
        """A computed value can be anything, a plot even, and is not worth failing a run for."""
        savable = dict(values)
        for key, value in values.items():
            try:
                self._codec.encode(value, lambda _: Stored("", ""), key)
            except Unsavable:
                savable[key] = repr(value)
                self._run.warn_once(
                    f"with_checkpoints: the value of metric {key!r} is saved as text, because it "
                    "is not made of tensors, arrays, numbers and plain containers."
                )
        return savable


def _weights_alone(state: TrainState) -> TrainState:
    return walks.evolved(in_mode(state, "eval"), opt_state=None)


def _has_nan(value: Any) -> bool:
    params = (param for one in walks.states_in(value) for param in one.params.values())
    return any(dtensor.local(param).isnan().any() for param in params)


def _dormant(partial: metrics.Metrics) -> metrics.Metrics:
    return {key: metrics.Dormant.of(metric) for key, metric in partial.items()}
