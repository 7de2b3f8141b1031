"""What a run shows while it goes: progress, log rows and outputs, all in the caller's process."""

import os
import sys
import time
import warnings
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from ddpfn.checkpoint import logged
from ddpfn.core.settings import Settings
from ddpfn.util import arguments

_LINE_EVERY = 30.0


class Progress(NamedTuple):
    step: int
    total: int | None
    #: As `timing.figures`, of the steps since the last of these.
    timing: dict[str, float]
    latest: dict[str, Any]
    log: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    remarks: list[str]


def is_shown(where: str, progress: bool | None) -> bool:
    if progress is None:
        return "PYTEST_CURRENT_TEST" not in os.environ
    return arguments.flag(where, "progress", progress)


def _last_step(sink: Any, otherwise: int) -> int:
    try:
        return sink._last_step()
    except (AttributeError, OSError, ValueError, LookupError):
        return otherwise


class Reporter:
    def __init__(self, settings: Settings, shown: bool) -> None:
        logging, saves = settings.logging, settings.checkpoints
        self._sinks = logging.sinks if logging else ()
        self._folder = saves.folder if saves and logging else None
        self._take: Any = settings.outputs and settings.outputs.sink
        self._had: list[int] | None = None
        self._start: int | None = None
        self._shown = shown
        self._bar: Any = None
        self._first: Progress | None = None
        self._unprinted: Progress | None = None
        self._began = self._printed = 0.0
        self._has_failed = False
        self._timing: dict[str, float] = {}

    @property
    def listens(self) -> bool:
        """Whether it has any use for a `Progress`. Waking it takes a core from a rank."""
        return self._shown or bool(self._sinks) or self._take is not None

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

    def __call__(self, update: Progress) -> None:
        """After an error it does nothing more, so a resume gives the sinks what they lack."""
        if self._has_failed:
            return
        self._has_failed = True
        self._start = update.step if self._start is None else self._start
        if update.log:
            self._log(update.log)
        for outputs in update.outputs:
            self._take(outputs)
        if self._shown:
            for remark in update.remarks:
                self.write(sys.stderr, f"{remark}\n")
            self._show(update._replace(outputs=[]))
        self._has_failed = False

    def _log(self, rows: list[dict[str, Any]]) -> None:
        """A resumed run offers its whole history, of which each sink gets what it has not had."""
        if self._had is None:
            self._had = self._rows_had()
        for row in rows:
            for number, sink in enumerate(self._sinks, 1):
                # The row of step 0 comes only from a run that begins there, and is not marked.
                if row["step"] > self._had[number - 1] or self._had[number - 1] == 0:
                    sink(dict(row))
                    if self._folder is not None and row["step"] >= max(1, *self._had):
                        done = number if number < len(self._sinks) else logged.ALL
                        logged.write(self._folder, row["step"], done)

    def _rows_had(self) -> list[int]:
        """For each sink, the step of the last row that it was given."""
        if self._folder is None:
            return [0] * len(self._sinks)
        if (mark := logged.read(self._folder)) is not None:
            logged.write(self._folder, *mark)  # On a full disk this fails before a sink writes.
            return [mark[0] - (number >= mark[1]) for number in range(len(self._sinks))]
        warnings.warn(
            f"with_logging: the record in {self._folder} of what was logged is damaged. CSV and "
            f"JSONLines go on from their last rows, and other sinks from step {self._start}.",
            stacklevel=1,
        )
        return [_last_step(sink, self._start or 0) for sink in self._sinks]

    def _show(self, update: Progress) -> None:
        now, self._timing = time.monotonic(), update.timing or self._timing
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

    def _figures(self, update: Progress) -> str:
        timing, parts = self._timing, []
        if timing:
            seconds, speed = timing["step_seconds"], timing["rows_per_second"]
            parts += [f"{seconds:.3g} s/step", f"{speed:,.{int(speed < 100)}f} rows/s"]
            parts.append(f"{timing['data_wait_seconds'] / (seconds or 1):.0%} waiting for data")
        if "padding_share" in timing:
            parts.append(f"{timing['padding_share']:.0%} padding")
        return ", ".join([*parts, *(f"{key}={value:.4g}" for key, value in update.latest.items())])

    def _print_line(self, update: Progress) -> None:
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
