"""Run one tool on one case, and judge what it wrote."""

import json
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks._process import run
from benchmarks.zoo import answers
from benchmarks.zoo.catalog import Case
from benchmarks.zoo.results import Result, Verdict
from benchmarks.zoo.tools import REPORT, TOOLS

TIMEOUT = 300


def score(name: str, case: Case, cache: Path) -> tuple[Result, str]:
    """Return the result, and the command with what it printed."""
    tool = TOOLS[name]
    verdict: Verdict
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        out = Path(folder, "out.onnx")
        command = tool.command(case, cache, out)
        done = run(command, timeout=TIMEOUT)
        if done.code == 0:
            verdict, detail = judge(out, case, cache)
        else:
            verdict, detail = "refused" if tool.refused(done, out) else "broken", done.last_line
        in_openvino = name == "onnxfix" and verdict == "right"
        openvino = (
            ": ".join(filter(None, judge(out, case, cache, "openvino"))) if in_openvino else ""
        )
        evidence = _evidence(out.with_name(REPORT)) if done.code == 0 else {}
    detail = detail.replace(str(out), out.name)
    marked = case.static.source.data_dependent
    facts = name, case.name, case.kind, marked, verdict, done.seconds
    result = Result(*facts, detail, evidence, openvino)
    return result, f"$ {shlex.join(map(str, command))}\n{done.printed}"


def judge(
    model: Path, case: Case, cache: Path, runtime: str = "onnxruntime"
) -> tuple[Verdict, str]:
    """One wrong answer makes a model silently wrong, even if it fails at other sizes."""
    probes = case.probes
    files = [path for probe in probes for path in probe.paths(cache)]
    done = run([sys.executable, "-m", answers.__name__, runtime, model, *files], timeout=TIMEOUT)
    checked = list(zip(probes, answers.parse(done.stdout), strict=False))
    for probe, (outcome, reason) in checked:
        if outcome == "wrong":
            return "silently wrong", f"{probe.label}: {reason}"
    if len(checked) < len(probes):
        return "broken", done.last_line
    failed = [(probe, reason) for probe, (outcome, reason) in checked if outcome == "failed"]
    for probe, reason in failed:
        if probe.required:
            return "broken", f"{probe.label}: {reason}"
    return "right", "; ".join(f"fails loudly at {probe.label}" for probe, _ in failed)


def _evidence(report: Path) -> dict[str, str]:
    if not report.exists():
        return {}
    return {axis["name"]: axis["evidence"] for axis in json.loads(report.read_bytes())["axes"]}
