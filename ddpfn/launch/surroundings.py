"""What a fresh rank takes over from the caller, other than the step."""

import contextlib
import importlib
import importlib.util
import linecache
import multiprocessing
import os
import sys
import tempfile
import warnings
from typing import Any, Self

import attrs
import numpy as np
import torch

from ddpfn.launch import relay
from ddpfn.util.exceptions import SplitWarning

#: Switches that change results, as an owner and its attributes.
_SWITCHES = (
    (torch.backends.cudnn, ("enabled", "benchmark", "deterministic", "allow_tf32")),
    (torch.backends.cuda.matmul, ("allow_tf32",)),
    (torch.backends.mkldnn, ("enabled",)),
    (torch.backends, ("fp32_precision",)),
    (torch.backends.cuda.matmul, ("fp32_precision", "allow_bf16_reduced_precision_reduction")),
    *(
        (getattr(backend, part), ("fp32_precision",))
        for backend, parts in (
            (torch.backends.cudnn, ("conv", "rnn")),
            (torch.backends.mkldnn, ("matmul", "conv", "rnn")),
        )
        for part in parts
    ),
)
_CELLS = ("<ipython", "<python-input", "<stdin", "<doctest")


@attrs.frozen
class Surroundings:
    directory: str
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    #: None on a system that does not tie processes to cores.
    cores: set[int] | None
    #: Where the caller found its modules: a file or None, and a package's folders or None.
    modules: dict[str, tuple[str | None, list[str] | None]]
    #: The source of notebook cells, for tracebacks and the debugger.
    cells: dict[str, Any]
    log_levels: dict[str, int]
    switches: dict[Any, Any]
    start_method: str
    #: The caller's filters for `SplitWarning`, so that a strict one stops a rank before it updates.
    filters: list[Any]

    @classmethod
    def here(cls) -> Self:
        modules = {}
        for name, module in sys.modules.copy().items():
            held = getattr(module, "__dict__", {})
            file, folders = held.get("__file__"), held.get("__path__")
            if isinstance(file, str) and "site-packages" in file:
                continue
            if name != "__main__" and (isinstance(file, str) or isinstance(folders, list)):
                modules[name] = (file, folders if isinstance(folders, list) else None)
        cells = {
            name: entry
            for name, entry in linecache.cache.copy().items()
            if len(entry) == 4 and (name.startswith(_CELLS) or "ipykernel_" in name)
        }
        return cls(
            directory=os.getcwd(),
            environment=dict(os.environ),
            path=list(map(str, sys.path)),
            argv=list(sys.argv),
            cores=os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,
            modules=modules,
            cells=cells,
            log_levels=relay.log_levels(),
            switches=_switches(),
            start_method=_start_method(),
            filters=[
                ("error" if action == "error" else "always", text, SplitWarning, *place)
                for action, text, category, *place in warnings.filters
                if issubclass(SplitWarning, category)
            ],
        )

    def enter(self) -> None:
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update(self.environment)
        tempfile.tempdir = None
        self.take_cores()
        sys.path[:], sys.argv[:] = self.path, self.argv
        importlib.invalidate_caches()
        sys.meta_path.append(self)
        linecache.cache.update(self.cells)
        multiprocessing.set_start_method(self.start_method, force=True)
        warnings.filters[:0] = self.filters  # type: ignore[index]
        ours = _switches()
        for key, value in self.switches.items():
            if value == ours.get(key):
                continue
            if isinstance(key, str):
                _FUNCTIONS[key][1](value)
            else:
                setattr(_SWITCHES[key[0]][0], key[1], value)

    def take_cores(self) -> None:
        if self.cores is not None:
            os.sched_setaffinity(0, self.cores)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """Finds what the caller loaded by other means than `sys.path`, as pytest may."""
        if name not in self.modules:
            return None
        file, folders = self.modules[name]
        if file is not None:
            return importlib.util.spec_from_file_location(
                name, file, submodule_search_locations=folders
            )
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = folders
        return spec


def _start_method() -> str:
    """Only fork, which is not Python 3.14's default, gives a script's classes to a worker."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen if chosen not in (None, multiprocessing.get_all_start_methods()[0]) else "fork"


#: Switches that have a function to read them and one to set them.
_FUNCTIONS: dict[str, tuple[Any, Any]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "fast path": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    **{
        kind: (
            getattr(torch.backends.cuda, f"{kind}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kind}_sdp"),
        )
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    "sharing": (
        torch.multiprocessing.get_sharing_strategy,
        torch.multiprocessing.set_sharing_strategy,
    ),
    "recursion": (sys.getrecursionlimit, sys.setrecursionlimit),
    "NumPy's errors": (np.geterr, lambda modes: np.seterr(**modes)),
}


def _switches() -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    # torch has an old and a new way to set TF32, and refuses to read one after the other is used.
    for name, (read, _) in _FUNCTIONS.items():
        with contextlib.suppress(RuntimeError):
            found[name] = read()
    for number, (owner, names) in enumerate(_SWITCHES):
        for name in names:
            with contextlib.suppress(RuntimeError, AttributeError):
                found[number, name] = getattr(owner, name)
    return found
