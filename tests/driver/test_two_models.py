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


def differ(first, second, **options):
    return codes(onnxfix.compare(first, second, **options), "found")


@pytest.mark.parametrize("flag", ["cond", "flag", "use_cache"])
def test_both_values_of_a_flag_are_tried(flag):
    def branching(then, otherwise):
        body = f"""y = If({flag}) <then_branch = a () => (float[2,4] p) {{ p = {then}(x) }},
            else_branch = b () => (float[2,4] q) {{ q = {otherwise}(x) }}>"""
        return graph(f"float[2,4] x, bool[1] {flag}", body, "float[2,4] y")

    same = branching("Relu", "Sin")
    assert differ(same, same) == set()
    for other in (branching("Neg", "Sin"), branching("Relu", "Neg")):
        assert differ(same, other) == {"models-differ"}


@pytest.mark.parametrize(
    ("inputs", "wrong"),
    [
        ("uint8[2,8] k", "s = Cast<to=3>(k)  f = Cast<to=1>(s)"),
        ("int64[2,8] k", "c = Cast<to=1>(k)  f = Min(c, ten)"),
        ("float k", "f = Abs(k)"),
    ],
)
def test_integers_and_settings_are_tried_over_a_wide_range(inputs, wrong):
    right, other = (
        graph(f"float[2,8] x, {inputs}", f"{body}  y = Mul(x, f)", "float[2,8] y", ten=10.0)
        for body in ("f = Cast<to=1>(k)", wrong)
    )
    assert (differ(right, right), differ(right, other)) == (set(), {"models-differ"})


@pytest.mark.parametrize(("step", "number"), [("Add", 3000.0), ("Mul", 1e-9)])
def test_a_signal_counts_however_small_it_is_beside_the_tolerance(step, number):
    tanh, sigmoid, twin = (
        graph([4, 8], f"{body}  y = {step}(t, k)", k=number)
        for body in ("t = Tanh(x)", "t = Sigmoid(x)", "s = Sinh(x)  c = Cosh(x)  t = Div(s, c)")
    )
    assert differ(tanh, sigmoid) == {"models-differ"}
    assert differ(tanh, twin, inputs=weights(4, 8)) == set()


def test_a_tolerance_that_was_given_is_not_widened():
    first, second = (graph([4, 8], "y = Sub(x, k)", k=k) for k in (1000.0, 1000.02))
    assert differ(first, second, inputs=weights(4, 8) + 1000, atol=1e-4) == {"models-differ"}


def test_a_range_that_one_model_does_not_declare_is_a_fault():
    free, fixed = dense(shape=("n", 5, 8)), dense(shape=(1, 5, 8))
    assert differ(free, fixed, ranges={"n": (2, 9)}) == {"other-interface"}
    assert differ(free, fixed, ranges={"n": (1, 1)}) == set()


@pytest.mark.parametrize(
    "other",
    [
        ("float[2,4] x", "y = Cast<to=7>(x)", "int64[2,4] y"),
        ("float[2,4] x", "y = SequenceConstruct(x)", "seq(float[2,4]) y"),
        ("string[2,4] x", "y = Cast<to=1>(x)", "float[2,4] y"),
    ],
)
def test_types_of_another_kind_are_another_interface(other):
    plain = graph("float[2,4] x", "y = Floor(x)", "float[2,4] y")
    assert differ(plain, graph(*other)) == {"other-interface"}


def test_an_example_is_not_wrapped_into_a_narrower_type():
    wide, narrow = (
        graph(f"{kind}[2] x", "m = Cast<to=6>(x)  y = Cast<to=1>(m)", "float[2] y")
        for kind in ("int64", "int32")
    )
    assert differ(wide, narrow, inputs=np.array([1, 2])) == set()
    assert differ(wide, narrow, inputs=np.array([1, 2**33 + 1])) == {"not-comparable"}


def test_an_input_may_also_be_the_output():
    copy = graph("float[2,4] x", "y = Identity(x)", "float[2,4] y")
    bare = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[2,4] x) => (float[2,4] x) {}'
    )
    assert (differ(copy, bare), differ(bare, copy)) == (set(), set())
