"""List the tensors in a safetensors file, or in a folder of them, and refuse one with a gap."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path

import attrs
import safetensors
from torch import Tensor

from ddpfn.util import unread

_WHERE = "TrainState.create"
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")
_INDEX = ".index.json"


@attrs.frozen
class StoredWeight:
    file: Path
    shape: tuple[int, ...]
    #: It has floats of 16 bits or more. The numbers of a quantised weight need their scales.
    is_float: bool
    read: Callable[[], Tensor]


def weights_at(path: Path) -> dict[str, StoredWeight]:
    """By their names in the files."""
    files, promised = _files(path) if path.is_dir() else ([path], {})
    if not (files and path.exists()):
        raise FileNotFoundError(f"{_WHERE}: there is no .safetensors file at {path}.")
    if (shard := _SHARD.fullmatch(path.name)) and (count := int(shard[4])) > 1:
        raise ValueError(f"{_WHERE}: {path} is one shard of {count}. Give its folder.")
    if lacking := next((file for file in files if not file.exists()), None):
        raise FileNotFoundError(
            f"{_WHERE}: {lacking} is missing, and it holds a part of the model. Download or copy "
            "the folder again."
        )
    found: dict[str, StoredWeight] = {}
    for file in files:
        for key, weight in _weights_in(file).items():
            if key in found:
                raise ValueError(
                    f"{_WHERE}: {key!r} is in both {found[key].file} and {file}. Give one file, or "
                    "a folder that holds the parts of one model."
                )
            found[key] = weight
    if absent := promised.keys() - found.keys():
        raise ValueError(
            f"{_WHERE}: the index in {path} lists {min(absent)!r}, which {promised[min(absent)]} "
            "lacks. Download or copy the folder again."
        )
    return found


def _files(folder: Path) -> tuple[list[Path], dict[str, str]]:
    """Those that should be there, and the file that an index gives for each tensor."""
    # A variant, such as model.safetensors.index.fp16.json, is not read unasked.
    indexes = sorted(folder.glob(f"*.safetensors{_INDEX}"))
    if len(indexes) > 1:
        raise ValueError(
            f"{_WHERE}: {folder} has both {indexes[0].name} and {indexes[1].name}. Give a folder "
            "that holds the parts of one model."
        )
    if not indexes:
        present = set(folder.glob("*.safetensors"))
        return sorted(present.union(*map(_neighbours, present))), {}
    # As in from_pretrained, a single file comes before an index.
    if (whole := folder / indexes[0].name.removesuffix(_INDEX)).exists():
        return [whole], {}
    try:
        promised = dict(json.loads(indexes[0].read_bytes())["weight_map"])
        return sorted({folder / name for name in promised.values()}), promised
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{_WHERE}: {indexes[0]} is no sound index ({error!r}). Download or copy it again."
        ) from error


def _neighbours(file: Path) -> list[Path]:
    """For a name such as model-00002-of-00005.safetensors: the first shard, and the next."""
    if (parts := _SHARD.fullmatch(file.name)) is None:
        return []
    start, digits, end, count = parts.groups()
    first = 0 if file.with_name(f"{start}{0:0{len(digits)}}{end}").exists() else 1
    numbers = (n for n in (first, int(digits) + 1) if n < first + int(count))
    return [file.with_name(f"{start}{n:0{len(digits)}}{end}") for n in numbers]


def _weights_in(file: Path) -> dict[str, StoredWeight]:
    try:
        opened = unread.open_file(file)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{_WHERE}: {file} is no sound safetensors file: {error}") from error
    parts = {key: opened.get_slice(key) for key in opened.offset_keys()}
    return {
        key: StoredWeight(
            file,
            tuple(part.get_shape()),
            part.get_dtype() in unread.FLOATS,
            functools.partial(_read, file, key),
        )
        for key, part in parts.items()
    }


def _read(file: Path, key: str) -> Tensor:
    return unread.open_file(file).get_tensor(key)
