"""Sequence lengths and image sizes: repairs, limits, refusals and evidence."""

import json

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    END,
    assert_repaired,
    assert_repaired_as_written,
    codes,
    dims,
    evidence,
    feed,
    graph,
    refusal,
    run,
    weights,
    wiring,
)
from tests.passes.sizes.length_models import (
    FIRES,
    STAYS,
    attention_traced_at_one,
    band_mask,
    causal_mask,
    flatten_into_gemm,
    learned_positions,
    mean_and_then_a_fixed_divisor,
    mean_by_division,
    pyramid_pool,
    scalar_that_equals_the_length,
)


@pytest.mark.parametrize(("build", "code"), FIRES)
def test_rule_fires(build, code):
    assert code in codes(assert_repaired(build)[1])


@pytest.mark.parametrize(("build", "code"), STAYS)
def test_rule_does_not_fire(build, code):
    assert code not in codes(assert_repaired(build)[1])


def test_a_learned_table_is_sliced_and_fails_loudly_beyond():
    fixed, report = assert_repaired(learned_positions, [{"batch": 3, "seq": 7}])
    recorded = json.loads({p.key: p.value for p in fixed.metadata_props}["onnxfix"])
    assert report.axes[1].limits.max == recorded["axes"][1]["limits"]["max"] == 12
    with pytest.raises(Exception, match="requires seq <= 12"):
        run(fixed, feed(fixed, batch=2, seq=13))


def test_a_range_beyond_a_limit_is_refused():
    assert refusal(learned_positions, ranges={"seq": (1, 20)})[0].code == "outside-limits"


def test_pads_that_may_have_been_same_limit_the_size():
    def build(batch=1, height=8, width=8):
        body = "y = Conv<strides=[2,2], pads=[0,0,1,1]>(x, w)"
        return graph([batch, 2, height, width], body, w=weights(2, 2, 3, 3))

    fixed, report = assert_repaired(build)
    assert report.axes[1].limits.multiple_of == 2
    with pytest.raises(Exception, match="onnxfix requires"):
        run(fixed, feed(fixed, batch=2, height=9, width=8))


def test_a_healthy_model_with_a_limit_is_explained_and_not_changed():
    body = """d = Conv<strides=[4]>(x, w)  u = ConvTranspose<strides=[4]>(d, w)  s = Add(u, x)
        y = Conv(s, wide)"""
    shape, constants = ["batch", 2, "seq"], {"w": weights(2, 2, 4), "wide": weights(1, 2, 9)}
    model = graph(shape, body, "float[batch,1,frames] y", **constants)
    fixed, report = onnxfix.repair_with_report(model)
    assert report.outcome == "unchanged"
    assert list(map(wiring, fixed.graph.node)) == list(map(wiring, model.graph.node))
    assert str(report.axes[1].limits) == "a multiple of 4, at least 12"


def position_grid(height=4, width=4):
    body = "f = Reshape(x, flat)  y = Add(f, table)"
    return graph([1, 2, height, width], body, flat=[1, 2, -1], table=weights(2, height * width))


def position_ids_over_a_grid(height=4, width=4):
    body = "f = Reshape(x, flat)  p = Gather(table, ids)  y = Add(f, p)"
    ids = np.arange(height * width)
    return graph([height, width, 2], body, flat=[-1, 2], table=weights(64, 2), ids=ids)


def window_function(seq=12):
    return graph([1, seq], "y = Mul(x, window)", window=np.hanning(seq)[None])


def relative_positions(seq=12):
    return graph(
        [seq, 4],
        "k = Transpose(x)  s = MatMul(x, k)  r = MatMul(x, table)  y = Add(s, r)",
        table=weights(1, 4, 64)[..., -seq:],
    )


def table_across_a_join(seq=6, past=6):
    body = "c = Concat<axis=0>(k, x)  y = Add(c, table)"
    return graph(f"float[{seq},4] x, float[{past},4] k", body, table=weights(64, 4)[: past + seq])


def padded_to_a_single_block(seq=3):
    body = "p = Pad(x, pads)  y = Reshape(p, blocks)"
    return graph([2, seq], body, pads=[0, 0, 0, -seq % 4], blocks=[2, -(-seq // 4), 4])


def quarter_steps(seq=4):
    return graph([1, seq], "y = Add(x, ramp)", ramp=(np.arange(seq)[None] + 0.5) / 4)


def cut_near_both_ends(seq=3):
    return graph([1, seq], "y = Slice(x, one, end, one)", one=[1], end=[END])


@pytest.mark.parametrize(
    ("build", "code"),
    [
        (flatten_into_gemm, "fixed-size"),
        (position_grid, "position-grid"),
        (position_ids_over_a_grid, "position-table"),
        (pyramid_pool, "adaptive-pool"),
        (window_function, "folded-constant"),
        (cut_near_both_ends, "ambiguous-cut"),
        (quarter_steps, "ambiguous-step"),
        (attention_traced_at_one, "traced-at-one"),
        (table_across_a_join, "folded-constant"),
        (padded_to_a_single_block, "pad-target"),
        (relative_positions, "position-table"),
    ],
)
def test_what_the_file_cannot_say_is_refused(build, code):
    assert refusal(build, batch="none")[0].code == code


def test_a_declared_flatten_that_deals_one_image_into_rows_is_refused():
    model = graph(
        ["batch", 2, "height", "width"],
        "f = Reshape(x, flat)  y = Gemm(f, w)",
        "float[rows,3] y",
        flat=[-1, 32],
        w=weights(32, 3),
    )
    assert refusal(model)[0].code == "fixed-size"


def test_a_refusal_gives_the_flags_that_succeed():
    assert refusal(flatten_into_gemm)[1].suggestion == ("--shape", "x:batch,2,4,4")


@pytest.mark.parametrize(("dense", "shape"), [("rows", "x:1,5,columns"), ("x", "x:1,rows,7")])
def test_a_suggestion_fixes_only_the_length_that_is_refused(dense, shape):
    body = f"rows = Transpose<perm=[0,2,1]>(x)  y = MatMul({dense}, w)"
    model = graph([1, 5, 7], body, w=weights(5 if dense == "rows" else 7, 3))
    report = refusal(model, shapes=[1, "rows", "columns"], batch="none")[1]
    assert report.suggestion[:2] == ("--shape", shape)


def test_a_listed_choice_settles_a_refusal():
    finding = refusal(pyramid_pool, batch="none")[0]
    assert finding.choices == ("window", "adaptive")
    assert_repaired(pyramid_pool, [{"seq": 21}], assume={finding.id: "adaptive"})


def test_a_table_can_be_cut_from_its_end():
    assert_repaired(relative_positions, [{"seq": 7}], assume={"position-table": "last"})


def test_a_reference_settles_a_refusal():
    report = assert_repaired(cut_near_both_ends, reference=lambda arrays: arrays["x"][:, 1:])[1]
    assert evidence(report) == {"seq": "verified"}


def test_expected_outputs_verify_or_refuse():
    x = weights(1, 19, 3)
    right = {"inputs": {"x": x}, "expect": {"y": x.mean(1, keepdims=True)}}
    assert evidence(assert_repaired(mean_by_division, **right)[1]) == {"seq": "verified"}
    wrong = right | {"expect": {"y": x.max(1, keepdims=True)}}
    assert refusal(mean_by_division, batch="none", **wrong)[0].code == "check-failed"


def test_a_causal_model_is_verified_on_a_prefix():
    assert evidence(assert_repaired(causal_mask, ranges={"seq": (1, 12)})[1]) == {"seq": "verified"}


def test_a_prefix_does_not_verify_what_may_be_a_single_window():
    model = graph([2, 4, 3], "y = Reshape(x, windows)", windows=[2, 1, 4, 3])
    report = onnxfix.repair_with_report(model, shapes={"x": {1: "seq"}}, batch="none")[1]
    assert evidence(report) == {"seq": "inferred"}


def test_without_an_answer_an_axis_is_inferred_and_can_be_required():
    fixed, report = assert_repaired(band_mask)
    assert evidence(report) == {"seq": "inferred"}
    assert dims(fixed.graph.output[0]) == [1, "seq", 4]
    assert refusal(band_mask, batch="none", require="verified")[0].code == "not-verified"


def pairs_of_padded_rows(height=6, width=8):
    body = "pairs = Reshape(x, target) y = Pad(pairs, pads)"
    return graph([height, width], body, target=[height, width // 2, 2], pads=[0, 0, 0, 1, 0, 0])


def pairs_of_chosen_rows(width=8):
    body = "rows = Compress<axis=0>(x, mask) y = Reshape(rows, target)"
    inputs, outputs = f"float[6,{width}] x, bool[6] mask", f"float[?,{width // 2},2] y"
    return graph(inputs, body, outputs, target=[-1, width // 2, 2])


@pytest.mark.parametrize("build", [pairs_of_padded_rows, pairs_of_chosen_rows])
def test_no_other_axis_takes_up_the_remainder_of_a_cut(build):
    fixed, report = assert_repaired(build, assume={"ambiguous-split": "piece0"})
    width = next(axis for axis in report.axes if axis.name == "width")
    assert width.accepts(6) and not width.accepts(5)
    with pytest.raises(Exception, match="Reshape"):
        run(fixed, feed(fixed, height=4, width=5))


def test_chosen_rows_bring_no_limit_where_nothing_is_cut():
    def build(width=8):
        body = "rows = Compress<axis=0>(x, mask) y = Reshape(rows, target)"
        inputs = f"float[6,{width},2] x, bool[6] mask"
        return graph(inputs, body, f"float[?,{2 * width}] y", target=[-1, 2 * width])

    fixed, _ = assert_repaired(build, [{"width": 5}])
    assert not any(node.name.startswith("onnxfix requires") for node in fixed.graph.node)


def test_a_scalar_that_only_equals_the_length_is_asked_about():
    assert "size-in-scalar" not in codes(
        assert_repaired_as_written(scalar_that_equals_the_length)[1]
    )
    assert "size-in-scalar" in codes(assert_repaired_as_written(mean_and_then_a_fixed_divisor)[1])
