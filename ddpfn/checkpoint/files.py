"""The files of one checkpoint: which rank writes each tensor, and reading them back."""

import functools
import itertools
import json
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ddpfn.checkpoint import folder
from ddpfn.checkpoint.codec import Place, Stored, in_parts
from ddpfn.comm.group import Group
from ddpfn.state import walks
from ddpfn.util import dtensor, tree, unread

#: A rank sets copies aside until it has this part of the state, or these bytes if that is more.
_PARTS, _LEAST_BYTES = 64, 16 << 20


class Files:
    """Deals tensors out among the ranks, so that each holds and writes only its part.

    What a rank has to gather or fetch from a device, it writes as it goes, to several files.
    """

    def __init__(
        self,
        draft: Path,
        rank: int,
        size: int,
        elsewhere: dict[int, Stored] | None = None,
        copies: bool = False,
    ) -> None:
        """`elsewhere` has, by id, the tensors that need not be written.

        With `copies` it writes none before `finish`, and keeps copies that no update can reach.
        """
        self._copies = copies
        self._draft, self._rank, self._size = draft, rank, size
        self._digests: dict[str, str] = {}
        #: The tensors of this rank's next file, the addresses of their memory, and its number.
        self._mine: dict[str, Tensor] = {}
        self._memory: set[int] = set()
        self._number = rank
        self._dealt: dict[int, Place] = dict(elsewhere or {})
        #: It is raised only at the end, since the other ranks need this one for their gathers.
        self._error: OSError | None = None

    def deal(self, value: Any, group: Group) -> None:
        """Give each tensor of a value that all ranks hold to one of them. A collective."""
        # By path, since ranks may have built their dicts in different orders.
        leaves = sorted(tree.leaves(walks.opened(value)), key=lambda leaf: leaf[0])
        tensors = [t for _, t in leaves if isinstance(t, Tensor) and not t.is_sparse]
        tensors = [tensor for tensor in tensors if id(tensor) not in self._dealt]
        sizes = [tensor.numel() * tensor.itemsize for tensor in tensors]
        most = max(_LEAST_BYTES, sum(sizes) // max(_PARTS, 4 * self._size))
        loads, copied, mine = [0] * self._size, 0, {}
        for number, (tensor, size) in enumerate(zip(tensors, sizes, strict=True)):
            owner = loads.index(min(loads))
            loads[owner] += size + 1
            whole = dtensor.whole(tensor)
            if owner == self._rank:
                mine[number] = self.keep(str(number), unread.read(whole))
                copied += size * (whole is not tensor or not whole.is_cpu)
            if copied >= most and not self._copies:
                copied = 0
                self._write_tensors()
        for part in group.gather_objects("dealing out a checkpoint", mine):
            self._dealt |= {id(tensors[number]): stored for number, stored in part.items()}

    def place(self, tensor: Tensor) -> Place:
        """Where a tensor was dealt. Any other goes into this rank's file."""
        return self._dealt.get(id(tensor)) or self.keep(f"own-{len(self._mine)}", tensor)

    @property
    def _name(self) -> str:
        return f"tensors-{self._number}.safetensors"

    def keep(self, key: str, tensor: Tensor) -> Place:
        keys = (f"{key}.{number}" if number else key for number in itertools.count())
        return in_parts(tensor, lambda part: self._keep_plain(next(keys), part))

    def _keep_plain(self, key: str, tensor: Tensor) -> Stored:
        stored = Stored(self._name, key, tensor.is_complex())
        is_live, memory = tensor.is_cpu, (tensor := packed(tensor)).untyped_storage()
        # safetensors refuses views.
        if (
            (is_live and self._copies)
            or memory.nbytes() != tensor.nbytes
            or memory.data_ptr() in self._memory
        ):
            tensor = tensor.clone()
        self._memory.add(tensor.untyped_storage().data_ptr())
        self._mine[key] = tensor
        return stored

    def _write_tensors(self) -> None:
        if self._mine:
            self._write(self._name, functools.partial(safetensors.torch.save_file, self._mine))
        self._mine, self._memory, self._number = {}, set(), self._number + self._size

    def _write(self, name: str, save: Callable[[Path], object]) -> None:
        def write() -> None:
            self._draft.mkdir(parents=True, exist_ok=True)
            save(path := self._draft / name)
            with folder.if_supported():  # safetensors makes it private, whatever the umask says.
                path.chmod(self._draft.stat().st_mode & 0o666)
            folder.sync(path)
            with path.open("rb") as file:
                self._digests[name] = folder.digest(file)

        self.attempt(write)

    def attempt(self, write: Callable[[], object]) -> None:
        """If `write` fails, so will `finish`."""
        try:
            write()
        except (OSError, safetensors.SafetensorError) as error:
            self._error = self._error or OSError(str(error))

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def finish(self, texts: dict[str, bytes]) -> dict[str, str]:
        """Put the rest of this rank's files on disk, and return all their checksums by name."""
        for name, text in texts.items():
            self._write(name, functools.partial(Path.write_bytes, data=text))
        self._write_tensors()
        if self._error is not None:
            raise self._error
        return self._digests


def bytes_in(value: Any, elsewhere: Container[int]) -> int:
    """Of its tensors, whole, but for those whose ids are `elsewhere`."""
    leaves = (leaf for _, leaf in tree.leaves(walks.opened(value)) if id(leaf) not in elsewhere)
    return sum(leaf.numel() * leaf.itemsize for leaf in leaves if isinstance(leaf, Tensor))


def packed(tensor: Tensor) -> Tensor:
    """In a form that safetensors can write."""
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def opened(checkpoint: Path) -> tuple[Any, Callable[[str, str], Tensor]]:
    """The contents of state.json, and a way to get its tensors unread, even once deleted."""
    files = {
        name: unread.open_file(checkpoint / name)
        for name in folder.listing(checkpoint)
        if name.endswith(".safetensors")
    }
    data = json.loads((checkpoint / "state.json").read_bytes())
    return data, lambda file, key: unread.in_file(files[file], key)
