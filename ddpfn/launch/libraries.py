"""The installed libraries that the launch server imports once, so that ranks need not.

Nothing shows whether an import has started a native thread that holds a lock, which a fork would
never release. So only the libraries below are kept. DataLoader workers fork them every day.
pytest is among them because a rank imports the test file that its step is in.
"""

import atexit
import contextlib
import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterable

import torch

from ddpfn.util import frames

_KEPT = {"datasets", "peft", "pytest", "timm", "torchmetrics", "torchvision", "transformers"}
#: How the names begin of the variables that they read when they are imported.
VARIABLES = (
    "ACCELERATE_|DATASETS_|HF_|HOME$|HUGGING|PEFT_|TIMM_|TOKENIZERS_|TRANSFORMERS_|USE_|XDG_"
)


def wanted(modules: Iterable[str]) -> dict[str, str]:
    """Those of the caller's `modules` that are worth keeping, each with the file of its package."""
    # An import may touch the accelerator's driver, which no fork could then use.
    if sys.platform != "linux" or torch.accelerator.current_accelerator(check_available=True):
        return {}
    packages = {name: name.partition(".")[0] for name in modules}
    files = {
        n: getattr(sys.modules.get(p), "__file__", None) for n, p in packages.items() if p in _KEPT
    }
    return {
        name: file for name, file in sorted(files.items()) if file and frames.is_installed(file)
    }


def keep(modules: dict[str, str]) -> None:
    """Import what `wanted` has named. A rank reports any failure, when it tries again."""
    for name in (new := [name for name in modules if name not in sys.modules]):
        with contextlib.suppress(Exception):
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec is not None and spec.origin == modules[name]:
                importlib.import_module(name)
    if new:
        prepare_to_fork()


def prepare_to_fork() -> None:
    """Make what has been imported cheap and safe to fork."""
    atexit._clear()
    gc.freeze()  # Collections in the ranks would otherwise copy every page of these objects.
