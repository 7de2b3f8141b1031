"""What a checkpoint says: a run's state and record as texts and tensors, and back again."""

import functools
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from ddpfn.checkpoint import compatibility, frozen
from ddpfn.checkpoint.codec import Codec, Stored, Unsavable
from ddpfn.checkpoint.files import Files, opened
from ddpfn.checkpoint.record import Position, Record, Values
from ddpfn.core import context, metrics
from ddpfn.util import unread

# It stands for the finished epochs in state.json, until their cached text takes its place.
_EPOCHS = "\0finished epochs"


class Contents:
    """For one run, which began with the state `start` and whose data is told by `data`."""

    def __init__(
        self, run: context.Run, start: Any, data: dict[str, Any], base: frozen.Base
    ) -> None:
        self._run, self._data, self._base = run, data, base
        self._learn(start)
        self._outline = compatibility.outline(start)
        # The history and finished epochs are encoded once, or each save would take longer.
        self._history, self._encoded = bytearray(), 0
        self._epochs: list[str] = []
        self._epoch_tensors: dict[str, Tensor] = {}

    def _learn(self, start: Any) -> None:
        self._codec = Codec(start)
        self._identity = {**self._data, **compatibility.models(start)}
        self._hyperparameters = compatibility.hyperparameters(start)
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
        self.check_resumable(value)
        parts = {
            "state": value,
            "metrics": _dormant(record.values.partial),
            "memory": record.memory,
        }
        for path, part in parts.items():
            self._codec.encode(part, lambda _: Stored("", ""), path)

    def check_resumable(self, value: Any) -> None:
        if change := compatibility.departure(self._outline, value):
            self._run.warn_once(
                f"with_checkpoints: {change}, so a resume will be refused. Keep the dtypes and "
                "shapes of the starting state.",
                topic="a changed state",
            )

    def bookmark(self, record: Record) -> Any:
        try:
            self._codec.encode(record.bookmarks, lambda _: Stored("", ""), "its state")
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


def _dormant(partial: metrics.Metrics) -> metrics.Metrics:
    return {key: metrics.Dormant.of(metric) for key, metric in partial.items()}
