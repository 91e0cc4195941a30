"""Repair a family's export, and hold the result against its module's answers."""

import json
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import onnxruntime as ort

import onnxfix
from benchmarks.sweep.families import FAMILIES
from benchmarks.sweep.family import Family, Sizes

INDEX = "index.json"
MODES = ("batch", "one", "also")
VERDICTS = ("right", "limited", "refused", "broken", "crash", "wrong")
NO_CASE = "-"  # the source takes no such sizes
TOLERANCE = 1e-3  # of a value plus the spread of its output


class Probe(TypedDict):
    file: str
    sizes: Sizes
    required: bool


@dataclass(frozen=True)
class Result:
    """`limited` stops with an error at a size that it should take, as its report says it will."""

    family: str
    mode: str
    verdict: str
    reason: str = ""
    verified: bool = False
    assumed: Sequence[str] = ()
    seconds: float = 0


def trial(name: str, mode: str, folder: Path) -> Result:
    family, index = FAMILIES[name], json.loads((folder / INDEX).read_bytes())
    probes = index["batch" if mode == "batch" else "sized"]
    if not any(probe["required"] for probe in probes) or (mode == "batch" and family.ragged):
        return Result(name, mode, NO_CASE)
    fixed = dict.fromkeys(family.lengths, family.size) if mode == "batch" else {}
    fixed |= {"batch": 1} if family.ragged else {}
    shapes = {key: [fixed.get(dim, dim) for dim in x.dims] for key, x in family.inputs.items()}
    also = [folder / file for file in index["also"]] if mode == "also" else []
    assume, start = family.assume if mode == "one" else {}, time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out.onnx")
        try:
            report = onnxfix.repair_file(
                folder / "model.onnx", out, shapes=shapes, also=also, assume=assume
            )
        except onnxfix.RepairError as error:
            first = next(f for f in error.report.findings if f.status in ("refused", "suspect"))
            return Result(name, mode, "refused", f"{first.code} at {first.node}: {first.message}")
        except onnxfix.InputError as error:
            return Result(name, mode, "refused", str(error))
        seconds = time.process_time() - start
        taken = [p for p in probes if p["sizes"]["batch"] == 1 or not family.ragged]
        verdict, reason = answers(family, out, taken, folder, report.axes)
    verified = all(axis.evidence == "verified" for axis in report.axes)
    assumed = sorted({f"{f.code}={f.after}" for f in report.findings if f.status == "assumed"})
    return Result(name, mode, verdict, reason, verified, assumed, seconds)


def answers(
    family: Family,
    model: Path,
    probes: Sequence[Probe],
    folder: Path,
    axes: Sequence[Any] = (),
) -> tuple[str, str]:
    """The worst verdict over the probes, and why."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    found = [("right", "")]
    for probe in probes:
        with np.load(folder / probe["file"]) as arrays:
            feed = {x.name: arrays[x.name] for x in session.get_inputs()}
            expected = [arrays[name] for name in arrays.files if name not in family.inputs]
        at = "x".join(map(str, probe["sizes"].values()))
        try:
            actual = session.run(None, feed)
        except Exception as error:  # The runtime's errors share no narrower base class.
            if all(axis.accepts(probe["sizes"][axis.name]) for axis in axes):
                found.append(("broken", f"at {at}: {' '.join(str(error).split())[:200]}"))
            elif probe["required"]:
                limits = "; ".join(f"{axis.name}: {axis.limits}" for axis in axes if not axis.batch)
                found.append(("limited", f"at {at}: {limits}"))
            continue
        gaps = (_difference(family, got, want) for got, want in zip(actual, expected, strict=True))
        found += [("wrong", f"at {at}: {gap}") for gap in gaps if gap]
    return max(found, key=lambda item: VERDICTS.index(item[0]))


def _difference(family: Family, got: np.ndarray, want: np.ndarray) -> str | None:
    if got.shape != want.shape:
        return f"an output has shape {got.shape}, not {want.shape}"
    if family.unordered is not None:
        got, want = (np.sort(array, family.unordered) for array in (got, want))
    spread = want.std(tuple(a for a in range(want.ndim) if a != family.columns), keepdims=True)
    error = np.max(np.abs(got - want) / (np.abs(want) + np.where(spread > 0, spread, 1)), initial=0)
    return None if error <= TOLERANCE else f"an output is off by {error:.2g} of its scale"
