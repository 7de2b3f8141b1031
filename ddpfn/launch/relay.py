"""Ranks' warnings and log records, which the caller's own filters and handlers then deal with."""

import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ddpfn.util.exceptions import Packed


class _Warning(NamedTuple):
    warning: Packed
    file: str
    line: int
    module: str


class _Record(NamedTuple):
    fields: dict[str, Any]
    #: The first logger whose handlers have not had it.
    logger: str


def log_levels() -> dict[str, int]:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    real = (logger for logger in loggers if isinstance(logger, logging.Logger))
    return {one.name: one.level for one in real if one.level or one is logging.root}


class Sender(logging.Handler):
    """The rank's end."""

    def __init__(self, send: Callable[[_Warning | _Record], object]) -> None:
        super().__init__()
        self._send = send

    def install(self, levels: dict[str, int]) -> None:
        warnings.filterwarnings("default", category=DeprecationWarning)
        # Python would warn at each loader worker, because of the threads that ddpfn starts.
        warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
        warnings.showwarning = self._show_warning  # type: ignore[assignment]
        logging.root.handlers[:] = [self]
        for name, level in levels.items() - log_levels().items():
            logging.getLogger(name).setLevel(level)

    def _pass_on(self, remark: _Warning | _Record, text: str) -> None:
        try:
            self._send(remark)
        except OSError:  # A loader worker's datagram is too small for it.
            sys.stderr.write(text)

    def _show_warning(self, message: Any, category: Any, file: str, line: int, *_: Any) -> None:
        modules = sys.modules.copy().items()
        names = (n for n, m in modules if getattr(m, "__dict__", {}).get("__file__") == file)
        packed = Packed.of(message if isinstance(message, Warning) else category(message))
        text = warnings.formatwarning(message, category, file, line)
        self._pass_on(_Warning(packed, file, line, next(names, "__main__")), text)

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        plain = {k: v for k, v in vars(record).items() if isinstance(v, str | int | float)}
        # A module that adds a handler when it is imported has done so in the caller too.
        logger = first = logging.getLogger(record.name)
        while logger.parent is not None:
            if any(type(handler) is not logging.NullHandler for handler in logger.handlers):
                first = logger.parent
            logger = logger.parent
        fields = {**plain, "msg": text, "exc_text": None, "stack_info": None}
        self._pass_on(_Record(fields, first.name), f"{text}\n")


class Receiver:
    """The caller's end."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, str, int]] = set()

    def __call__(self, remark: _Warning | _Record) -> None:
        if isinstance(remark, _Record):
            logger, record = logging.getLogger(remark.logger), logging.makeLogRecord(remark.fields)
            wanted = logger.hasHandlers() or logger.name == record.name
            if wanted and logging.root.manager.disable < record.levelno:
                logger.handle(record)
        elif (key := (remark.warning.summary, remark.file, remark.line)) not in self._warned:
            self._warned.add(key)
            warning = remark.warning.unpacked(UserWarning)
            warnings.warn_explicit(warning, type(warning), remark.file, remark.line, remark.module)
