"""Save and resume a run. All ranks do both together."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import safetensors
import safetensors.torch
from torch import Tensor

from ddpfn import metrics, scope, shards, state
from ddpfn.checkpoint import compare, folder
from ddpfn.checkpoint.codec import Codec, Stored, Unsavable
from ddpfn.checkpoint.record import Record


@attrs.frozen
class Checkpoints:
    """The arguments of `with_checkpoints`."""

    folder: Path
    every: int | str
    keep: int


class _Files:
    """Deals tensors out among the ranks, so that each holds and writes only its part."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._loads, self._count = rank, [0] * size, 0
        self.name = f"tensors-{rank}.safetensors"
        self.mine: dict[str, Tensor] = {}
        self._memory: set[int] = set()

    def spread(self, tensor: Tensor) -> Stored:
        """Place a tensor that all ranks offer in the same order."""
        owner = self._loads.index(min(self._loads))
        self._loads[owner] += tensor.numel() * tensor.itemsize + 1
        self._count += 1
        whole = shards.whole(tensor)
        if owner == self._rank:
            self._keep(str(self._count), whole)
        return Stored(f"tensors-{owner}.safetensors", str(self._count))

    def own(self, tensor: Tensor) -> Stored:
        """Place a tensor that only this rank has."""
        self._keep(key := f"own-{len(self.mine)}", tensor)
        return Stored(self.name, key)

    def _keep(self, key: str, tensor: Tensor) -> None:
        tensor = tensor.detach().resolve_neg().contiguous()
        memory = tensor.untyped_storage()
        if memory.data_ptr() in self._memory or memory.nbytes() != tensor.nbytes:
            tensor = tensor.clone()  # safetensors refuses views.
        self._memory.add(tensor.untyped_storage().data_ptr())
        self.mine[key] = tensor


@contextlib.contextmanager
def reading(checkpoint: Path) -> Iterator[tuple[Any, Callable[[str, str], Tensor]]]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def opened(file: str) -> Any:
            return stack.enter_context(safetensors.safe_open(checkpoint / Path(file).name, "pt"))

        data = json.loads((checkpoint / "state.json").read_bytes())
        yield data, lambda file, key: opened(file).get_tensor(key)


class Store:
    """One rank's hold on the folder, for one run."""

    def __init__(
        self, where: Checkpoints, run: scope.Run, start: Any, data: dict[str, Any]
    ) -> None:
        self._where, self._run, self._world = where, run, run.world
        self._codec = Codec(start)
        self._identity = {**data, **compare.models(start)}
        self._hyperparameters = compare.hyperparameters(start)
        self._damaged: list[Path] = []
        # Encoded once, or each save would take longer than the one before.
        self._history, self._encoded = bytearray(), 0

    def resume(self, start: Any, stack: contextlib.ExitStack) -> tuple[Any, Record] | None:
        """Lock the folder until `stack` closes, and load the newest sound checkpoint."""
        found = None
        if self._world.rank == 0:
            stack.enter_context(folder.locked(self._where.folder))
            found = folder.listed(self._where.folder)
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
                return self._load(checkpoint, start)
            problems.append(problem)
            self._damaged.append(checkpoint)
        if problems:
            raise ValueError(
                f"with_checkpoints: no checkpoint is sound: {'; '.join(problems)}. Restore one, "
                "or use another folder to start again."
            )
        return None

    def _patiently(self, call: str, value: Any) -> list[Any]:
        self._run.wait_for_all()
        return self._world.share(call, value)

    def _load(self, checkpoint: Path, start: Any) -> tuple[Any, Record]:
        with reading(checkpoint) as (data, get):
            decode = functools.partial(self._codec.decode, get=get)
            fields = {**decode(data["position"]), **decode(data["metrics"])}
            compare.identities(
                checkpoint, decode(data["identity"]), self._identity, fields["batch"]
            )
            loaded = compare.fitted(checkpoint, decode(data["state"]), start)
            memory = decode(data["memory"])
            first = decode(data["hyperparameters"])
            if changed := compare.changed(first, self._hyperparameters):
                self._run.warn_once(
                    f"with_checkpoints: {changed}, but the run goes on with the optimizer and "
                    f"scheduler saved in {checkpoint}. To change them, use a new folder and "
                    "ddpfn.load_weights."
                )
            self._hyperparameters = first
            self._history = bytearray((checkpoint / "history.jsonl").read_bytes())
            history = [decode(json.loads(line)) for line in self._history.splitlines()]
        self._encoded = len(history)
        return loaded, Record(**fields, history=history, memory=memory)

    def rehearse(self, value: Any, record: Record) -> None:
        """Fail now, not hours from now, if something cannot be saved."""
        for path, part in (("state", value), ("metrics", _dormant(record.partial))):
            self._codec.encode(part, lambda _: Stored("", ""), path)

    def save(self, value: Any, record: Record) -> None:
        world, root = self._world, self._where.folder
        files = _Files(world.rank, world.size)
        value, memory = state.with_all_slots((value, record.memory), self._run, files.own)
        data = {
            "state": self._codec.encode(value, files.spread, "state"),
            "memory": self._codec.encode(memory, files.spread, "memory"),
        }
        texts = self._texts(data, record, files) if world.rank == 0 else {}
        digests: dict[str, str] = {}
        problem = None
        try:
            draft = folder.draft(root)
            draft.mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                (draft / name).write_bytes(text)
            if files.mine:
                safetensors.torch.save_file(files.mine, draft / files.name)
                # safetensors makes it private, whatever the umask says.
                (draft / files.name).chmod(draft.stat().st_mode & 0o666)
            for name in (*texts, *([files.name] if files.mine else [])):
                folder.sync(draft / name)
                digests[name] = folder.digest(draft / name)
        except (OSError, safetensors.SafetensorError) as error:
            problem = str(error)
        outcomes = world.share("saving a checkpoint", (digests, problem))
        problem = next((problem for _, problem in outcomes if problem), None)
        if world.rank == 0:
            try:
                if problem is None:
                    every = {name: sha for part, _ in outcomes for name, sha in part.items()}
                    folder.publish(root, record.step, every)
                    self._damaged = [p for p in self._damaged if folder.step_of(p) != record.step]
                    folder.prune(root, record.step, self._where.keep, self._damaged)
            except OSError as error:
                problem = str(error)
            folder.discard_draft(root)
        # It also keeps a quick rank from writing the next draft into this one.
        if problem := world.share("publishing a checkpoint", problem)[0]:
            raise OSError(
                f"with_checkpoints: could not save step {record.step} in {root}: {problem}. "
                "Earlier checkpoints are intact, and a rerun resumes from the newest."
            )

    def _texts(self, data: dict[str, Any], record: Record, files: _Files) -> dict[str, Any]:
        encode = functools.partial(self._codec.encode, put=files.own)
        for row in record.history[self._encoded :]:
            self._history += json.dumps(encode(row, path="history")).encode() + b"\n"
        self._encoded = len(record.history)
        position = ("step", "epoch", "batch", "idle", "epoch_ends", "logged_at", "stopped_by")
        values = {
            "partial": _dormant(record.partial),
            "epochs": [self._savable(epoch) for epoch in record.epochs],
            "logged": self._savable(record.logged),
            "closing": record.closing and self._savable(record.closing),
        }
        data = data | {
            "identity": encode(self._identity, path="identity"),
            "hyperparameters": encode(self._hyperparameters, path="hyperparameters"),
            "position": encode({name: getattr(record, name) for name in position}, path="position"),
            "metrics": encode(values, path="metrics"),
        }
        return {"state.json": json.dumps(data).encode(), "history.jsonl": self._history}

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
