"""What a checkpoint says: a run's state and record as texts and tensors, and back again."""

import functools
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from ddpfn import metrics
from ddpfn.checkpoint import compatibility, frozen, hyperparameters
from ddpfn.checkpoint.codec import Codec, Unsavable
from ddpfn.checkpoint.epochs import Epochs
from ddpfn.checkpoint.files import Files, opened
from ddpfn.checkpoint.record import Owed, Position, Record, Values
from ddpfn.core import context
from ddpfn.util import unread

# It stands for the finished epochs in state.json, until their cached text takes its place.
_EPOCHS = "\0finished epochs"


class Contents:
    """For one run, which began with the state `start` and whose data is told by `data`."""

    def __init__(
        self, run: context.Run, root: Path, start: Any, data: dict[str, Any], base: frozen.Base
    ) -> None:
        self._run, self._data, self._base = run, data, base
        self._learn(start)
        self._outline = compatibility.outline(start)
        self._first_shapes = compatibility.buffer_shapes(start)
        # The rows that are complete are encoded once, or each save would take longer.
        self._history, self._encoded = bytearray(), 0
        self._epochs = Epochs(root)

    def _learn(self, start: Any) -> None:
        self._codec = Codec(start)
        self._identity = {**self._data, **compatibility.models(start)}
        self._hyperparameters = hyperparameters.of(start)
        self._groups = compatibility.groups(start)

    def load(self, checkpoint: Path, start: Any) -> tuple[Any, Record]:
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
        measured = dict(data["metrics"]["dict"])
        epochs = measured.pop("epochs")
        fields = decode(data["position"]) | {name: decode(part) for name, part in measured.items()}
        compatibility.identities(
            checkpoint, decode(data["identity"]), self._identity, fields["batch"]
        )
        loaded = compatibility.fitted(checkpoint, data, lazily(data["state"]), start)
        compatibility.same_groups(checkpoint, data.get("groups", {}), self._groups)
        memory = lazily(data["memory"])
        first = decode(data["hyperparameters"])
        if changed := hyperparameters.changes(first, self._hyperparameters):
            self._run.warn_once(
                f"with_checkpoints: {changed}, but the run goes on with the optimizer and "
                f"scheduler saved in {checkpoint}. To change them, use a new folder and "
                "ddpfn.load_weights."
            )
        self._hyperparameters = first
        lines = (checkpoint / "history.jsonl").read_bytes().splitlines(keepends=True)
        history = [decode(json.loads(line)) for line in lines]
        self._history, self._encoded = bytearray().join(lines[:-1]), len(lines[:-1])
        # Only rank 0 has a use for the large values.
        epochs = epochs if self._run.world.rank == 0 else [{"dict": []}] * len(epochs)
        epochs, lost = self._epochs.read(epochs, self._codec, lambda *at: unread.read(get(*at)))
        if lost:
            self._run.warn_once(
                f"with_checkpoints: {lost[0]} is damaged or missing, so the result lacks "
                f"{len(lost)} of the earlier epochs' large values. Training is not affected."
            )
        position = Position(*(fields.pop(name) for name in Position._fields))
        stopped_by, closing = fields.pop("stopped_by"), fields.pop("closing")
        owed = fields.pop("owed", None)
        return loaded, Record(
            position=position,
            values=Values(history, epochs, **fields, initial=decode(data.get("initial")) or {}),
            memory=memory,
            stopped_by=stopped_by,
            closing=closing,
            bookmarks=decode(data.get("bookmarks", [])),
            owed=owed and Owed(owed),
            rows=data.get("rows"),
            loss=data.get("loss"),
            captured=lazily(data.get("captured", {"dict": []})),
            slice_limits=data.get("slice_limits", {}),
            has_last_best="best" in data,
            always_a_table=data.get("always_a_table", True),
        )

    def rehearse(self, value: Any, record: Record) -> None:
        """Fail now, not hours from now, if something cannot be saved."""
        self.check_resumable(value)
        parts = {
            "state": value,
            "metrics": _dormant(record.values.partial),
            "memory": record.memory,
        }
        for path, part in parts.items():
            self._codec.check(part, path)

    def check_resumable(self, value: Any) -> None:
        if change := compatibility.departure(self._outline, value):
            self._run.warn_once(
                f"with_checkpoints: {change}, so a resume will be refused. Keep the dtypes and "
                "shapes of the starting state.",
                topic="a changed state",
            )

    def bookmark(self, record: Record) -> Any:
        try:
            self._codec.check(record.bookmarks, "its state")
        except Unsavable:
            self._run.warn_once(
                "with_checkpoints: the stream's state_dict() is not plain data, so a resume will "
                "read the epoch again from its start."
            )
            return None
        return record.bookmarks[0] if record.bookmarks else None

    def texts(
        self,
        parts: dict[str, Any],
        record: Record,
        files: Files,
        labels: list[str],
        bookmarks: list[Any],
    ) -> dict[str, Any]:
        encode = functools.partial(self._codec.encode, put=files.place)
        rows = record.values.history[self._encoded :]
        *complete, last = (json.dumps(encode(row, path="history")).encode() + b"\n" for row in rows)
        # The last row may yet get what its step's hooks log.
        self._history += b"".join(complete)
        self._encoded += len(complete)
        finished = record.values.epochs
        epochs = self._epochs.text(lambda n: map(self._savable, finished[n:]), self._codec, files)
        parts = parts | {
            "identity": self._identity,
            "hyperparameters": self._hyperparameters,
            "position": {
                **record.position._asdict(),
                "epoch_ends": record.values.epoch_ends,
                "logged_at": record.values.logged_at,
                "stopped_by": record.stopped_by,
                "owed": record.owed and record.owed.value,
            },
            "metrics": {
                "partial": _dormant(record.values.partial),
                "epochs": _EPOCHS,
                "logged": self._savable(record.values.logged),
                "lost": record.values.lost,
                "closing": record.closing and self._savable(record.closing),
            },
        }
        data = {name: encode(part, path=name) for name, part in parts.items()}
        if labels:
            data[frozen.FILE] = {"folder": self._base.folder, "labels": labels}
        if any(bookmarks):
            data["bookmarks"] = encode(bookmarks, path="bookmarks")
        if captured := self._savable_objects(record.captured):
            data["captured"] = encode(captured, path="captured")
        data |= {"rows": record.rows, "loss": record.loss, "always_a_table": record.always_a_table}
        if record.values.initial:
            data["initial"] = encode(self._savable(record.values.initial), path="initial")
        if record.slice_limits:
            data["slice_limits"] = record.slice_limits
        data["first_shapes"] = sorted(self._first_shapes)
        text = json.dumps(data | {"groups": self._groups})
        text = text.replace(json.dumps(_EPOCHS), epochs)
        return {"state.json": text.encode(), "history.jsonl": self._history + last}

    def _savable_objects(self, captured: dict[str, Any]) -> dict[str, Any]:
        savable = {}
        for name, entries in captured.items():
            try:
                self._codec.check(entries, name)
                savable[name] = entries
            except Unsavable as error:
                self._run.warn_once(f"{error} So a resume starts with {name} as it first was.")
        return savable

    def _savable(self, values: dict[str, Any]) -> dict[str, Any]:
        """A computed value can be anything, a plot even, and is not worth failing a run for."""
        savable = dict(values)
        for key, value in values.items():
            try:
                self._codec.check(value, key)
            except Unsavable:
                savable[key] = repr(value)
                self._run.warn_once(
                    f"with_checkpoints: the value of metric {key!r} is saved as text, because it "
                    "is not made of tensors, arrays, numbers and plain containers."
                )
        return savable


def _dormant(partial: metrics.Metrics) -> metrics.Metrics:
    return {key: metrics.Dormant.of(metric) for key, metric in partial.items()}
