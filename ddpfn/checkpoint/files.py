"""The files of one checkpoint: which rank writes each tensor, and reading them back."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ddpfn.checkpoint import folder
from ddpfn.checkpoint.codec import Stored
from ddpfn.core import walks
from ddpfn.util import dtensor, tree


def _name(rank: int) -> str:
    return f"tensors-{rank}.safetensors"


class Files:
    """Deals tensors out among the ranks, so that each holds and writes only its part."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._mine: dict[str, Tensor] = {}
        self._memory: set[int] = set()
        self._dealt: dict[int, Stored] = {}

    def deal(self, value: Any) -> None:
        """Give each tensor of a value that all ranks hold to one of them. A collective."""
        loads = [0] * self._size
        # By path, since ranks may have built their dicts in different orders.
        leaves = sorted(tree.leaves(walks.opened(value)), key=lambda leaf: leaf[0])
        for number, (_, leaf) in enumerate(leaves):
            if isinstance(leaf, Tensor) and not leaf.is_sparse:
                owner = loads.index(min(loads))
                loads[owner] += leaf.numel() * leaf.itemsize + 1
                whole = dtensor.whole(leaf)
                if owner == self._rank:
                    self.keep(str(number), whole)
                self._dealt[id(leaf)] = Stored(_name(owner), str(number), leaf.is_complex())

    def place(self, tensor: Tensor) -> Stored:
        """Where a tensor was dealt. Any other goes into this rank's file."""
        return self._dealt.get(id(tensor)) or self.keep(f"own-{len(self._mine)}", tensor)

    def keep(self, key: str, tensor: Tensor) -> Stored:
        stored = Stored(_name(self._rank), key, tensor.is_complex())
        tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        tensor = torch.view_as_real(tensor) if stored.is_complex else tensor
        memory = tensor.untyped_storage()
        if memory.data_ptr() in self._memory or memory.nbytes() != tensor.nbytes:
            tensor = tensor.clone()  # safetensors refuses views.
        self._memory.add(tensor.untyped_storage().data_ptr())
        self._mine[key] = tensor
        return stored

    def write(self, draft: Path, texts: dict[str, bytes]) -> dict[str, str]:
        """Put this rank's files on disk, and return their checksums by name."""
        draft.mkdir(parents=True, exist_ok=True)
        names = list(texts)
        for name, text in texts.items():
            (draft / name).write_bytes(text)
        if self._mine:
            names.append(name := _name(self._rank))
            try:
                safetensors.torch.save_file(self._mine, draft / name)
            except safetensors.SafetensorError as error:
                raise OSError(str(error)) from error
            # safetensors makes it private, whatever the umask says.
            (draft / name).chmod(draft.stat().st_mode & 0o666)
        digests = {}
        for name in names:
            folder.sync(draft / name)
            with (draft / name).open("rb") as file:
                digests[name] = folder.digest(file)
        return digests


@contextlib.contextmanager
def reading(checkpoint: Path) -> Iterator[tuple[Any, Callable[[str, str], Tensor]]]:
    """The contents of state.json, and a way to get its tensors that outlasts their deletion."""
    with contextlib.ExitStack() as stack:
        names = json.loads((checkpoint / folder.MANIFEST).read_bytes())["files"]
        files = {
            name: stack.enter_context(safetensors.safe_open(checkpoint / Path(name).name, "pt"))
            for name in names
            if name.endswith(".safetensors")
        }
        data = json.loads((checkpoint / "state.json").read_bytes())
        yield data, lambda file, key: files[file].get_tensor(key)
