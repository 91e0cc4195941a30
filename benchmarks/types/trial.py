"""One operator test in other element types: repair it, and compare with the reference evaluator."""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxfix
from benchmarks.generated import runtime
from benchmarks.operators.cases import Case
from benchmarks.operators.trial import OPSETS

NO_REFERENCE = "no reference"
VERDICTS = ("right", "refused", "broken", "crash", "wrong")
TYPES = "BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 FLOAT16 BFLOAT16 FLOAT DOUBLE"
TOLERANCES = {"FLOAT16": 1e-2, "BFLOAT16": 5e-2}  # relative, and of the largest value
Feed = dict[str, np.ndarray]


def trials(case: Case) -> list[tuple[str, str, str]]:
    """Return the type, the verdict and its reason, for each type that does not load or run."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tests overflow on purpose
        return [(name, *_verdict(name, model, feed)) for name, model, feed in _failing(case)]


def _failing(case: Case) -> Iterator[tuple[str, onnx.ModelProto, Feed]]:
    (node, *others), graph = case.model.graph.node, case.model.graph
    if others or node.domain or any(a.HasField("g") for a in node.attribute):
        return
    own = TensorProto.DataType.Name(graph.input[0].type.tensor_type.elem_type)
    opsets = (min(opset, case.model.opset_import[0].version) for opset in OPSETS)
    opset = next((o for o in opsets if _runs(*_retyped(case, own, o))), None)
    for name in TYPES.split() if opset and own in TYPES.split() else ():
        model, feed = _retyped(case, name, opset)
        if model is not None and not _runs(model, feed):
            yield name, model, feed


def _retyped(case: Case, name: str, opset: int) -> tuple[onnx.ModelProto | None, Feed]:
    """Return the test with its data in another type, or None if the schema does not allow that.

    NumPy has no bfloat16, so such values go in and out as floats.
    """
    node, dtype = case.model.graph.node[0], TensorProto.DataType.Value(name)
    if not onnx.defs.has(node.op_type, opset):
        return None, {}
    formal = onnx.defs.get_schema(node.op_type, opset).inputs
    parameter = formal[int(node.op_type == "Where")]
    variables = (formal[min(k, len(formal) - 1)].type_str for k in range(len(node.input)))
    data = [n for n, v in zip(node.input, variables, strict=True) if n and v == parameter.type_str]
    if f"tensor({name.lower()})" not in parameter.types:
        return None, {}
    arrays = {n: _converted(a, dtype) if n in data else a for n, a in case.inputs.items()}
    feed = {f"{data[0]}_in": arrays.pop(data[0])}
    feed = {n: a.astype(np.float32) if name == "BFLOAT16" else a for n, a in feed.items()}
    (first, array), *_ = feed.items()
    outer = helper.np_dtype_to_tensor_dtype(array.dtype)
    graph = helper.make_graph(
        [helper.make_node("Cast", [first], [data[0]], to=dtype), node],
        case.name,
        [helper.make_tensor_value_info(first, outer, array.shape)],
        [helper.make_empty_tensor_value_info(output) for output in node.output if output],
        [numpy_helper.from_array(value, key) for key, value in arrays.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    try:
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return None, {}
    for value in model.graph.output:
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            wide = f"{value.name}_out"
            model.graph.node.append(helper.make_node("Cast", [value.name], [wide], to=1))
            value.name, value.type.tensor_type.elem_type = wide, TensorProto.FLOAT
    return model, feed


def _converted(array: np.ndarray, dtype: int) -> np.ndarray:
    target = helper.tensor_dtype_to_np_dtype(dtype)
    if target.kind in "iu" and array.dtype.kind == "f":
        array = np.clip(np.nan_to_num(np.rint(3.0 * array)), -100, 100)
    return np.asarray((np.abs(array) if target.kind == "u" else array).astype(target))


def _runs(model: onnx.ModelProto | None, feed: Feed) -> bool:
    with contextlib.suppress(Exception):  # the runtime's exceptions share no base class
        return model is not None and bool(runtime.load(model).run(None, feed))
    return False


def _verdict(name: str, model: onnx.ModelProto, feed: Feed) -> tuple[str, str]:
    node = model.graph.node[1]
    mode = next((a.s for a in node.attribute if a.name == "mode"), b"linear")
    if (
        node.op_type == "GridSample"
        and "FLOAT" not in name
        and name != "DOUBLE"
        and mode != b"nearest"
    ):
        return NO_REFERENCE, ""  # the evaluator cuts the weights of the neighbours to whole numbers
    try:
        expected = ReferenceEvaluator(model).run(None, feed)
    except Exception:
        return NO_REFERENCE, ""
    verdict = "crash"
    try:
        fixed = onnxfix.repair(model, keep_static=True, inputs=feed)
        verdict = "broken"
        results = runtime.load(fixed).run(None, feed)
        verdict = "wrong"
        for got, want in zip(results, expected, strict=True):
            _assert_agree(got, np.asarray(want), TOLERANCES.get(name, 1e-3))
    except Exception as error:
        verdict = "refused" if isinstance(error, onnxfix.RepairError) else verdict
        return verdict, " ".join(str(error).split())[:300]
    return "right", ""


def _assert_agree(got: np.ndarray, want: np.ndarray, tolerance: float) -> None:
    assert got.shape == want.shape, f"shape {got.shape} instead of {want.shape}"
    if got.dtype.kind != "f":
        np.testing.assert_array_equal(got, want)
        return
    scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)
