"""Flags as people type them, and suggestions as they paste them."""

import shlex
import types

import onnx
import pytest

import onnxfix
from onnxfix import _render
from onnxfix._cli import main
from tests.helpers import END, dims, graph, weights


def image():
    return graph([1, 3, 8, 8], "y = Relu(x)")


def pair():
    return graph("int64[1,6] ids, int64[1,6] mask", "y = Mul(ids, mask)", "int64 y")


def inputs():
    return [dims(value) for value in onnx.load("out.onnx").graph.input]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("x:2x3x16x24", [2, 3, 16, 24]),
        ("'x':-1x3x8x8", ["batch", 3, 8, 8]),
        ("x:[2,3,16,24]", [2, 3, 16, 24]),
        ("x:[n, 3, -1, -1]", ["n", 3, "height", "width"]),
        ("x:?,3,?,?", ["batch", 3, "height", "width"]),
        ("-1,3,8,8", ["batch", 3, 8, 8]),
        ("-1x3x-1x8", ["batch", 3, "height", 8]),
        ("4x3x8x8", [4, 3, 8, 8]),
        ("[b,3,8,w]", ["b", 3, 8, "w"]),
    ],
)
def test_a_shape_in_another_tools_spelling(command, text, shape):
    assert command(image(), "out.onnx", "--shape", text).status == 0
    assert inputs() == [shape]


@pytest.mark.parametrize(
    "flags",
    [
        ["--shape", "ids:-1x-1,mask:-1x-1"],
        ["--shape", "ids:[-1,-1] mask:[-1,-1]"],
        ["--shape", "*:?,?"],
        ["--axis", "*:0=-1", "--axis", "*:1=?"],
    ],
    ids=" ".join,
)
def test_like_axes_of_several_inputs_get_one_name(command, flags):
    assert command(pair(), "out.onnx", *flags).status == 0
    assert inputs() == [["batch", "seq"]] * 2


def test_axes_of_different_sizes_get_different_names():
    model = graph("float[1,6] a, float[1,9] b", "y = Concat<axis=1>(a, b)")
    report = onnxfix.repair_with_report(model, shapes={"*": [None, -1]})[1]
    assert report.inputs == {"a": ("batch", "seq"), "b": ("batch", "seq2")}


def test_a_shape_with_no_name_needs_a_single_input(command):
    assert "'ids', 'mask'" in command(pair(), "out.onnx", "--shape", "2x6").error


def awkward(name):
    """The width cannot be freed, and axis 1 has a name that the exporter chose."""
    body = "c = Slice(x, two, end, two)  f = Flatten<axis=2>(c)  y = MatMul(f, w)"
    model = graph([2, 3, 4, 5], body, two=[2], end=[99], w=weights(10, 2))
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = name
    model.graph.output[0].type.tensor_type.shape.dim[0].Clear()
    return model


@pytest.mark.parametrize("name", ["batch size", "past + 1", "a-b", "N"])
def test_a_suggestion_works_when_pasted_and_as_keywords(command, name):
    flags = ["--axis", "x:0=batch", "--axis", "x:3=width", "--range", "width=2..9"]
    done = command(awkward(name), "out.onnx", *flags, "--report", "-")
    (line,) = (line for line in done.err.splitlines() if "This succeeds:" in line)
    assert main(["in.onnx", "out.onnx", *shlex.split(line.partition(":")[2])]) == 0
    assert inputs() == [["batch", name, 4, 5]]
    fixed = onnxfix.repair("in.onnx", **done.report["keywords"])
    assert dims(fixed.graph.input[0]) == ["batch", name, 4, 5]


def test_a_suggestion_repeats_the_answers_that_it_needs():
    body = "c = Slice(x, two, end, one)  y = MatMul(c, w)"
    model = graph([2, 4, 5], body, one=[1], two=[2], end=[END], w=weights(5, 2))
    with pytest.raises(onnxfix.RepairError) as caught:
        onnxfix.repair(model, shapes=[2, "seq", "width"], assume={"ambiguous-cut": "end"})
    keywords = caught.value.report.keywords
    assert keywords == {"shapes": {"x": (2, "seq", 5)}, "assume": {"ambiguous-cut": "end"}}
    assert dims(onnxfix.repair(model, **keywords).graph.output[0]) == [2, 2, 2]


def test_bytes_give_bytes():
    fixed = onnxfix.repair(image().SerializeToString())
    assert dims(onnx.load_from_string(fixed).graph.input[0]) == ["batch", 3, 8, 8]
    for junk in (b"", b"\xff\xff not a model"):
        with pytest.raises(onnxfix.InputError, match="not an ONNX model"):
            onnxfix.repair(junk)


TYPED = """
import pathlib
import onnx, onnx_ir, onnxfix
from typing_extensions import assert_type

def use(proto: onnx.ModelProto, model: onnx_ir.Model) -> None:
    assert_type(onnxfix.repair(proto, shapes=[-1, 3]), onnx.ModelProto)
    assert_type(onnxfix.repair(model, shapes={"x": ["batch", 3]}), onnx_ir.Model)
    assert_type(onnxfix.repair(b"", axis={"*": {0: "batch"}}), bytes)
    assert_type(onnxfix.repair(pathlib.Path("in.onnx")), onnx.ModelProto)
    assert_type(onnxfix.repair_with_report(model), tuple[onnx_ir.Model, onnxfix.Report])
"""


def test_the_type_hints_give_back_the_callers_type(monkeypatch, request):
    monkeypatch.setenv("MYPYPATH", str(request.config.rootpath))
    flags = ["--follow-imports=silent", "-c", TYPED]
    printed, _, status = pytest.importorskip("mypy.api").run(flags)
    assert status == 0, printed


def test_a_suggestion_for_windows_has_no_single_quotes(monkeypatch):
    words = ["--shape", "my input:batch,16*h"]
    assert shlex.split(_render.shell_words(words)) == words
    monkeypatch.setattr(_render, "os", types.SimpleNamespace(name="nt"))
    assert _render.shell_words(words) == '--shape "my input:batch,16*h"'
