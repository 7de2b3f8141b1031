"""What a run shows while it goes: progress and log rows, both in the caller's process."""

import bisect
import os
import sys
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, TextIO

import numpy as np
from tqdm import tqdm

from ddpfn.checkpoint.record import Record
from ddpfn.step import Step

_LINE_EVERY = 30.0
_MARK = ".ddpfn-logged"


class Update(NamedTuple):
    step: int
    total: int | None
    #: The rows done since this process began.
    rows: int
    latest: dict[str, Any]
    log: list[dict[str, Any]]


def numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that are single numbers, as Python's own."""
    plain = {k: v.item() if getattr(v, "shape", None) == () else v for k, v in values.items()}
    return {
        key: value for key, value in plain.items() if isinstance(value, int | float | np.number)
    }


def log_rows(record: Record, after: int, every: int) -> list[dict[str, Any]]:
    """One row for each step since `after` that is due, ended an epoch, or has logged values."""
    rows = []
    for step in range(after + 1, len(record.history) + 1):
        epoch = bisect.bisect_left(record.epoch_ends, step)
        ended = record.epoch_ends[epoch : epoch + 1] == [step]
        at = bisect.bisect_left(record.logged_at, step)
        if ended or step % every == 0 or record.logged_at[at : at + 1] == [step]:
            values = record.history[step - 1]
            whole = numbers(record.epochs[epoch]) if ended else {}
            row = {"step": step, "epoch": epoch} | {f"epoch_{k}": v for k, v in whole.items()}
            if taken := row.keys() & values.keys():
                raise ValueError(
                    f"with_logging: {min(taken)!r} is a column of its own. Rename that metric."
                )
            rows.append({"step": step, "epoch": epoch} | values | row)
    return rows


class Reporter:
    def __init__(self, step: Step, progress: bool | None) -> None:
        logging, saves = step.get("with_logging"), step.get("with_checkpoints")
        self._sinks = logging.sinks if logging else ()
        self._mark = saves.folder / _MARK if saves and logging else None
        self._logged: int | None = None
        self._shown = "PYTEST_CURRENT_TEST" not in os.environ if progress is None else progress
        self._bar: Any = None
        self._first: Update | None = None
        self._unprinted: Update | None = None
        self._began = self._printed = 0.0

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._unprinted is not None:
            self._print_line(self._unprinted)

    def write(self, stream: TextIO, text: str) -> None:
        """Pass on the ranks' output without tearing the bar."""
        if self._bar is not None:
            self._bar.clear()
        stream.write(text)
        stream.flush()
        if self._bar is not None and text.endswith("\n"):
            self._bar.refresh()

    def __call__(self, update: Update) -> None:
        if update.log:
            self._log(update.log)
        if self._shown:
            self._show(update)

    def _log(self, rows: list[dict[str, Any]]) -> None:
        """A resumed run offers its whole history. The mark says how much the sinks have had."""
        if self._logged is None:
            known = self._mark is not None and self._mark.exists()
            self._logged = int(self._mark.read_bytes() or 0) if self._mark and known else 0
        for row in rows:
            if row["step"] > self._logged:
                for sink in self._sinks:
                    sink(dict(row))
                if self._mark is not None:
                    fd = os.open(self._mark, os.O_WRONLY | os.O_CREAT, 0o666)
                    os.write(fd, b"%20d" % row["step"])  # In place, so a kill cannot empty it.
                    os.close(fd)

    def _show(self, update: Update) -> None:
        now = time.monotonic()
        if self._first is None:
            self._first, self._began, self._printed = update, now, now
            if update.step:
                print(f"Resuming from the checkpoint of step {update.step}.", file=sys.stderr)
            if update.step == update.total:
                self._shown = False
                return
            notebook = type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))
            if notebook or sys.stderr.isatty():
                file = sys.stdout if notebook else sys.stderr
                self._bar = tqdm(
                    initial=update.step,
                    total=update.total,
                    unit="step",
                    file=file,
                    dynamic_ncols=True,
                )
        else:
            self._unprinted = update
        if self._bar is not None:
            self._bar.set_postfix_str(self._figures(update), refresh=False)
            self._bar.update(update.step - self._bar.n)
        elif self._unprinted is not None and now - self._printed >= _LINE_EVERY:
            self._print_line(self._unprinted)

    def _figures(self, update: Update) -> str:
        speed = update.rows / max(time.monotonic() - self._began, 1e-9)
        values = [f"{key}={value:.4g}" for key, value in update.latest.items()]
        return ", ".join([f"{speed:,.{int(speed < 100)}f} rows/s", *values])

    def _print_line(self, update: Update) -> None:
        assert self._first is not None
        self._printed, self._unprinted = time.monotonic(), None
        layout = (
            "step {n}/{total} [{elapsed}<{remaining}" if update.total else "step {n} [{elapsed}"
        )
        line = tqdm.format_meter(
            update.step,
            update.total,
            self._printed - self._began,
            initial=self._first.step,
            postfix=self._figures(update),
            bar_format=layout + "{postfix}]",
        )
        print(line, file=sys.stderr, flush=True)
