"""A sample of the generated programs: repairs are made, and what is verified is right."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAMS = 40
RIGHT = 16  # of these, with every axis freed; most of the others are ambiguous on purpose


def cases(mode, folder, start=0, count=PROGRAMS):
    command = [sys.executable, "-m", "benchmarks.generated", "--mode", mode, "--jobs", "1"]
    command += ["--start", str(start), "--programs", str(count), "--json", folder / "cases.json"]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    return [case | case["outcome"] for case in json.loads((folder / "cases.json").read_text())]


def test_a_batch_of_independent_rows_is_freed_and_verified(tmp_path):
    found = cases("batch", tmp_path)
    independent = [case for case in found if case["independent"]]
    assert len(independent) > PROGRAMS // 2
    assert [case for case in independent if case["verdict"] != "right"] == []
    assert sum(case["evidence"] == "verified" for case in independent) >= 0.8 * len(independent)
    assert [case for case in found if case["verdict"] not in ("right", "refused")] == []


def test_three_exports_settle_nearly_every_program(tmp_path):
    verdicts = [case["verdict"] for case in cases("exports", tmp_path)]
    assert set(verdicts) <= {"right", "limited", "refused"}
    assert verdicts.count("refused") <= 2


def test_other_axes_are_freed_and_none_is_verified_wrongly(tmp_path):
    found = cases("all", tmp_path)
    assert sum(case["verdict"] == "right" for case in found) >= RIGHT
    assert [case for case in found if case["verdict"] in ("crash", "broken")] == []
    assert [c for c in found if c["verdict"] == "misverified"] == []


def test_a_joint_limit_is_reported_where_the_limits_of_its_axes_are_widened(tmp_path):
    (case,) = cases("exports", tmp_path, start=4100740, count=1)
    assert "together  height*width <= 50" in case["details"]


def test_a_reading_that_leaves_a_split_an_empty_axis_is_no_crash(tmp_path):
    (case,) = cases("all", tmp_path, start=2604368, count=1)
    assert case["verdict"] in ("right", "refused")


@pytest.mark.parametrize(
    ("mode", "seed"),
    [("exports", 4100156), ("all", 4101892)],
    ids=["a quotient that fits three exports by chance", "an answer that fits no repaired node"],
)
def test_a_program_that_once_went_wrong(mode, seed, tmp_path):
    (case,) = cases(mode, tmp_path, start=seed, count=1)
    assert case["verdict"] in ("right", "limited", "refused")
