"""A `DataLoader` over finished batches, whose workers' failures reach the rank.

A worker pickles what it sends on a thread whose errors reach no one, and the loader then waits for
ever. So batches and exceptions are pickled here first, where a failure can be sent in their place.
"""

import contextlib
import functools
import multiprocessing.connection
import os
import pickle
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self, TypeVar

import attrs
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ddpfn.core import context
from ddpfn.data import untouched
from ddpfn.util import signals, torch_private
from ddpfn.util.exceptions import Packed

T = TypeVar("T")


class _Pickled:
    """Arrives as the batch itself."""

    def __init__(self, batch: Any) -> None:
        try:
            self._data = bytes(ForkingPickler.dumps(batch))
        except Exception as error:
            error.add_note(
                "A loader worker could not send its batch. It needs values that pickle, room in "
                "/dev/shm, and a TMPDIR of at most 75 bytes. Or set num_workers=0."
            )
            raise

    def __reduce__(self) -> Any:
        return pickle.loads, (self._data,)


@attrs.frozen
class _Raised:
    """torch's own wrapper keeps an exception's type only if it can be made from one string."""

    error: Packed
    notes: list[str]

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, SystemExit):
            worker: Any = get_worker_info()
            text = f"Loader worker {worker.id} called sys.exit({error.code!r})."
            error, cause = RuntimeError(text), error
            error.__cause__ = cause
        notes = vars(error).pop("__notes__", [])
        trace = "".join(traceback.format_exception(error)).rstrip()
        return cls(Packed.of(error, by_name=True), [*notes, f"In a loader worker:\n{trace}"])


def _opened(batches: Generator[Any, None, None]) -> Iterator[Any]:
    # Or the error's traceback would keep the workers, and collecting it would wait 5 s for each.
    with contextlib.closing(batches):
        for sent in batches:
            if isinstance(sent, _Raised):
                error = sent.error.unpacked(RuntimeError)
                vars(error)["__notes__"] = sent.notes
                raise error
            yield sent


class _InWorker:
    def __init__(self, view: Any) -> None:
        self.view = view
        #: What `worker_init_fn` raised.
        self.failed: _Raised | None = None

    def __getitem__(self, key: Any) -> _Pickled | _Raised:
        try:
            return self.failed or _Pickled(self.view[key])
        except (Exception, SystemExit) as error:
            return _Raised.of(error)


class _StreamInWorker(_InWorker, IterableDataset[Any]):
    def __iter__(self) -> Iterator[_Pickled | _Raised]:
        try:
            yield from [self.failed] if self.failed else map(_Pickled, self.view)
        except (Exception, SystemExit) as error:
            yield _Raised.of(error)


def _as_is(batch: Any) -> Any:
    return batch


def _start_worker(dataset: Any, users: Any, outlive_sigterm: bool, worker: int) -> None:
    if outlive_sigterm:
        signals.outlive_sigterm()
    info: Any = get_worker_info()
    ours = info.dataset
    object.__setattr__(info, "dataset", dataset)  # The user's code expects its own dataset there.
    try:
        if users is not None:
            users(worker)
    except (Exception, SystemExit) as error:
        ours.failed = _Raised.of(error)


def loader(view: Any, dataset: Any, options: Mapping[str, Any]) -> Callable[[], Iterator[Any]]:
    """A function that starts a pass over `view`, whose items are batches from `dataset`."""
    options = {name: value for name, value in options.items() if name != "collate_fn"}
    if options.get("num_workers"):
        view = (_StreamInWorker if isinstance(view, IterableDataset) else _InWorker)(view)
        users = options.get("worker_init_fn")
        options["worker_init_fn"] = functools.partial(
            _start_worker, dataset, users, signals.spares_workers()
        )
        # Other start methods cannot pickle a dataset that came from a script or a notebook.
        if hasattr(os, "fork"):
            options.setdefault("multiprocessing_context", "fork")
    batches = DataLoader(view, batch_size=None, collate_fn=_as_is, **options)
    return lambda: _opened(watched(iter(batches)))


def where_rows_load(job: Callable[[], T], dataset: Any, options: Mapping[str, Any]) -> T:
    """`job()`, which leaves the dataset as it was.

    It runs in a worker if there are any, since a dataset may count on being read only in those.
    """
    if not options.get("num_workers"):
        with untouched.restoring(dataset):
            return _Job(job)[0]
    kept = {k: options[k] for k in ("worker_init_fn", "multiprocessing_context") if k in options}
    [result] = loader(_Job(job), dataset, kept | {"num_workers": 1, "sampler": [0]})()
    return result


@attrs.frozen
class _Job:
    job: Callable[[], Any]

    def __getitem__(self, _: int) -> Any:
        with context.Context():  # The data must not depend on the rank that reads it.
            return self.job()


def watched(batches: Iterator[Any]) -> Generator[Any, None, None]:
    """`batches`, with an error that names a dead worker in place of whatever its death caused."""
    workers = torch_private.loader_workers(batches)
    try:
        yield from batches
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        cut_off = frame.f_globals.get("__package__") == multiprocessing.__name__
        if workers and cut_off and isinstance(error, OSError | EOFError):
            # A worker's sockets close some time before it has an exit code.
            ending = multiprocessing.connection.wait([w.sentinel for w in workers], timeout=30)
            for worker in workers:
                worker.join(30 if worker.sentinel in ending else 0)
        for number, worker in enumerate(workers):
            if code := worker.exitcode:
                raise RuntimeError(f"Loader worker {number} {signals.fate(code)}") from error
        raise
