"""What a fresh rank takes over from the caller, other than the step."""

import contextlib
import importlib
import importlib.util
import linecache
import os
import sys
import tempfile
from typing import Any, Self

import attrs
import torch

from ddpfn.runner import remarks

#: Switches that change results, as an owner and its attributes.
_SWITCHES = (
    (torch.backends.cudnn, ("enabled", "benchmark", "deterministic", "allow_tf32")),
    (torch.backends.cuda.matmul, ("allow_tf32",)),
    (torch.backends.mkldnn, ("enabled",)),
    (torch.backends, ("fp32_precision",)),
)
_CELLS = ("<ipython", "<python-input", "<stdin", "<doctest")


@attrs.frozen
class Surroundings:
    directory: str
    environment: dict[str, str]
    path: list[str]
    argv: list[str]
    cores: set[int]
    #: Where the caller found its modules: a file or None, and a package's folders or None.
    modules: dict[str, tuple[str | None, list[str] | None]]
    #: The source of notebook cells, for tracebacks and the debugger.
    cells: dict[str, Any]
    log_levels: dict[str, int]
    torch_settings: dict[Any, Any]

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
            cores=os.sched_getaffinity(0),
            modules=modules,
            cells=cells,
            log_levels=remarks.log_levels(),
            torch_settings=_torch_settings(),
        )

    def enter(self) -> None:
        os.chdir(self.directory)
        os.environ.clear()
        os.environ.update(self.environment)
        tempfile.tempdir = None
        os.sched_setaffinity(0, self.cores)
        sys.path[:], sys.argv[:] = self.path, self.argv
        importlib.invalidate_caches()
        sys.meta_path.append(self)
        linecache.cache.update(self.cells)
        ours = _torch_settings()
        for key, value in self.torch_settings.items():
            if value == ours.get(key):
                continue
            if isinstance(key, str):
                _SETTERS[key](value)
            else:
                setattr(_SWITCHES[key[0]][0], key[1], value)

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


_SETTERS: dict[str, Any] = {
    "dtype": torch.set_default_dtype,
    "deterministic": torch.set_deterministic_debug_mode,
    "anomaly": torch.set_anomaly_enabled,
    "matmul": torch.set_float32_matmul_precision,
}


def _torch_settings() -> dict[Any, Any]:
    found: dict[Any, Any] = {
        "dtype": torch.get_default_dtype(),
        "deterministic": torch.get_deterministic_debug_mode(),
        "anomaly": torch.is_anomaly_enabled(),
    }
    # torch has an old and a new way to set TF32, and refuses to read one after the other is used.
    with contextlib.suppress(RuntimeError):
        found["matmul"] = torch.get_float32_matmul_precision()
    for number, (owner, names) in enumerate(_SWITCHES):
        for name in names:
            with contextlib.suppress(RuntimeError, AttributeError):
                found[number, name] = getattr(owner, name)
    return found
