"""The sinks that write a line of text for each row."""

import codecs
import csv
import io
import json
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from ddpfn import metrics
from ddpfn.logs.left_out import LeftOut
from ddpfn.util import arguments

#: Some readers take these characters for the end of a line, so JSON Lines has them escaped.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def _path(path: str | os.PathLike[str]) -> Path:
    return arguments.path("ddpfn.logs", path)


def _append(path: Path, line: str) -> None:
    """Add a whole line or, on a full disk, none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b", buffering=0) as file:
        file.seek(max(0, (size := file.tell()) - 1))
        # An editor may have left the last line open.
        data = b"\n" * (file.read(1) not in (b"", b"\n")) + line.encode(errors="backslashreplace")
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def _as_text(name: Any) -> str:
    """A spreadsheet takes some text for formulas, and `1-5` or `95%` for dates and numbers."""
    text = str(name)
    return text if text[:1].isalpha() or text[:1] in ("_", "") else f"'{text}"


@attrs.frozen
class CSV:
    """A table with a column for each metric. It gains columns when new metrics appear.

    A name or a text that does not start with a letter gets a leading `'`, so a spreadsheet keeps it
    as text. A list of texts is one cell, in JSON. Anything else is left out, with one warning.
    """

    path: Path = attrs.field(converter=_path)
    _left_out: LeftOut = attrs.field(factory=LeftOut, init=False, eq=False, repr=False)

    def __call__(self, row: Mapping[str, Any]) -> None:
        cells = {}
        for name, value in metrics.by_text(row, "CSV").items():
            if (cell := _cell(value)) is None:
                self._left_out.note("CSV", name, value, "numbers and text")
            else:
                cells[_as_text(name)] = cell
        header = self._read(1)[0] if self.path.exists() and self.path.stat().st_size else []
        if header and "step" not in header:
            raise ValueError(
                f"{self.path} is not a comma-separated log with a 'step' column, so rows cannot "
                "be added to it. Move it away, or log to another path."
            )
        new = [name for name in cells if name not in header]
        # Excel reads UTF-8 rightly only after a byte order mark.
        needs_mark = not "".join(map(str, [*header, *cells, *cells.values()])).isascii()
        has_mark = bool(header) and self._has_a_byte_order_mark()
        if new or (needs_mark and not has_mark):
            self._rewrite(header, new, "utf-8-sig" if needs_mark or has_mark else "utf-8")
        csv.writer(line := io.StringIO()).writerow(cells.get(name, "") for name in header + new)
        _append(self.path, line.getvalue())

    def _last_step(self) -> int:
        header, *_, last = self._read(None)
        return int(last[header.index("step")])

    def _has_a_byte_order_mark(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(3) == codecs.BOM_UTF8

    def _read(self, most: int | None) -> list[list[str]]:
        limit = csv.field_size_limit(2**31 - 1)  # A logged text may be longer than the default.
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                return [next(csv.reader(file), [])] if most else list(csv.reader(file))
        finally:
            csv.field_size_limit(limit)

    def _rewrite(self, header: list[str], new: list[str], encoding: str) -> None:
        rows = self._read(None)[1:] if header else []
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_name(f".{self.path.name}.ddpfn-draft")
        with draft.open("w", encoding=encoding, newline="") as file:
            csv.writer(file).writerows([header + new, *(row + [""] * len(new) for row in rows)])
        draft.replace(self.path)


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple) and all(isinstance(one, str) for one in value):
        value = json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return _as_text(value)
    return value if isinstance(value, numbers.Number) else None


def _as_json(value: Any) -> Any:
    """It raises a TypeError for what JSON cannot hold."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError


@attrs.frozen
class JSONLines:
    """A JSON object on each line. JSON has no NaN or infinity, so those are written as text.

    Text, and lists and dicts of text and numbers, are kept. Anything else is left out, with one
    warning.
    """

    path: Path = attrs.field(converter=_path)
    _left_out: LeftOut = attrs.field(factory=LeftOut, init=False, eq=False, repr=False)

    def __call__(self, row: Mapping[str, Any]) -> None:
        values = {}
        for name, value in metrics.by_text(row, "JSONLines").items():
            try:
                values[name] = _as_json(value)
            except TypeError:
                self._left_out.note("JSONLines", name, value, "numbers, text and lists of them")
        line = json.dumps(values, ensure_ascii=False).translate(_LINE_ENDS)
        _append(self.path, line + "\n")

    def _last_step(self) -> int:
        return int(json.loads(self.path.read_bytes().splitlines()[-1])["step"])
