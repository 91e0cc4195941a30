"""Where the batch goes in an output. It is verified by its samples, whatever the layout."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import assert_answers, graph, run, weights

BATCH = {"shapes": {"x": {0: "batch"}}}
SHORTER = {"shapes": {"x": ["batch", "seq"]}, "ranges": {"seq": (2, 12)}}


def beside_a_constant(dims, shape, said):
    outputs = f"float[?,?] y, float[{said}] z"
    return graph(dims, "y = Neg(x)  z = Identity(c)", outputs, c=np.ones(shape, np.float32))


@pytest.mark.parametrize(
    ("dims", "shape", "said", "options", "level"),
    [
        ([4, 12], (4, 12), "4,12", BATCH, "inferred"),
        ([4, 12], (8, 12), "8,12", BATCH, "inferred"),
        ([1, 12], (12,), "12", BATCH, "verified"),
        ([1, 12], (1, 12), "1,12", BATCH, "verified"),
        ([1, 12], (2, 1, 8), "2,1,8", BATCH, "verified"),
        (["batch", 12], (4, 12), "4,12", {}, "verified"),
        ([1, 12], (1, 12), "1,12", SHORTER, "inferred"),
        ([1, 12], (1, 6), "1,6", SHORTER, "inferred"),
    ],
)
def test_an_output_without_data_may_have_followed_the_axis(dims, shape, said, options, level):
    _, report = onnxfix.repair_with_report(beside_a_constant(dims, shape, said), **options)
    assert report.axes[-1].evidence == level
    assert ("an output of" in (report.axes[-1].reason or "")) == (level == "inferred")


def test_a_true_answer_shows_that_a_constant_output_is_meant():
    def reference(arrays):
        return [-arrays["x"], np.ones((4, 12), np.float32)]

    model = beside_a_constant([4, 12], (4, 12), "4,12")
    fixed, report = onnxfix.repair_with_report(model, reference=reference, **BATCH)
    assert report.axes[0].evidence == "verified"
    assert run(fixed, {"x": weights(7, 12)})[1].shape == (4, 12)


def test_a_constant_output_gets_the_batch_where_it_is_declared():
    fixed = onnxfix.repair(beside_a_constant([1, 12], (2, 1, 8), "2,batch,8"), **BATCH)
    np.testing.assert_array_equal(run(fixed, {"x": weights(5, 12)})[1], np.ones((2, 5, 8)))


@pytest.mark.parametrize(
    ("rows", "said", "shape"),
    [
        (1, "1,batch,8", (1, 5, 8)),
        (1, "1,seq,8", (5, 1, 8)),
        ("batch", "1,N,8", (1, 5, 8)),
        ("batch", "1,unk__3,8", (5, 1, 8)),
    ],
)
def test_a_name_on_an_axis_of_size_one_may_place_the_batch(rows, said, shape):
    model = graph([rows, 8], "n = Neg(x)  y = Reshape(n, to)", f"float[{said}] y", to=[1, 1, 8])
    x = weights(5, 8)
    fixed = onnxfix.repair(model, **BATCH)
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], -x.reshape(shape))


@pytest.mark.parametrize("axis", [0, 1])
def test_flattened_samples_lie_one_after_the_other_wherever_the_batch_was(axis):
    dims = [[1, 5, 6], [5, 1, 6]][axis]
    model = graph(dims, "f = Reshape(x, to)  y = Neg(f)", "float[5,6] y", to=[5, 6])
    fixed, report = onnxfix.repair_with_report(model, shapes={"x": {axis: "batch"}})
    assert report.axes[0].evidence == "verified"
    rows = weights(3, 5, 6)
    x = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], -rows.reshape(15, 6))


@pytest.mark.parametrize(
    "body",
    [
        "f = Reshape(x, to)  n = Neg(f)  y = Concat<axis=0>(f, n)",
        "f = Reshape(x, to)  n = Neg(f)  y = Concat<axis=1>(f, n)",
        "f = Reshape(x, to)  r = Reshape(f, back)  y = Tile(r, thrice)",
        "a, b = Split<axis=2, num_outputs=2>(x)  y = Concat<axis=0>(a, b)",
        "t = Transpose<perm=[1,0,2]>(x)  y = Squeeze(t, one)",
    ],
)
def test_pieces_that_are_joined_along_the_batch_stay_with_their_sample(body):
    numbers = {"to": [5, 6], "back": [1, 5, 6], "thrice": [3, 1, 1], "one": [1]}
    model, x = graph([1, 5, 6], body, **numbers), weights(4, 5, 6)
    fixed, report = onnxfix.repair_with_report(model, **BATCH)
    assert report.axes[0].evidence == "verified"
    rows = [run(model, {"x": row[None]})[0] for row in x]
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], np.concatenate(rows))


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("t = Tile(u, thrice)  y = Squeeze(t, front)", [12, 6]),
        ("t = Tile(v, thrice)  y = Reshape(t, rows)", [12, 6]),
        ("c = Concat<axis=0>(x, x)  y = Gemm(c, head)", [8, 1]),
        ("c = Concat<axis=0>(x, x)  a, b = Split<axis=0>(c, halves)  y = Add(a, b)", [4, 6]),
        ('t = Tile(u, thrice)  "", y = RNN<hidden_size=2>(t, w, r)', [4, 3, 2]),
        ('"", y = RNN<hidden_size=2>(u, w, r)', [1, 4, 2]),
    ],
)
def test_a_batch_axis_that_the_graph_lengthens_keeps_its_samples_apart(body, want):
    numbers = {"front": [0], "one": [1], "thrice": [1, 3, 1], "rows": [-1, 6], "halves": [1, 1]}
    stored = {"head": weights(6, 1), "w": weights(1, 2, 6), "r": weights(1, 2, 2)}
    added = "v = Unsqueeze(x, one)" if "(v" in body else "u = Unsqueeze(x, front)"
    one, x = graph([1, 6], f"{added}  {body}", **numbers, **stored), weights(4, 6)
    fixed, report = onnxfix.repair_with_report(one, **BATCH)
    rows = np.stack([run(one, {"x": row[None]})[0] for row in x])
    np.testing.assert_allclose(run(fixed, {"x": x})[0], rows.reshape(want), rtol=1e-5, atol=1e-6)
    assert report.axes[0].evidence == "verified"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("y = Reshape(x, to)", {}),
        ("y = Reshape(x, to)", {"y": ["seq", "batch", 6]}),
        ("t = Transpose<perm=[1,0,2]>(x)  y = Reshape(t, to)", {}),
    ],
)
def test_the_batch_goes_to_the_axis_of_size_one(body, said):
    model, x = graph([1, "seq", 6], body, "float[?,?,?] y", to=[-1, 1, 6]), weights(4, 7, 6)
    fixed, report = onnxfix.repair_with_report(model, shapes=BATCH["shapes"] | said)
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], x.transpose(1, 0, 2))
    assert report.axes[0].evidence == "verified"
    moves = [finding for finding in report.findings if finding.code == "batch-moved"]
    assert bool(moves) == ("Transpose" not in body)


@pytest.mark.parametrize("to", [[8, 1], [-1, 1]])
def test_a_mean_over_the_batch_leaves_an_output_without_it(to):
    body = "f = Flatten(x)  m = ReduceMean(f, last)  y = Reshape(m, to)"
    model, x = graph(["seq", 4, "batch"], body, "float[?,?] y", last=[1], to=to), weights(5, 4, 3)
    fixed, report = onnxfix.repair_with_report(model)
    np.testing.assert_allclose(run(fixed, {"x": x})[0], x.mean((1, 2))[:, None], atol=1e-6)
    assert {axis.name: axis.evidence for axis in report.axes}["batch"] == "verified"


@pytest.mark.parametrize("keep", [1, 0])
def test_a_declared_batch_stays_behind_a_baked_length(keep):
    body = f"f = Reshape(x, to)  y = ReduceMean<keepdims={keep}>(f, first)"
    output = "float[?,?] y" if keep else "float[?] y"
    model, x = graph(["seq", 4, "batch"], body, output, first=[0], to=[20, -1]), weights(7, 4, 3)
    fixed, report = onnxfix.repair_with_report(model, traced={"seq": 5})
    assert_answers(fixed, {"x": x}, [x.reshape(28, 3).mean(0, keepdims=bool(keep))])
    assert {axis.name: axis.evidence for axis in report.axes}["batch"] == "verified"


@pytest.mark.parametrize(
    ("rest", "shape"),
    [
        ("y = Reshape(t, rows)", (20, 6)),
        ("y = Flatten(t)", (20, 6)),
        ("m = MatMul(t, head)  y = Reshape(m, column)  z = Neg(x)", (5, 4)),
        ("f = Reshape(t, rows)  y = Unsqueeze(f, front)", (4, 5, 6)),
        ("f = Reshape(t, rows)  y = Reshape(f, steps)", (5, 4, 6)),
        ("b = Transpose<perm=[1,0,2]>(t)  y = Reshape(b, rows)", (20, 6)),
    ],
)
def test_samples_are_put_in_order_again_after_a_transpose(rest, shape):
    numbers = {"same": [1, 5, 6], "rows": [-1, 6], "column": [-1, 1], "steps": [5, 1, 6]}
    numbers["front"] = [0]
    body = f"v = Reshape(x, same)  t = Transpose<perm=[1,0,2]>(v)  {rest}"
    outputs = f"float[{','.join('?' * len(shape))}] y" + ", float[?,?,?] z" * ("z =" in rest)
    model, x = graph([1, 5, 6], body, outputs, head=weights(6, 1), **numbers), weights(4, 5, 6)
    fixed, report = onnxfix.repair_with_report(model, **BATCH)
    rows = [run(model, {"x": row[None]})[0] for row in x]
    want = np.concatenate(rows, axis=int(shape[0] == 5))
    np.testing.assert_allclose(run(fixed, {"x": x})[0], want, rtol=1e-5, atol=1e-6)
    assert (want.shape, report.axes[0].evidence) == (shape, "verified")


@pytest.mark.parametrize(("to", "shape"), [([1, 30], (1, 4, 30)), ([1, 1, 30], (4, 1, 1, 30))])
def test_an_unsqueeze_after_a_view_stands_before_a_batch_that_is_plain(to, shape):
    model = graph([1, 5, 6], "v = Reshape(x, to)  y = Unsqueeze(v, front)", to=to, front=[0])
    x = weights(4, 5, 6)
    assert_answers(onnxfix.repair(model, **BATCH), {"x": x}, [x.reshape(shape)])


@pytest.mark.parametrize(
    "rest",
    [
        "y = Unsqueeze(f, one)",
        "y = Unsqueeze(f, last)",
        "y = ReduceMax(f, last)",
        "y = Slice(f, front, one, last)",
        "u = Unsqueeze(f, last)  p = GlobalAveragePool(u)  y = Neg(p)",
    ],
)
def test_a_one_that_a_node_adds_to_flattened_rows_is_not_the_batch(rest):
    numbers = {"rows": [-1, 6], "front": [0], "one": [1], "last": [-1]}
    model, x = graph([1, 5, 6], f"f = Reshape(x, rows)  {rest}", **numbers), weights(4, 5, 6)
    want = np.concatenate([run(model, {"x": row[None]})[0] for row in x])
    assert_answers(onnxfix.repair(model, **BATCH), {"x": x}, [want])


def test_the_batch_goes_to_a_later_axis_that_an_unsqueeze_made():
    body = "t = Transpose<perm=[1,0,2]>(x)  s = Squeeze(t, one)  y = Unsqueeze(s, one)"
    x = weights(4, 5, 6)
    fixed, report = onnxfix.repair_with_report(graph([1, 5, 6], body, one=[1]), **BATCH)
    assert_answers(fixed, {"x": x}, [x.transpose(1, 0, 2)])
    assert report.axes[0].evidence == "verified"


@pytest.mark.parametrize(
    ("rows", "order"),
    [(1, "holds all of one sample before the next"), (2, "interleaves the samples")],
)
def test_the_report_says_how_a_merged_axis_is_ordered(rows, order):
    body = "t = Transpose<perm=[1,0,2]>(x)  y = Reshape(t, to)"
    model, x = graph([rows, 7, 6], body, to=[7 * rows, 6]), weights(3, 7, 6)
    fixed, report = onnxfix.repair_with_report(model, **BATCH)
    want = x if rows == 1 else x.transpose(1, 0, 2)
    assert_answers(fixed, {"x": x}, [want.reshape(21, 6)])
    assert f"axis 0 of 'y' is 7*batch, and {order}" in str(report)


def test_an_axis_that_is_the_batch_alone_gets_no_such_note():
    model = graph([1, 7, 6], "y = Reshape(x, to)", to=[1, 42])
    assert "merged-batch" not in str(onnxfix.repair_with_report(model)[1])


def test_a_lone_column_is_taken_as_flattened_rows():
    model, x = graph([1, 6], "y = Reshape(x, column)", column=[-1, 1]), weights(3, 6)
    fixed, report = onnxfix.repair_with_report(model)
    assert_answers(fixed, {"x": x}, [x.reshape(18, 1)])
    assert report.axes[0].evidence == "verified"


@pytest.mark.parametrize(
    ("flat", "to", "said", "shape"),
    [
        (8, [-1, 1], "?,?", (40, 1)),
        (8, [-1, 1], "8,batch", (8, 5)),
        (-1, [-1, 1], "?,?", (40, 1)),
        (8, [1, 1, 8], "?,?,?", (5, 1, 8)),
        (8, [1, 1, 8], "1,batch,8", (1, 5, 8)),
    ],
)
def test_an_output_that_names_the_batch_places_it(flat, to, said, shape):
    body = "f = Reshape(x, flat)  n = Neg(f)  y = Reshape(n, to)"
    model = graph(["batch", 8], body, f"float[{said}] y", flat=[flat], to=to)
    fixed, report = onnxfix.repair_with_report(model)
    assert report.axes[0].evidence == "verified"
    x = weights(5, 8)
    expected = -x.T if said == "8,batch" else -x.reshape(shape)
    np.testing.assert_array_equal(run(fixed, {"x": x})[0], expected)
