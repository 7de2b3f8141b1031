"""The sink for TensorBoard, which has a kind of summary for each kind of value."""

import functools
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpfn import metrics
from ddpfn.logs.left_out import LeftOut
from ddpfn.util import arguments

_CHANNELS = (1, 3, 4)
#: Of a validation's gathered rows, no more than these are shown.
_MOST_IMAGES, _MOST_ROWS = 64, 1000


class TensorBoard:
    """Numbers, text, images and tables, in `folder`. It needs the `tensorboard` package.

    docs/logging.md says what each kind of value is shown as.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._open = functools.partial(SummaryWriter, str(arguments.path("ddpfn.logs", folder)))
        self._writer: Any = None
        self._left_out = LeftOut()

    def __call__(self, row: Mapping[str, Any]) -> None:
        # Not before now: under torchrun every rank builds a sink, and only one writes.
        self._writer = self._writer or self._open()
        for name, value in metrics.by_text(row, "TensorBoard").items():
            if name != "step":
                self._add(name, value, row["step"])
        self._writer.flush()

    def _add(self, name: str, value: Any, step: int) -> None:
        writer = self._writer
        if isinstance(value, numbers.Real):
            writer.add_scalar(name, value, step)
        elif isinstance(value, str):
            writer.add_text(name, _verbatim(value), step)
        elif hasattr(value, "savefig"):
            writer.add_figure(name, value, step, close=False)
        elif (images := _images(value)) is not None:
            writer.add_images(name, images[:_MOST_IMAGES], step)
        elif (table := _table(value)) is not None:
            writer.add_text(name, _markdown(*table), step)
        elif isinstance(value, Mapping | list | tuple) and len(value) <= _MOST_IMAGES:
            for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
                self._add(f"{name}/{key}", part, step)
        else:
            self._left_out.note("TensorBoard", name, value, "numbers, text, images and tables")


def _is_numeric(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_complex()
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _images(value: Any) -> Tensor | None:
    """As a batch with its channels first."""
    if hasattr(value, "getbands"):  # One of Pillow's.
        value = np.asarray(value.convert("RGB"))
    if not _is_numeric(value) or value.ndim not in (2, 3, 4) or 0 in value.shape:
        return None
    pixels = value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(value.copy())
    if not (pixels.is_floating_point() or pixels.dtype in (torch.uint8, torch.bool)):
        return None
    if pixels.ndim == 2:
        pixels = pixels[None]
    if pixels.ndim == 3:
        is_one = pixels.shape[0] in _CHANNELS or pixels.shape[2] in _CHANNELS
        pixels = pixels[None] if is_one else pixels[:, None]
    if pixels.shape[1] not in _CHANNELS:
        pixels = pixels.permute(0, 3, 1, 2)
    if pixels.shape[1] not in _CHANNELS:
        return None
    if pixels.dtype != torch.uint8:
        pixels = pixels[:_MOST_IMAGES].float().nan_to_num(0, 0, 0)
        low, high = pixels.min().clamp(max=0), pixels.max().clamp(min=1)
        pixels = (pixels - low) / (high - low)
    return pixels[:, :3].expand(-1, 3, -1, -1)


def _is_a_cell(value: Any) -> bool:
    return isinstance(value, str | numbers.Number | None) or getattr(value, "shape", None) == ()


def _cells(value: Any) -> list[Any] | None:
    """The items of one row or column."""
    items = value.tolist() if getattr(value, "ndim", 0) == 1 else value
    return list(items) if isinstance(items, list | tuple) and all(map(_is_a_cell, items)) else None


def _table(value: Any) -> tuple[list[Any], list[Any]] | None:
    """Its header and its rows."""
    if hasattr(value, "columns") and hasattr(value, "itertuples"):  # One of pandas'.
        return list(value.columns), list(value.head(_MOST_ROWS).itertuples(index=False))
    if (cells := _cells(value)) is not None:
        return [""], [[cell] for cell in cells]
    if isinstance(value, Mapping | tuple):  # A Gather of several arguments gives a tuple.
        named = dict(value if isinstance(value, Mapping) else enumerate(value))
        columns: list[Any] = list(map(_cells, named.values()))
        is_even = None not in columns and len(set(map(len, columns))) == 1
        return (list(named), list(zip(*columns, strict=True))) if is_even else None
    if not (isinstance(value, list) or getattr(value, "ndim", 0) == 2) or not len(value):
        return None
    rows, header = list(value[:_MOST_ROWS]), None
    if all(isinstance(row, Mapping) for row in rows):
        header = list(dict.fromkeys(key for row in rows for key in row))
        rows = [[row.get(key, "") for key in header] for row in rows]
    found: list[Any] = list(map(_cells, rows))
    return None if None in found else (header or list(range(max(map(len, found)))), found)


def _markdown(header: list[Any], rows: list[Any]) -> str:
    def line(cells: Any) -> str:
        texts = (str(cell.item() if hasattr(cell, "item") else cell) for cell in cells)
        return f"| {' | '.join(map(_in_a_cell, texts))} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows[:_MOST_ROWS])])


def _is_plain(text: str) -> bool:
    """TensorBoard reads text as Markdown, which leaves such a line as it is."""
    return not re.search(r"[*`#<>&|\[\\\n\r\t]|\b_|_\b|  |^[ +]|^-[ -]|^\d+\. ", text)


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _verbatim(text: str) -> str:
    return text if _is_plain(text) else f"{_fence(text, 3)}\n{text}\n{_fence(text, 3)}"


def _in_a_cell(text: str) -> str:
    lines = text.splitlines()
    return "<br>".join(t if _is_plain(t) else f"{_fence(t, 1)} {t} {_fence(t, 1)}" for t in lines)
