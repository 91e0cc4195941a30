"""Small models in ONNX text, and the check that every repair in these tests must pass.

A test writes its model as a function of its sizes. The repair gets the model at the default
sizes, and must then answer as the same function does at others.
"""

import inspect
import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from packaging.version import Version

import onnxfix

END = 2**63 - 1
OTHER_SIZES = (
    {"batch": 3, "seq": 7, "past": 5, "height": 12, "width": 20},
    {"batch": 1, "seq": 21, "past": 13, "height": 24, "width": 4},
)
ort.set_default_logger_severity(4)
needs_recent = pytest.mark.skipif(
    Version(onnx.__version__) < Version("1.24") or Version(ort.__version__) < Version("1.32"),
    reason="it uses operators, types or a text printer that older releases lack",
)


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def graph(inputs, body, outputs="float y", opset=18, functions="", **constants):
    """`inputs` is text, or the shape of one float input `x`. Lists become int64 or float32."""
    if not isinstance(inputs, str):
        inputs = f"float{list(inputs)} x".replace("'", "")
    domains = "".join(
        f', "{name}": {version}'
        for name, version in (("com.microsoft", 1), ("ai.onnx.ml", 3), ("local", 1))
        if f"{name}." in body
    )
    header = f'<ir_version: 10, opset_import: ["": {opset}{domains}]>'
    ranked = "[" in outputs
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{{body}}} {functions}")
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model if ranked else _with_output_shapes(model)


def _with_output_shapes(model):
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    for value, result in zip(model.graph.output, run(model, feed(model)), strict=True):
        kind = value.type.tensor_type.elem_type
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, kind, result.shape))
    return model


def dims(value):
    return [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]


def feed(model, **sizes):
    """Integers are 0 or 1 in an input named mask, and below 4 elsewhere."""
    stored, arrays = {tensor.name for tensor in model.graph.initializer}, {}
    for seed, value in enumerate(v for v in model.graph.input if v.name not in stored):
        shape = [sizes.get(dim, dim) for dim in dims(value)]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        random = np.random.default_rng(seed + 1)
        whole = random.integers(0, 2 if value.name == "mask" or dtype.kind == "b" else 4, shape)
        array = random.standard_normal(shape) if dtype.kind == "f" else whole
        arrays[value.name] = np.asarray(array, dtype)
    return arrays


def run(model, arrays, optimize=False):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options).run(None, arrays)


def run_in_openvino(model, arrays):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    core, settings = pytest.importorskip("openvino").Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", settings)
    return list(compiled(arrays).values())


def assert_answers(model, arrays, expected, tolerance=1e-4):
    for optimize in (False, True):
        for got, want in zip(run(model, arrays, optimize), expected, strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def codes(report, *statuses):
    return {f.code for f in report.findings if f.status in (statuses or ("fixed",))}


def evidence(report):
    return {axis.name: axis.evidence for axis in report.axes}


def operators(model):
    return [node.op_type for node in model.graph.node]


def wiring(node):
    return node.op_type, node.input, node.output, node.attribute


def sizes_of(build):
    """The sizes that `build` takes, with their defaults. Keyword-only arguments are no sizes."""
    parameters = inspect.signature(build).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is not p.KEYWORD_ONLY}


def free_shapes(build, free=None):
    """The `shapes` option that frees the arguments of `build`."""
    traced = sizes_of(build)
    shapes = {value.name: dims(value) for value in build().graph.input}
    for name in free or traced:
        for value in build(**{name: 2 * traced[name]}).graph.input:
            for axis, (old, new) in enumerate(zip(shapes[value.name], dims(value), strict=True)):
                if isinstance(old, int) and old != new:
                    shapes[value.name][axis] = name
    return shapes


def assert_repaired(build, sizes=OTHER_SIZES, free=None, **options):
    """Repair `build()`, compare it with `build` at other sizes, and return it and its report."""
    free = free or list(sizes_of(build))
    shapes = free_shapes(build, free)
    options.setdefault("batch", "batch" if "batch" in free else "none")
    fixed, report = onnxfix.repair_with_report(build(), shapes=shapes, **options)
    onnx.checker.check_model(fixed, full_check=True)
    for other in sizes:
        truth = build(**{name: other[name] for name in free})
        assert_answers(fixed, feed(truth), run(truth, feed(truth)))
    return fixed, report


def suspects(model, **options):
    """The suspects for which the repair is refused. Each names the flag for every reading."""
    with pytest.raises(onnxfix.RepairError) as caught:
        onnxfix.repair(model, **options)
    found = [f for f in caught.value.report.findings if f.status == "suspect"]
    assert found and not codes(caught.value.report, "refused")
    assert all(f"={choice}" in f.advice for f in found for choice in f.choices)
    return found


def assert_repaired_as_written(build):
    """Like `assert_repaired`, for a model with a suspect that is meant as it is written."""
    found = suspects(build(), shapes=free_shapes(build), batch="none")
    return assert_repaired(build, assume={f.id: f.choices[0] for f in found})


def refusal(model, **options):
    """The first refused finding, which must name a node and say what to do, and the report."""
    if callable(model):
        model, options["shapes"] = model(), free_shapes(model)
    with pytest.raises(onnxfix.RepairError) as caught:
        onnxfix.repair(model, **options)
    finding = next(f for f in caught.value.report.findings if f.status == "refused")
    assert finding.node and finding.advice
    return finding, caught.value.report


def assert_rows(fixed, original, axis=0):
    arrays = feed(fixed, batch=3)
    rows = [run(original, {n: a.take([k], axis) for n, a in arrays.items()}) for k in range(3)]
    assert_answers(
        fixed, arrays, [np.concatenate(parts, axis) for parts in zip(*rows, strict=True)]
    )
