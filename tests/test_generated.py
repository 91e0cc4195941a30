"""A sample of the generated programs: repairs are made, and what is verified is right."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.generated.choices import Choices
from benchmarks.generated.export import trace
from benchmarks.generated.program import draw
from benchmarks.generated.trial import trial

PROGRAMS = 40
RIGHT = 16  # of these, with every axis freed; most of the others are ambiguous on purpose


def cases(mode, folder):
    command = [sys.executable, "-m", "benchmarks.generated", "--mode", mode, "--jobs", "1"]
    command += ["--programs", str(PROGRAMS), "--json", folder / "cases.json"]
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


def outcome(mode, seed):
    program = draw(Choices.from_seed(seed))
    return trial(program, trace(program)[0], mode)


def test_a_joint_limit_is_reported_where_the_limits_of_its_axes_are_widened():
    assert "together  height*width <= 50" in outcome("exports", 4100740).details


def test_a_reading_that_leaves_a_split_an_empty_axis_is_no_crash():
    assert outcome("all", 2604368).verdict in ("right", "refused")


def test_a_quotient_that_fits_three_exports_by_chance_is_not_taken():
    assert outcome("exports", 4100156).verdict in ("right", "limited")


def test_an_answer_about_the_original_is_not_applied_to_the_repaired_nodes():
    assert outcome("all", 4101892).verdict in ("right", "limited")
