"""Ready-made sinks for `with_logging`. Each adds to what is there."""

import csv
import functools
import io
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from ddpfn import metrics
from ddpfn.util import arguments

__all__ = ["CSV", "JSONLines", "TensorBoard"]


def _path(path: str | os.PathLike[str]) -> Path:
    return arguments.path("ddpfn.logs", path)


def _append(path: Path, line: str) -> None:
    """Add a whole line or, on a full disk, none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        file.seek(max(0, (size := file.tell()) - 1))
        # An editor may have left the last line open.
        data = b"\n" * (file.read(1) not in (b"", b"\n")) + line.encode()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def _as_text(name: Any) -> str:
    """A spreadsheet takes some names for formulas, and `1-5` or `95%` for dates and numbers."""
    text = str(name)
    return text if text[:1].isalpha() or text[:1] == "_" else f"'{text}"


@attrs.frozen
class CSV:
    """A table with a column for each metric. It gains columns when new metrics appear.

    A name that does not start with a letter gets a leading `'`, so a spreadsheet keeps it as text.
    """

    path: Path = attrs.field(converter=_path)

    def __call__(self, row: Mapping[str, Any]) -> None:
        cells = {_as_text(name): value for name, value in metrics.by_text(row, "CSV").items()}
        header = self._read(1)[0] if self.path.exists() and self.path.stat().st_size else []
        if header and "step" not in header:
            raise ValueError(
                f"{self.path} is not a comma-separated log with a 'step' column, so rows cannot "
                "be added to it. Move it away, or log to another path."
            )
        if new := [name for name in cells if name not in header]:
            self._widen(header, new)
        csv.writer(line := io.StringIO()).writerow(cells.get(name, "") for name in header + new)
        _append(self.path, line.getvalue())

    def _last_step(self) -> int:
        header, *_, last = self._read(None)
        return int(last[header.index("step")])

    def _read(self, most: int | None) -> list[list[str]]:
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            return [next(csv.reader(file), [])] if most else list(csv.reader(file))

    def _widen(self, header: list[str], new: list[str]) -> None:
        rows = self._read(None)[1:] if header else []
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}.ddpfn-draft")
        # Excel reads UTF-8 rightly only after a byte order mark.
        encoding = "utf-8" if "".join(header + new).isascii() else "utf-8-sig"
        with draft.open("w", encoding=encoding, newline="") as file:
            csv.writer(file).writerows([header + new, *(row + [""] * len(new) for row in rows)])
        draft.replace(self.path)


@attrs.frozen
class JSONLines:
    """A JSON object on each line. JSON has no NaN or infinity, so those are written as text."""

    path: Path = attrs.field(converter=_path)

    def __call__(self, row: Mapping[str, Any]) -> None:
        named = metrics.by_text(row, "JSONLines")
        values = {name: v if math.isfinite(v) else str(v) for name, v in named.items()}
        _append(self.path, json.dumps(values, ensure_ascii=False) + "\n")

    def _last_step(self) -> int:
        return int(json.loads(self.path.read_bytes().splitlines()[-1])["step"])


class TensorBoard:
    """Scalars for TensorBoard, in `folder`. It needs the `tensorboard` package."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._open = functools.partial(SummaryWriter, str(_path(folder)))
        self._writer: Any = None

    def __call__(self, row: Mapping[str, Any]) -> None:
        # Not before now: under torchrun every rank builds a sink, and only one writes.
        self._writer = self._writer or self._open()
        for name, value in metrics.by_text(row, "TensorBoard").items():
            if name != "step":
                self._writer.add_scalar(name, value, row["step"])
        self._writer.flush()
