"""Several exports of one model: what they settle, what they verify, and what they must share."""

import numpy as np
import onnx
import pytest

import onnxfix
from onnxfix._cli import main
from tests.exports.learning import EXPORTS, at, learn
from tests.helpers import (
    END,
    assert_answers,
    codes,
    dims,
    evidence,
    feed,
    graph,
    run,
    weights,
)
from tests.passes.sizes import length_models as lengths


def scaled(formula):
    return lambda seq=12: graph([1, seq], "y = Mul(x, k)", k=float(formula(seq)))


def cut(start, end):
    def build(seq=12):
        return graph([1, seq], "y = Slice(x, a, b, one)", a=[start(seq)], b=[end(seq)], one=[1])

    return build


def picked(seq=12):
    return graph([1, seq], "y = Gather<axis=1>(x, at)", at=seq // 2)


def last_chunk(seq=12):
    size = -(-seq // 3)
    return graph([1, seq], "a, b, y = Split<axis=1>(x, n)", n=[size, size, seq - 2 * size])


def longer_side(height=8, width=12):
    return graph([1, 1, height, width], "y = Mul(x, k)", k=1 / max(height, width))


def padded_to_blocks(seq=12):
    body = "p = Pad(x, pads)" if seq % 4 else "p = Identity(x)"
    body += " y = Conv<strides=[4]>(p, w)"
    return graph([1, 1, seq], body, pads=[0, 0, 0, 0, 0, -seq % 4], w=weights(2, 1, 4))


def same_convolution(seq=12):
    body = f"y = Conv<strides=[2], pads=[{seq % 2}, 1]>(x, w)"
    return graph([1, 2, seq], body, w=weights(2, 2, 3))


def explicit_convolution(seq=12):
    return graph([1, 2, seq], "y = Conv<strides=[2], pads=[0, 1]>(x, w)", w=weights(2, 2, 3))


def cells(height=8, width=12):
    kernel = [height // 2, width // 4]
    return graph([1, 2, height, width], f"y = MaxPool<kernel_shape={kernel}, strides={kernel}>(x)")


def sliding_window(seq=12):
    distance = np.arange(seq)[:, None] - np.arange(seq)
    return graph([seq, 3], "y = MatMul(m, x)", m=(distance >= 0) * (distance < 16) * 1.0)


def ramp(seq=12):
    return graph([1, seq], "y = Add(x, r)", r=np.arange(seq) / seq * 0.7)


def centred_table(seq=12):
    body = "t = Transpose(x)  s = MatMul(table, t)  r = Relu(s)  y = ReduceSum(r, one)"
    return graph([seq, 3], body, table=np.pad(weights(5, 3), [(seq - 3,), (0,)]), one=[1])


def marked_edge(height=8, width=12):
    marks = np.zeros((height, width))
    marks[-1], marks[:, -2:] = 5, 7
    body = "f = Reshape(x, flat)  y = Add(f, marks)"
    return graph([1, 1, height, width], body, flat=[1, -1], marks=marks.ravel())


def anchors(height=8, width=12):
    centres = (np.indices((height, width)).reshape(2, -1) + 0.5) / [[height], [width]]
    body = "f = Reshape(x, flat)  y = Add(f, logits)"
    return graph([1, 2, height, width], body, flat=[2, -1], logits=np.log(centres / (1 - centres)))


def position_grid(height=8, width=12):
    body = 'y = Resize<mode="cubic">(x, "", "", size)'
    resize = graph([1, 2, 8, 12], body, size=[1, 2, height, width])
    (table,) = run(resize, {"x": weights(1, 2, 8, 12)})
    return graph([1, 2, height, width], "y = Add(x, table)", table=table)


def rotary_step(past=6):
    body = """a = Mul(x, cos)  t = Tanh(x)  b = Mul(t, sin)  r = Add(a, b)
        j = Concat<axis=0>(k, r)  y = Mul(j, mask)"""
    angles = past * np.array([[1, 0.1, 0.01, 0.001]])
    inputs = f"float[1,4] x, float[{past},4] k, float[{past + 1},1] mask"
    return graph(inputs, body, cos=np.cos(angles), sin=np.sin(angles))


def scale_in_weights(seq=12):
    return graph([seq, 6], "y = MatMul(x, w)", w=weights(6, 5) / np.float32(seq))


def scale_in_alpha(seq=12):
    return graph([seq, 6], f"y = Gemm<alpha={seq**-0.5}>(x, w)", w=weights(6, 5))


def in_a_branch(seq=12):
    body = f"""s = ReduceSum<keepdims=0>(x)  flag = Less(s, big)  y = If(flag) <
        then_branch = t () => (float[?,?] p) {{
            n = Constant<value_float={seq + 3.0}>()  p = Div(x, n) }},
        else_branch = e () => (float[?,?] q) {{ q = Cos(x) }}>"""
    return graph([1, seq], body, f"float[1,{seq}] y", big=1e6)


def merged_constants(seq=12):
    """At a length of 12, the exporter has one constant for both numbers."""
    body = f"a = Mul(x, twelve)  b = Tanh(a)  y = Div(b, {'twelve' if seq == 12 else 'n'})"
    return graph([1, seq], body, twelve=12.0, n=float(seq))


def reordered(seq=12):
    steps = ["a = Slice(x, zero, third, one)", "b = Slice(x, two, end, one)"][:: 1 - seq % 2 * 2]
    body = " ".join(f"[step{seq}_{k}] {step}" for k, step in enumerate(steps))
    numbers = {"zero": [0], "one": [1], "two": [2], "third": [seq // 3], "end": [END]}
    return graph([1, seq], f"{body} t = Tanh(b)  y = Concat<axis=1>(a, t)", **numbers)


MODELS = {
    "a line": scaled(lambda n: 3 * n - 7),
    "an inverse root": scaled(lambda n: (n + 1) ** -0.5),
    "a logarithm": scaled(lambda n: 0.37 * np.log(n)),
    "a number that equals one length": scaled(lambda n: 12),
    "a cut from the start": cut(lambda n: 0, lambda n: 6),
    "a cut from the end": cut(lambda n: n - 6, lambda n: END),
    "a share": cut(lambda n: n // 3, lambda n: n),
    "four fifths": cut(lambda n: 0, lambda n: n * 4 // 5),
    "a clamped divisor": scaled(lambda n: min(n, 20)),
    "framing": lambda seq=12: lengths.framing(seq),
} | {
    build.__name__: build
    for build in (
        *(
            picked,
            last_chunk,
            longer_side,
            padded_to_blocks,
            same_convolution,
            explicit_convolution,
            cells,
        ),
        *(sliding_window, ramp, centred_table, marked_edge, anchors, position_grid, rotary_step),
        *(scale_in_weights, scale_in_alpha, in_a_branch, merged_constants, reordered),
    )
}


@pytest.mark.parametrize("name", MODELS)
def test_the_exports_settle_and_verify(name):
    report = learn(MODELS[name])[1]
    assert set(evidence(report).values()) == {"verified"}


def test_the_axes_that_differ_are_freed_and_so_is_the_batch():
    fixed, report = learn(lengths.causal_mask, new=[{"batch": 3, "seq": 40}], batch=None)
    assert dims(fixed.graph.input[0])[:2] == ["batch", "seq"]
    assert codes(report, "note") >= {"other-export"}


def test_a_mask_over_a_cache_is_found_to_follow_it_or_is_said_to():
    for shapes in (None, {"k": {0: "past"}, "mask": {0: "past+1"}}):
        fixed, report = learn(rotary_step, shapes=shapes)
        (axis,) = report.axes
        assert dims(fixed.graph.input[2]) == [f"{axis.name}+1", 1]
    with pytest.raises(onnxfix.InputError, match=r"past\+2 is 8 in this file"):
        onnxfix.repair(rotary_step(), shapes={"k": {0: "past"}, "mask": {0: "past+2"}})


def test_one_further_export_chooses_and_says_when_a_third_is_needed():
    assert evidence(learn(MODELS["a cut from the end"], EXPORTS[:2])[1]) == {"seq": "verified"}
    with pytest.raises(onnxfix.RepairError, match="a further export would confirm"):
        learn(MODELS["a line"], EXPORTS[:2])


def test_formulas_that_the_exports_cannot_tell_apart_limit_the_size():
    even = [{"seq": seq} for seq in (12, 22, 34)]
    fixed, report = learn(cut(lambda n: 0, lambda n: (n + 1) // 2), even, [{"seq": 50}])
    assert (codes(report, "assumed"), report.axes[0].limits.multiple_of) == (
        {"ambiguous-formula"},
        2,
    )
    with pytest.raises(Exception, match="onnxfix requires"):
        run(fixed, feed(fixed, seq=15))


def test_padding_to_what_is_one_block_in_every_export_is_no_crop_beyond_it():
    def build(seq=12):
        return graph([1, seq], "y = Pad(x, pads)", pads=[0, 0, 0, -seq % 40])

    fixed, _ = learn(build, new=[{"seq": 39}])
    with pytest.raises(Exception, match="onnxfix requires"):
        run(fixed, feed(fixed, seq=41))


@pytest.mark.parametrize(
    ("end", "lengths"), [(lambda n: n * 7 // 10, (12, 21, 34)), (lambda n: n - n // 5, (16, 32))]
)
def test_a_rounding_that_may_fit_by_chance_is_not_taken(end, lengths):
    with pytest.raises(onnxfix.RepairError, match="ambiguous-formula"):
        learn(cut(lambda n: 0, end), [{"seq": seq} for seq in lengths])


@pytest.mark.parametrize(("lengths", "level"), [((5, 6, 7), "inferred"), ((3, 12, 21), "verified")])
def test_padding_that_fits_several_blocks_in_every_export_is_not_verified(lengths, level):
    def build(seq=12):
        return graph([1, seq], "y = Pad(x, pads)", pads=[0, 0, 0, -seq % 4])

    assert learn(build, [{"seq": seq} for seq in lengths], new=[])[1].axes[0].evidence == level


def test_padding_that_is_the_same_in_every_export_still_fills_its_blocks():
    def build(seq=12):
        body = "p = Pad(x, pads)  y = Reshape(p, blocks)"
        return graph([1, seq], body, pads=[0, 0, 0, -seq % 4], blocks=[-(-seq // 4), 4])

    learn(build, [{"seq": seq} for seq in (7, 15, 23)])


def test_a_number_that_follows_no_formula_is_refused():
    with pytest.raises(onnxfix.RepairError, match=r"moved-constant at Mul.*fits no formula"):
        learn(scaled(np.sin))


def test_an_attribute_that_takes_no_formula_is_named():
    with pytest.raises(onnxfix.RepairError, match="moved-attribute at LeakyRelu"):
        learn(lambda seq=12: graph([1, seq], f"y = LeakyRelu<alpha={1 / seq}>(x)"))


def test_a_refusal_names_sizes_at_which_an_export_settles_it():
    build, shapes = MODELS["a cut from the end"], {"x": [1, "seq"]}
    with pytest.raises(onnxfix.RepairError, match="such as one at seq=17") as caught:
        onnxfix.repair(build(), shapes=shapes)
    assert "further-export" in codes(caught.value.report, "note")
    learn(build, [{"seq": 12}, {"seq": 17}], shapes=shapes)


def layer(seq=12, seed=0, name="y"):
    return graph([seq, 6], f"{name} = MatMul(x, w)", f"float {name}", w=weights(6, 5, seed=seed))


@pytest.mark.parametrize(
    ("other", "shapes", "words"),
    [
        (layer(20, seed=1), None, "it holds other weights at MatMul"),
        (layer(20, name="z"), None, "it has the output 'z' .* where that has the output 'y'"),
        (layer(), None, "the same sizes"),
        (layer(20), {"x": [12, "width"]}, "axis 0 of 'x' is 20 there"),
    ],
)
def test_an_export_that_does_not_belong_is_named(other, shapes, words):
    with pytest.raises(onnxfix.InputError, match=f"also\\[0\\].*{words}"):
        onnxfix.repair(layer(), also=[other], shapes=shapes)


def test_the_command_reads_the_exports_and_never_overwrites_one(tmp_path, capsys):
    paths = [str(tmp_path / f"{sizes['seq']}.onnx") for sizes in EXPORTS]
    for path, sizes in zip(paths, EXPORTS, strict=True):
        onnx.save(at(padded_to_blocks, sizes), path)
    also, out = ["--also", paths[1], "--also", paths[2]], str(tmp_path / "out.onnx")
    assert main([paths[0], out, *also]) == 0
    truth = padded_to_blocks(50)
    assert_answers(out, feed(truth), run(truth, feed(truth)))
    assert main([paths[0], paths[2], *also]) == 2
    assert "would be overwritten" in capsys.readouterr().err
    assert onnx.load(paths[2]) == at(padded_to_blocks, EXPORTS[2])


def test_an_answer_to_a_question_that_the_exports_settle_is_only_noted():
    report = learn(MODELS["a cut from the end"], assume={"Slice->y:start1": "end"})[1]
    assert "unused-assumption" in codes(report, "note")
