"""Free the batch of one case, and compare the result with the original, sample by sample."""

import contextlib
from dataclasses import dataclass

import numpy as np
import onnx

import onnxfix
from benchmarks.generated import runtime
from benchmarks.operators.cases import ROWS, Case, outer

MODES = {"first": False, "floats": True}  # whether every float input is data
# The tests are written in the newest opsets, for which the runtime may have no kernel yet.
OPSETS = range(onnx.defs.onnx_opset_version(), 20, -1)
LEFT_OUT = ("not run", "sized by data")
VERDICTS = ("right", "looped", "refused", "broken", "crash", "wrong")


@dataclass(frozen=True)
class Result:
    name: str
    mode: str
    operators: str
    verdict: str
    reason: str = ""


def trial(case: Case, mode: str) -> Result:
    verdict, reason = _verdict(case, case.data(MODES[mode]))
    return Result(case.name, mode, case.operators, verdict, " ".join(reason.split())[:200])


def _verdict(case: Case, data: list[str]) -> tuple[str, str]:
    if case.sizing.intersection(data):
        return "sized by data", ""
    feed = {outer(name): rows for name, rows in case.rows(data).items()}
    rows = [{name: array[[k]] for name, array in feed.items()} for k in range(ROWS)]
    for model in (case.for_one_row(data, opset) for opset in OPSETS):
        with contextlib.suppress(Exception):  # the runtime's exceptions share no base class
            session = runtime.load(model)
            answers = [session.run(None, row) for row in rows]
            break
    else:
        return "not run", ""
    expected = [np.concatenate(parts) for parts in zip(*answers, strict=True)]
    shapes, reason = {name: {0: "batch"} for name in feed}, ""
    for verdict, loop in (("right", False), ("looped", True)):
        try:
            fixed = onnxfix.repair(model, shapes=shapes, inputs=rows[0], loop_batch=loop)
        except onnxfix.RepairError as error:
            reason = reason or error.report.findings[0].message
            continue
        except Exception as error:
            return "crash", repr(error)
        return _fault(fixed, feed, expected, _draws(case)) or (verdict, reason)
    return "refused", reason


def _draws(case: Case) -> bool:
    """Whether the values are random, so that only shapes and types can be compared."""
    trains = "Dropout" in case.operators and len(case.inputs) > 2
    return trains or case.operators.startswith(("Random", "Bernoulli", "Multinomial"))


def _fault(
    fixed: onnx.ModelProto, feed: dict[str, np.ndarray], expected: list[np.ndarray], draws: bool
) -> tuple[str, str] | None:
    try:
        outputs = runtime.load(fixed, False).run(None, feed)
    except Exception as error:
        return "broken", str(error)
    if len(outputs) != len(expected):
        return "wrong", f"{len(outputs)} outputs instead of {len(expected)}"
    for got, want in zip(outputs, expected, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return "wrong", f"{got.dtype}{got.shape} instead of {want.dtype}{want.shape}"
        if not (draws or _same(got, want)):
            return "wrong", "other values"
    return None


def _same(got: np.ndarray, want: np.ndarray) -> bool:
    if want.dtype.kind != "f":
        return np.array_equal(got, want)
    return np.allclose(got, want, rtol=1e-3, atol=1e-5, equal_nan=True)
