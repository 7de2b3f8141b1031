"""The finished epochs' values. Each is encoded once, and a large one is stored once too.

A large value, such as a validation's gathered predictions, lies beside the checkpoints in a file
that is named by its checksum. So a save does not grow with the epochs before it.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ddpfn.checkpoint import folder
from ddpfn.checkpoint.codec import Codec, Place, Stored, in_parts
from ddpfn.checkpoint.files import Files, packed
from ddpfn.util import tree, unread

_FOLDER, _TAG = "epochs", "stored_once"
#: The bytes from which a value is stored once.
_LARGE = 4096


class Epochs:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._texts: list[str] = []
        self._small_tensors: dict[str, Tensor] = {}

    def text(
        self, new: Callable[[int], Iterable[dict[str, Any]]], codec: Codec, files: Files
    ) -> str:
        """The JSON of all epochs. `new` gives the values of those after so many."""

        def put(tensor: Tensor) -> Place:
            self._small_tensors[key := f"epoch-{len(self._small_tensors)}"] = tensor
            return files.keep(key, tensor)

        def encoded(value: Any) -> Any:
            if type(value) in (int, float) or len(data := _as_a_file(value, codec)) < _LARGE:
                return codec.encode(value, put, "metrics")
            files.attempt(lambda: self._store(data))
            return {_TAG: _name(data)}

        for key, tensor in self._small_tensors.items():
            files.keep(key, tensor)
        texts = list(self._texts)
        for values in new(len(texts)):
            pairs = [[codec.encode(k, put, "metrics"), encoded(v)] for k, v in values.items()]
            texts.append(json.dumps({"dict": pairs}))
        if not files.has_failed:
            self._texts = texts
        return f"[{', '.join(texts)}]"

    def _store(self, data: bytes) -> None:
        target = self._root / _FOLDER / _name(data)
        if target.exists() and target.read_bytes() == data:
            return
        target.parent.mkdir(exist_ok=True)
        (draft := folder.draft(self._root)).mkdir(exist_ok=True)
        (draft / target.name).write_bytes(data)
        folder.sync(draft / target.name)
        (draft / target.name).replace(target)
        folder.sync(target.parent)

    def read(
        self, data: list[Any], codec: Codec, get: Callable[[str, str], Tensor]
    ) -> tuple[list[dict[str, Any]], list[Path]]:
        """The epochs without the values whose files are damaged or gone, and those files."""
        epochs: list[dict[str, Any]] = []
        lost = []
        for epoch in data:
            epochs.append({})
            for key, value in epoch["dict"]:
                if not (isinstance(value, dict) and _TAG in value):
                    epochs[-1][codec.decode(key, get)] = codec.decode(value, get)
                elif _is_sound(path := self._root / _FOLDER / Path(value[_TAG]).name):
                    epochs[-1][codec.decode(key, get)] = _from_a_file(path, codec)
                else:
                    lost.append(path)
        return epochs, lost


def _name(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}.safetensors"


def _is_sound(path: Path) -> bool:
    return path.is_file() and _name(path.read_bytes()) == path.name


def _as_a_file(value: Any, codec: Codec) -> bytes:
    tensors: dict[str, Tensor] = {}

    def put(part: Tensor) -> Stored:
        tensors[key := str(len(tensors))] = packed(part).clone()
        return Stored("", key, part.is_complex())

    text = json.dumps(codec.encode(value, lambda tensor: in_parts(tensor, put), "metrics"))
    # Not as metadata, of which safetensors reads at most 100 MB.
    return safetensors.torch.save(tensors | {"json": tree.from_bytes(text.encode())})


def _from_a_file(path: Path, codec: Codec) -> Any:
    file = unread.open_file(path)
    data = json.loads(file.get_tensor("json").numpy().tobytes())
    return codec.decode(data, lambda _, key: file.get_tensor(key))
