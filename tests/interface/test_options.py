"""Each option of the command does what its help says."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.helpers import assert_answers, dims, graph, run, weights
from tests.interface.models import (
    assert_dense,
    assert_tokens,
    dense,
    nodes,
    tokens,
    tokens_answer,
)

FREE_LENGTH = ("--shape", "x:1,seq,4")


@pytest.fixture
def repair(command):
    """The JSON report of a repair to out.onnx that must succeed."""

    def call(model, *options):
        result = command(model, "out.onnx", "--report", "-", *options)
        assert result.status == 0, result.err
        return result.report

    return call


def by_name(report, field):
    return {axis["name"]: axis[field] for axis in report["axes"]}


def input_dims():
    return [dims(value) for value in onnx.load("out.onnx").graph.input]


def test_shape_takes_multiples_and_leaves_other_inputs_alone(repair):
    body = "f = Reshape(x, tiles)  y = Mul(f, gain)"
    model = graph("float[1,32,8] x, float[1] gain", body, tiles=[1, 2, 16, 2, 4])
    repair(model, "--shape", "x:1,16*h,4*w")
    assert input_dims() == [[1, "16*h", "4*w"], [1]]
    x = weights(1, 48, 20)
    arrays = {"x": x, "gain": np.float32([2])}
    assert_answers("out.onnx", arrays, [2 * x.reshape(1, 3, 16, 5, 4)])


def test_shape_is_repeatable(repair):
    body = "s = Add(a, b)  y = Reshape(s, flat)"
    model = graph("float[1,2,3] a, float[1,2,3] b", body, flat=[1, 6])
    repair(model, "--shape", "a:n,2,3", "--shape", "b:n,2,3")
    a, b = weights(4, 2, 3), weights(4, 2, 3, seed=1)
    assert_answers("out.onnx", {"a": a, "b": b}, [(a + b).reshape(4, 6)])


def test_a_number_in_shape_fixes_the_axis_anew(repair):
    repair(dense(), "--shape", "x:8,3,4")
    assert input_dims() == [[8, 3, 4]]
    assert_dense("out.onnx", batch=8)


@pytest.mark.parametrize(
    ("build", "options", "low", "high"),
    [
        (tokens, (*FREE_LENGTH, "--range", "seq=5..8"), 5, 8),
        (tokens, (*FREE_LENGTH, "--range", "seq=40..50"), 40, 50),
        (dense, ("--range", "batch=4..6"), 4, 6),
    ],
    ids=["around the traced size", "beyond it", "the default batch"],
)
def test_the_checks_stay_inside_the_range(repair, build, options, low, high):
    (axis,) = repair(build(), *options)["axes"]
    new_sizes = set(axis["tried"]) - {axis["traced"]}
    assert new_sizes
    assert all(low <= size <= high for size in new_sizes)
    (assert_tokens if build is tokens else assert_dense)("out.onnx", high)


def test_traced_gives_a_size_that_the_file_does_not_show(repair):
    body = "s = ReduceSum(x, axes)  y = Div(s, count)"
    model = graph([1, "seq", 3], body, "float[1,1,3] y", axes=[1], count=6.0)
    assert by_name(repair(model, "--traced", "seq=6"), "traced") == {"seq": 6}
    x = weights(1, 11, 3)
    assert_answers("out.onnx", {"x": x}, [x.mean(1, keepdims=True)])


def test_a_traced_size_that_contradicts_the_graph_writes_nothing(command):
    result = command(tokens("seq"), "out.onnx", "--traced", "seq=7")
    assert result.status in (1, 2)
    assert "traced" in result.err
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("options", "batch"), [((), "rows"), (("--batch", "cols"), "cols"), (("--batch", "none"), None)]
)
def test_batch_names_the_axis_that_holds_rows(repair, options, batch):
    model = graph([3, 5, 4], "y = Reshape(x, pairs)", pairs=[3, 5, 2, 2])
    report = repair(model, "--shape", "x:rows,cols,4", *options)
    assert by_name(report, "batch") == {name: name == batch for name in ("rows", "cols")}
    x = weights(2, 7, 4)
    assert_answers("out.onnx", {"x": x}, [x.reshape(2, 7, 2, 2)])


def test_keep_static_leaves_the_graph_as_it_is(repair):
    report = repair(dense(), "--keep-static")
    assert (report["outcome"], report["axes"]) == ("unchanged", [])
    assert nodes(onnx.load("out.onnx")) == nodes(dense())
    assert input_dims() == [[1, 3, 4]]
    assert_dense("out.onnx", batch=1)


def test_assume_takes_a_choice_from_the_refusal(command, repair):
    body = """[pool] p = AveragePool<kernel_shape=[4], strides=[4]>(x)
        y = Resize(p, "", "", sizes)"""
    model, free = graph([1, 2, 12], body, sizes=[1, 2, 12]), ("--shape", "x:1,2,seq")
    refused = command(model, "out.onnx", *free, "--report", "-")
    (finding,) = (f for f in refused.report["findings"] if f["status"] == "refused")
    assert "adaptive" in finding["choices"]
    assert "--assume" in refused.err
    assert "'wide'" in command(model, "out.onnx", *free, "--assume", f"{finding['id']}=wide").error
    repair(model, *free, "--assume", f"{finding['id']}=adaptive")
    x = weights(1, 2, 21)
    assert_answers("out.onnx", {"x": x}, [x.reshape(1, 2, 3, 7).mean(-1).repeat(7, -1)])


def test_loop_batch_runs_the_model_once_for_each_row(repair):
    body = "v = Squeeze(x, front)  keep = Greater(v, zero)  y = Compress(v, keep)"
    repair(graph([1, 6], body, "float[n] y", front=[0], zero=0.0), "--loop-batch")
    x = weights(4, 6)
    assert_answers("out.onnx", {"x": x}, [x[x > 0], np.nonzero(x > 0)[0]])


@pytest.mark.parametrize(("asked", "written"), [(7, 7), (12, 10)])
def test_ir_version_lowers_and_never_raises(repair, asked, written):
    repair(dense(), "--ir-version", asked)
    assert onnx.load("out.onnx").ir_version == written
    onnx.checker.check_model("out.onnx", full_check=True)
    assert_dense("out.onnx")


def test_an_ir_version_that_cannot_hold_the_model_is_refused(command):
    result = command(dense(), "out.onnx", "--ir-version", 3)
    assert result.status == 1
    assert "--ir-version 4" in result.err


def test_no_verify_gives_unchecked(command):
    result = command(dense(), "out.onnx", "--no-verify", "--report", "-")
    assert by_name(result.report, "evidence") == {"batch": "unchecked"}
    assert by_name(result.report, "tried") == {"batch": []}
    assert "unchecked" in result.err
    (entry,) = onnx.load("out.onnx").metadata_props
    assert by_name(json.loads(entry.value), "evidence") == {"batch": "unchecked"}
    assert_dense("out.onnx")


def test_inputs_serve_where_random_data_will_not_do(command, repair):
    body = "f = Reshape(x, flat)  [parse] y = Cast<to=1>(f)"
    model = graph("string[1,2,2] x", body, "float[1,4] y", flat=[1, 4])
    refused = command(model, "out.onnx")
    assert refused.status == 1
    assert "--inputs" in refused.err
    np.savez("samples.npz", x=np.array([[["1.5", "2"], ["-3", "40"]]]))
    assert by_name(repair(model, "--inputs", "samples.npz"), "evidence") == {"batch": "verified"}
    numbers = np.arange(20).reshape(5, 2, 2)
    (got,) = run("out.onnx", {"x": numbers.astype(str).astype(object)})
    assert got.tolist() == numbers.reshape(5, 4).tolist()


def coupled():
    """Its rows depend on each other, so the original cannot vouch for another batch size."""
    body = "f = Reshape(x, flat)  top = ReduceSum(f)  y = Sub(f, top)"
    return graph([2, 2, 3], body, flat=[2, 6])


def test_require_verified_refuses_until_there_is_an_answer(command, repair):
    options = ("--shape", "x:batch,2,3", "--require", "verified")
    refused = command(coupled(), "out.onnx", *options)
    assert refused.status == 1
    assert "--expect" in refused.err
    x = weights(5, 2, 3)
    np.savez("samples.npz", x=x)
    np.savez("answers.npz", y=x.reshape(5, 6) - x.sum())
    report = repair(coupled(), *options, "--inputs", "samples.npz", "--expect", "answers.npz")
    assert by_name(report, "evidence") == {"batch": "verified"}
    assert_answers("out.onnx", {"x": 2 * x[:3]}, [2 * (x[:3].reshape(3, 6) - x[:3].sum())])


@pytest.mark.parametrize(
    ("options", "status"),
    [((), 1), (("--rtol", 0.05), 0), (("--atol", 0.05), 0), (("--rtol", 0, "--atol", 1e-4), 1)],
)
def test_the_tolerances_decide_whether_an_answer_one_percent_off_passes(command, options, status):
    x = weights(1, 9, 4)
    np.savez("samples.npz", x=x)
    np.savez("answers.npz", y=1.01 * tokens_answer(x))
    given = ("--inputs", "samples.npz", "--expect", "answers.npz")
    assert command(tokens(), "out.onnx", *FREE_LENGTH, *given, *options).status == status
    assert Path("out.onnx").exists() == (status == 0)
