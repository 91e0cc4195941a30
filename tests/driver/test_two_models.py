"""`--compare`: whether two models agree as they are, and where they part."""

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix._cli import main
from tests.helpers import codes, graph, weights


def dense(bias=0.0, shape=("batch", "seq", 8), names="h s y", x="x"):
    h, s, y = names.split()
    body = f"[matmul] {h} = MatMul({x}, w)  [add] {s} = Add({h}, b)  [tanh] {y} = Tanh({s})"
    inputs = f"float[{','.join(map(str, shape))}] {x}"
    return graph(inputs, body, f"float[?,?,8] {y}", w=weights(8, 8) / 4, b=weights(8) + bias)


def test_equal_models_agree_at_several_sizes():
    report = onnxfix.compare(dense(), dense(x="input", names="p q output"))
    assert report.outcome == "unchanged" and str(report).startswith("The models agree.")
    assert str(report).count("x[") > 3 and "other-interface" in codes(report, "note")


@pytest.mark.parametrize("names", ["h s y", "p q y"])
def test_a_difference_is_at_the_first_node_that_differs_and_blames_no_size(names):
    (fault,) = onnxfix.compare(dense(), dense(0.5, names=names)).faults
    assert (fault.code, fault.node) == ("models-differ", "add")
    assert "by up to 0." in fault.message and "traced" not in fault.message


def test_each_model_may_fix_other_axes():
    report = onnxfix.compare(dense(shape=("batch", 5, 8)), dense(shape=(2, "seq", 8)))
    assert not report.faults and "x[2, 5, 8]" in str(report)
    apart = onnxfix.compare(dense(shape=(1, 5, 8)), dense(shape=(1, 6, 8)))
    assert codes(apart, "found") == {"not-comparable"}


def test_a_difference_at_another_size_is_found():
    cut = graph(["batch", "seq"], "y = Slice(x, a, b, one)", "float[?,?] y", a=[0], b=[80], one=[1])
    whole = graph(["batch", "seq"], "y = Identity(x)", "float[?,?] y")
    assert codes(onnxfix.compare(whole, cut), "found") == {"models-differ"}


def test_a_size_that_only_one_takes_is_a_fault_if_it_was_asked_for():
    baked = graph(["batch", 4], "y = Reshape(x, to)", "float[?,2,2] y", to=[1, 2, 2])
    fixed = onnxfix.repair(baked)
    assert str(onnxfix.compare(fixed, baked)).startswith("The models agree where both run.")
    for asked in ({"inputs": weights(3, 4)}, {"ranges": {"batch": (1, 4)}}):
        assert onnxfix.compare(fixed, baked, **asked).faults


def test_the_less_exact_model_sets_the_tolerance():
    half = graph("float16[batch,8] x", "y = Tanh(x)", "float16[batch,8] y")
    single = graph(["batch", 8], "y = Tanh(x)", "float[batch,8] y")
    assert not onnxfix.compare(single, half).faults
    assert onnxfix.compare(single, half, rtol=1e-6).faults


@pytest.mark.parametrize("body", ["y = Sub(x, x)", "z = Sub(x, x)  y = Div(z, z)"])
def test_outputs_that_tell_nothing_do_not_agree(body):
    model = graph([2, 4], body)
    assert codes(onnxfix.compare(model, model), "found") == {"not-comparable"}


def test_a_model_that_does_not_load_is_not_repaired_for_the_comparison():
    broken = graph("int64[2,4] x", "y = Floor(x)", "int64[2,4] y")
    assert onnxfix.compare(broken, onnxfix.repair(broken)).outcome == "faulty"


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(dense(), "a.onnx")
    onnx.save(dense(0.5), "b.onnx")
    np.save("x.npy", weights(1, 3, 8))
    assert main(["a.onnx", "--compare", "a.onnx", "--inputs", "x.npy"]) == 0
    assert main(["a.onnx", "--compare", "b.onnx", "--report", "r.json"]) == 1
    assert onnxfix.Report.from_json((tmp_path / "r.json").read_text()).faults[0].node == "add"
    for wrong in (["out.onnx"], ["--report", "b.onnx"], ["--portable"]):
        assert main(["a.onnx", "--compare", "b.onnx", *wrong]) == 2
    assert "--portable has no meaning" in capsys.readouterr().err
