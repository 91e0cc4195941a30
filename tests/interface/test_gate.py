"""`--check` over several files and folders."""

import json
import os
import re
from pathlib import Path

import onnx
import pytest

import onnxfix
from onnxfix._cli import _parser, main
from onnxfix._verify import child
from tests.helpers import graph, weights


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("good/deep", "good/.venv", "empty"):
        Path(folder).mkdir(parents=True)
    healthy = graph(["batch", 512], "y = MatMul(x, w)", "float[batch,2] y", w=weights(512, 2))
    onnx.save(graph([1, 4], "y = Relu(x)"), "good/deep/STATIC.ONNX")
    onnx.save(healthy, "good/a.onnx", save_as_external_data=True, location="a.data")
    baked = graph(["batch", 4], "y = Reshape(x, to)", "float[batch,2,2] y", to=[1, 2, 2])
    onnx.save(baked, "baked.onnx")
    for junk in ("junk.onnx", "good/.venv/junk.onnx", "good/notes.txt"):
        Path(junk).write_text("<html>")


def test_a_folder_gives_one_line_for_each_healthy_model_and_starts_one_runtime(monkeypatch, capsys):
    launch, started = child._launch, []
    monkeypatch.setattr(child, "_launch", lambda log: started.append(log) or launch(log))
    assert main(["--check", "good", "./good/a.onnx"]) == 0
    paths = [os.path.join("good", "a.onnx"), os.path.join("good", "deep", "STATIC.ONNX")]
    expected = [*(f"{path}: No faults found." for path in paths), "2 of 2 passed."]
    assert (capsys.readouterr().out.splitlines(), len(started)) == (expected, 1)


def test_a_bad_file_is_reported_and_the_rest_go_on(capsys):
    assert main(["--check", "baked.onnx", "good", "-q"]) == 1
    assert capsys.readouterr().out.startswith("baked.onnx: Found 1 fault.")
    assert main(["--check", "junk.onnx", "empty", "baked.onnx", "good", "--report", "r"]) == 2
    printed = capsys.readouterr().out
    assert "an HTML page" in printed and "no .onnx file" in printed and "2 of 5 passed" in printed
    reports = list(map(onnxfix.Report.from_json, Path("r").read_text().splitlines()))
    outcomes = [(Path(report.model).name, report.outcome) for report in reports]
    assert outcomes[2:4] == [("baked.onnx", "faulty"), ("a.onnx", "unchanged")]
    assert reports[0].faults[0].code == "bad-input"


def test_json_lines_have_standard_output_to_themselves(capsys):
    assert main(["--check", "good", "--report", "-"]) == 0
    assert len([json.loads(line)["model"] for line in capsys.readouterr().out.splitlines()]) == 2


@pytest.mark.parametrize("target", ["good/a.onnx", "good/a.data"])
def test_the_report_replaces_no_model_and_no_weights(target):
    before = Path(target).read_bytes()
    assert main(["--check", "good", "--report", target]) == 2
    assert Path(target).read_bytes() == before


def test_the_pre_commit_hook_is_a_check_of_the_files_that_it_is_given():
    text = (Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text()
    fields = dict(re.findall(r"(\w+): (.*)", text))
    assert re.search(fields["files"], "good/deep/STATIC.ONNX")
    assert _parser().parse_args([*fields["entry"].split()[1:], "a.onnx", "b.onnx"]).check


@pytest.mark.parametrize("checked", [["baked.onnx"], ["baked.onnx", "junk.onnx"]])
@pytest.mark.parametrize("target", ["good/a.onnx", "good/a.data", "text.json", "text.onnxtxt"])
def test_a_report_replaces_no_model_that_is_not_checked_either(checked, target):
    for name in ("text.json", "text.onnxtxt"):
        onnx.save(graph([1, 4], "y = Relu(x)"), name)
    before = Path(target).read_bytes()
    assert main(["--check", "--report", target, *checked]) == 2
    assert Path(target).read_bytes() == before


def test_a_report_replaces_text_also_beside_a_bad_file():
    Path("log.txt").write_text("an earlier log")
    assert main(["--check", "junk.onnx", "baked.onnx", "--report", "log.txt"]) == 2
    assert len(Path("log.txt").read_text().splitlines()) == 2


def test_links_to_folders_are_followed_once(capsys):
    Path("elsewhere/inner").mkdir(parents=True)
    Path("baked.onnx").rename("elsewhere/a.onnx")
    Path("good/inner").symlink_to("../elsewhere/inner")
    assert main(["--check", "good/inner/../a.onnx", "good/a.onnx"]) == 1
    Path("good/linked").symlink_to("../elsewhere")
    Path("good/again").symlink_to(".")
    assert main(["--check", "good"]) == 1
    assert capsys.readouterr().out.endswith("2 of 3 passed.\n")
