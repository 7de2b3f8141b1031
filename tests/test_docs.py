"""The code in the README and the manual runs, and prints what they say."""

import ast
import difflib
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


def migrating(title):
    """The program of that title on the page, with the start that they share."""
    found = blocks(ROOT / "docs/migrating.md")
    return found[0][1] + next(code for name, code, _ in found if f'"{title}"' in name)


def under_torchrun(code, folder):
    # gloo aborts a process that exits while its threads still hold the last collective's tensors.
    path = script(folder, code + "import time; time.sleep(0.5)")
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"
    return python(*launcher, path, cwd=folder, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
@pytest.mark.parametrize("title", ["DDP", "Fabric", "Accelerate"])
def test_the_peers_print_what_ddpfn_does(title, tmp_path):
    assert under_torchrun(migrating(title), tmp_path) == blocks(ROOT / "docs/migrating.md")[-1][2]


@pytest.mark.slow
def test_the_ported_script_prints_what_ddps_does(tmp_path):
    before = under_torchrun(migrating("before"), tmp_path)
    assert len(before.split()) == 3
    assert before == under_torchrun(migrating("after"), tmp_path)
    assert before == python(script(tmp_path, migrating("after")))


def test_the_lines_that_change_are_counted_rightly():
    lines = (filter(None, migrating(title).splitlines()) for title in ("before", "after"))
    signs = [line[0] for line in difflib.ndiff(*map(list, lines))]
    claim = f"{signs.count('-')} lines go and {signs.count('+')} come"
    assert claim in (ROOT / "docs/migrating.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_ported_lightning_module_trains_as_under_its_trainer(tmp_path):
    check = """
trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", barebones=True)
trainer.fit(original := Regressor(), DataLoader(training, 32))
torch.testing.assert_close(result.state.to_module().state_dict(), original.state_dict())
assert result.history[0]["error"] > 4 * result.history[0]["loss"]
print("alike")
"""
    assert "alike" in python(script(tmp_path, migrating("lightning") + check), cwd=tmp_path)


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
