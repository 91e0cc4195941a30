"""What version 1 wrote stays readable. Never edit the two fixtures; add new ones."""

import json
from pathlib import Path

import pytest

import onnxfix
from tests.helpers import codes, graph
from tests.interface.models import assert_dense, dense

REPORT_1 = """{
 "version": 1,
 "outcome": "refused",
 "findings": [
  {"code": "baked-reshape", "node": "flatten", "status": "found",
   "message": "Reshape holds the traced size", "before": "[1, 12]", "after": "[batch, 12]",
   "advice": null, "id": null, "choices": []},
  {"code": "adaptive-pool", "node": "pool", "status": "refused",
   "message": "the pool may have been adaptive", "before": null, "after": null,
   "advice": "choose with --assume 'pool=window|adaptive'", "id": "pool",
   "choices": ["window", "adaptive"]}
 ],
 "axes": [
  {"name": "batch", "evidence": "verified", "batch": true, "traced": 1,
   "limits": {"min": 1, "max": null, "multiple_of": 1, "remainder": 0},
   "tried": [1, 3], "checked_against": ["the original, sample by sample"]},
  {"name": "height", "evidence": "inferred", "batch": false, "traced": 33,
   "limits": {"min": 33, "max": 257, "multiple_of": 32, "remainder": 1},
   "tried": [33, 97], "checked_against": []}
 ],
 "inputs": {"x": ["batch", 3, "height"], "unranked": null},
 "outputs": {"y": ["batch", null]},
 "suggestion": ["--shape", "x:batch,3,33"]
}"""
METADATA_1 = (
    '{"version": 1, "axes": [{"name": "batch", "evidence": "verified", '
    '"limits": {"min": 1, "max": null, "multiple_of": 1, "remainder": 0}}]}'
)


def holds(new, old):
    """Whether `new` has everything that `old` has. It may have further keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_a_stored_report_opens_whole():
    report = onnxfix.Report.from_json(REPORT_1)
    assert holds(json.loads(report.to_json()), json.loads(REPORT_1))
    assert onnxfix.Report.from_json(report.to_json().encode()) == report
    assert codes(report, "found", "refused") == {"baked-reshape", "adaptive-pool"}
    assert [size for size in range(300) if report.axes[1].accepts(size)] == [*range(33, 258, 32)]
    assert "a multiple of 32 plus 1" in str(report)


def test_a_report_of_a_later_version_asks_for_an_upgrade():
    with pytest.raises(onnxfix.InputError, match="upgrade"):
        onnxfix.Report.from_json(REPORT_1.replace('"version": 1', '"version": 2'))


@pytest.mark.parametrize("text", ["", "[]", "null", '{"version": 1}', REPORT_1[:200], b"\xff"])
def test_other_text_is_no_report(text):
    with pytest.raises(onnxfix.InputError, match="not an onnxfix report"):
        onnxfix.Report.from_json(text)


def entries(model):
    return [json.loads(entry.value) for entry in model.metadata_props if entry.key == "onnxfix"]


def test_the_metadata_entry_is_written_as_version_1_wrote_it():
    assert holds(entries(onnxfix.repair(dense())), [json.loads(METADATA_1)])


@pytest.mark.parametrize("stored", [METADATA_1, '{"version": 99}', "not JSON"])
def test_a_stored_metadata_entry_opens_and_is_never_trusted(stored):
    model = dense("batch")
    model.metadata_props.add(key="onnxfix", value=stored)
    fixed, report = onnxfix.repair_with_report(model)
    assert codes(report) == {"baked-reshape"}
    assert holds(entries(fixed), [json.loads(METADATA_1)])
    assert_dense(fixed)


STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("path", sorted(STORED.glob("report-*.json")), ids=lambda path: path.stem)
def test_the_report_of_each_release_opens_whole(path):
    report = onnxfix.Report.from_json(path.read_bytes())
    assert holds(json.loads(report.to_json()), json.loads(path.read_bytes()))
    assert "verified  seq" in str(report)


@pytest.mark.parametrize("path", sorted(STORED.glob("metadata-*.json")), ids=lambda path: path.stem)
def test_the_metadata_of_each_release_is_read_and_kept(path):
    model = graph(["batch", "seq"], "y = Relu(x)", "float[batch,seq] y")
    model.metadata_props.add(key="onnxfix", value=path.read_text("utf-8"))
    assert entries(onnxfix.repair(model)) == [json.loads(path.read_bytes())]
    onnxfix.repair(model, shapes={"x": [2, 14]}, require="verified")
