"""The examples in the README and the docs run, and print what they show."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from onnxfix import _cli, _options

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(text(p))], ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "make_broken.py"), run_name="__main__")
    blocks = BLOCK.findall(text(page))
    if script := "\n".join(code for kind, code in blocks if kind == "python"):
        if "torch" in script:
            pytest.importorskip("torch")
        Path("page.py").write_text(script, "utf-8")
        done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    sessions = "".join(code for kind, code in blocks if kind == "console")
    for example in sessions.split("$ onnxfix ")[1:]:
        command, *shown = example.splitlines()
        assert _cli.main(shlex.split(command)) in (0, 1)
        printed = "".join(capsys.readouterr()).splitlines()
        assert [line for line in shown if line not in printed] == [], printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_every_option_is_in_the_reference():
    reference = text(ROOT / "docs" / "reference.md")
    flags = set(re.findall(r"--[a-z-]+", _cli._parser().format_help())) - {"--help"}
    assert [flag for flag in flags if flag not in reference] == []
    names = _options.DECLARED
    assert [n for n in names if n not in reference and n.replace("_", "-") not in reference] == []
