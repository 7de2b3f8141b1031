"""The package installs and runs outside the checkout, and its imports run down the layers."""

import ast
import graphlib
import shutil
import subprocess
import sys

import pytest
from support import ROOT, environment, python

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


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_gpu_command_works_without_a_gpu_and_times_nothing():
    command = [ROOT / ".ci/gpu", "-k", "full_device or transformers"]
    env = environment(PYTHON=sys.executable)
    out = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert "no GPU" in out and " passed" in out and "|" not in out


#: From the bottom up. A part may import those in earlier rows, and itself.
ORDER = [
    "util",
    "comm",
    "launch metrics",
    "core",
    "state",
    "virtual",
    "step",
    "loss",
    "gradients",
    "wrappers checks",
    "train",
    "data checkpoint",
    "run",
    "transforms",
    "testing logs stored_names",
    "__init__",
]


def module_file(name):
    path = ROOT.joinpath(*name.split("."))
    return next((p for p in (path.with_suffix(".py"), path / "__init__.py") if p.exists()), None)


def imports():
    """The files of the package that each one imports: for types and inside functions too."""
    graph = {path: set() for path in (ROOT / "ddpfn").rglob("*.py")}
    for path, found in graph.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                found.update(module_file(a.name) for a in node.names if a.name[:5] == "ddpfn")
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                for alias in node.names if node.module.startswith("ddpfn") else ():
                    found.add(
                        module_file(f"{node.module}.{alias.name}") or module_file(node.module)
                    )
    return graph


def test_no_files_import_each_other_in_a_circle():
    graph = imports()
    assert sum(map(len, graph.values())) > 500
    graphlib.TopologicalSorter(graph).prepare()  # Its error lists the circle.


def test_imports_run_down_the_layers():
    def part(path):
        return path.relative_to(ROOT / "ddpfn").with_suffix("").parts[0]

    height = {name: row for row, names in enumerate(ORDER) for name in names.split()}
    pairs = {(part(path), part(other)) for path, found in imports().items() for other in found}
    assert [(a, b) for a, b in pairs if a != b and height[b] >= height[a]] == []


@pytest.mark.parametrize("module", [ddpfn, ddpfn.testing, ddpfn.logs])
def test_every_public_name_has_a_docstring(module):
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
