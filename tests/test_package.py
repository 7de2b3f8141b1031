"""The package installs and runs outside the checkout, and its imports run down the layers."""

import ast
import shutil
import subprocess

import pytest
from support import ROOT, python

import ddpfn


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_example_runs_from_an_installed_package(tmp_path, source):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "ddpfn", copy / "ddpfn", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", copy)
        [target] = (copy / "dist").iterdir()
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email= commit -m test"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True, capture_output=True)
        target = f"git+{copy.as_uri()}"
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    python("-m", "pip", "install", *offline, "--target", site, target)
    shutil.rmtree(copy)
    program = (ROOT / "examples/digits.py").read_text() + "print(ddpfn.__file__)"
    out = python("-", stdin=program, cwd=tmp_path, PYTHONPATH=str(site))
    assert "Held-out accuracy: 9" in out and str(site) in out
    assert (site / "ddpfn/py.typed").exists()


#: From the bottom up. A part may import those in earlier rows, and itself.
ORDER = [
    "util",
    "comm",
    "launch",
    "core",
    "checkpoint data gradients",
    "run",
    "transforms",
    "testing logs stored_names",
    "__init__",
]


def test_imports_run_down_the_layers():
    height = {part: row for row, parts in enumerate(ORDER) for part in parts.split()}
    wrong = []
    for path in (ROOT / "ddpfn").rglob("*.py"):
        part = path.relative_to(ROOT / "ddpfn").with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ddpfn"):
                names = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                wrong += [(path.name, n) for n in names if n != part and height[n] >= height[part]]
    assert wrong == []


@pytest.mark.parametrize("module", [ddpfn, ddpfn.testing, ddpfn.logs])
def test_every_public_name_has_a_docstring(module):
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
