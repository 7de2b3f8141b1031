"""The parts of a `DataLoader` that both kinds of dataset share."""

import functools
import signal
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ddpfn import scope


def _as_is(batch: Any) -> Any:
    return batch


def _start_worker(dataset: Any, users: Any, outlive_sigterm: bool, worker: int) -> None:
    if outlive_sigterm:  # A scheduler signals every process, and the rank has yet to save.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The user's code expects its own dataset there, not our view of it.
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if users is not None:
        users(worker)


def loader(view: Any, dataset: Any, options: Mapping[str, Any], here: scope.Scope) -> Any:
    """A loader over `view`, each item of which is a finished batch from `dataset`."""
    options = {name: value for name, value in options.items() if name != "collate_fn"}
    if options.get("num_workers"):
        saves = bool(here.get("with_checkpoints"))
        users = options.get("worker_init_fn")
        options["worker_init_fn"] = functools.partial(_start_worker, dataset, users, saves)
        # Other start methods cannot pickle a dataset that came from a script or a notebook.
        options.setdefault("multiprocessing_context", "fork")
    return DataLoader(view, batch_size=None, collate_fn=_as_is, **options)
