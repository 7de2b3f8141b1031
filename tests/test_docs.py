"""The code in the README and the manual runs, and prints what they say."""

import ast
import re
import sys
import types

import pytest
from support import ROOT, free_port, python, script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python(.*?)\n(.*?)^```\n(?:```text\n(.*?)^```)?", re.M | re.S)


def blocks(page):
    """Each block's title, its code, and what it prints."""
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.stem)
def test_a_page_is_one_program(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    for title, code, printed in blocks(page):
        if not title:
            exec(compile(code, page.name, "exec"), vars(main))
            # Some releases of gloo announce each group that the page's own code makes.
            assert re.sub(r"(?s)\A\[Gloo\].*", "", capsys.readouterr().out) == printed


@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 2, 3], ids=["DDP", "Fabric", "Accelerate"])
def test_the_peers_print_what_ddpfn_does(number, tmp_path):
    found = blocks(ROOT / "docs/migrating.md")
    # gloo aborts a process that exits while its threads still hold the last collective's tensors.
    path = script(tmp_path, found[0][1] + found[number][1] + "import time; time.sleep(0.5)")
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    assert python(*launcher, path, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo") == found[-1][2]


def test_training_with_accumulation_and_validation_takes_at_most_fifteen_lines():
    code = blocks(ROOT / "docs/migrating.md")[-1][1]
    assert len([line for line in code.splitlines() if line]) <= 15


def test_every_message_in_troubleshooting_exists():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "ddpfn").rglob("*.py"))
    texts = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant
    )
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert len(messages) > 30 and [m for m in messages if m not in texts] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"\W+", "-", heading.lower()) for heading in headings]
