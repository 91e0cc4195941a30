"""Decoders with a cache: few flags, axes that follow, and positions that start after the cache."""

import numpy as np
import pytest

import onnxfix
from onnxfix._cli import main
from tests.helpers import (
    assert_answers,
    codes,
    dims,
    evidence,
    feed,
    graph,
    refusal,
    run,
    weights,
)

WIDTH = 8
AXES = {"*": {0: "batch"}, "x": {1: "seq"}, "cache.*": {1: "past"}}
STEP = {"*": {0: "batch"}, "cache.*": {1: "past"}}


def angles(at, base=10000.0, scale=1.0):
    rates = (base ** -(np.arange(WIDTH // 2) / (WIDTH // 2)) * scale).astype(np.float32)
    return np.outer(np.float32(at), rates)


def rotary(at, **how):
    turned = np.tile(angles(at, **how), 2)[None]
    body = "a = Mul(x, cos)  n = Gather<axis=2>(x, swap)  b = Mul(n, sin)  p = Add(a, b)"
    return body, {"cos": np.cos(turned), "sin": np.sin(turned), "swap": np.roll(range(WIDTH), 4)}


def rotary_in_16_bits(at, **how):
    body, stored = rotary(at, **how)
    body = body.replace("(x,", "(h,").replace("p =", "s =")
    stored |= {name: stored[name].astype(np.float16) for name in ("cos", "sin")}
    return f"h = Cast<to=10>(x)  {body}  p = Cast<to=1>(s)", stored


def sinusoids(at):
    table = np.stack([np.sin(angles(at)), np.cos(angles(at))], -1).reshape(1, -1, WIDTH)
    return "p = Add(x, table)", {"table": table}


def learned(at):
    return "r = GatherND(table, at)  p = Add(x, r)", {
        "table": weights(64, WIDTH),
        "at": at[:, None],
    }


def folded_rows(at):
    """The rest of the table is lost, and nothing looks like a position."""
    return "p = Mul(x, table)", {"table": np.float32(2 + at)[None, :, None]}


def decoder(positions=rotary, batch=1, seq=4, past=7, **how):
    total = past + seq
    placed, stored = positions(np.arange(past, total), **how)
    body = f"""{placed}  keys = Concat<axis=1>(cache_k, p)  items = Concat<axis=1>(cache_v, x)
        t = Transpose<perm=[0,2,1]>(keys)  scores = MatMul(p, t)  on = Cast<to=9>(mask)
        read = Gather<axis=1>(on, every)  seen = And(read, causal)
        masked = Where(seen, scores, low)  w = Softmax(masked)  y = MatMul(w, items)"""
    cache = ", ".join(f"float[{batch},{past},{WIDTH}] cache_{kind}" for kind in "kv")
    inputs = f"float[{batch},{seq},{WIDTH}] x, int64[{batch},{total}] mask, {cache}"
    stored |= {"causal": np.tri(seq, total, past, bool), "every": np.arange(total)[None]}
    model = graph(inputs, body, "float y, float keys, float items", low=-1e9, **stored)
    for value in model.graph.input:
        value.name = value.name.replace("_", ".")
    for node in model.graph.node:
        node.input[:] = [name.replace("_", ".") for name in node.input]
    return model


def assert_decodes(fixed, positions, sizes, tolerance=1e-4, **how):
    for batch, seq, past in sizes:
        truth = decoder(positions, batch, seq, past, **how)
        assert_answers(fixed, feed(truth), run(truth, feed(truth)), tolerance)


@pytest.mark.parametrize("positions", [rotary, sinusoids, learned])
def test_three_patterns_free_a_decoder_from_prefill_on(positions):
    fixed, report = onnxfix.repair_with_report(decoder(positions), axis=AXES)
    assert_decodes(fixed, positions, [(3, 9, 0), (2, 1, 40), (1, 3, 2)])
    assert report.inputs["mask"] in (("batch", "past+seq"), ("batch", "seq+past"))
    assert "related-axis" in codes(report, "note")
    past = next(axis for axis in report.axes if axis.name == "past")
    assert (past.evidence, past.compared[0]) == ("inferred", 0)


@pytest.mark.parametrize("positions", [rotary, sinusoids, learned])
@pytest.mark.parametrize(("batch", "seq"), [(1, 1), (2, 1), (1, 3)])
def test_the_position_of_a_fixed_step_follows_the_cache(positions, batch, seq):
    fixed = onnxfix.repair(decoder(positions, batch, seq), axis=STEP)
    assert_decodes(fixed, positions, [(3, seq, 0), (2, seq, 40)])


@pytest.mark.parametrize("seq", [1, 4])
@pytest.mark.parametrize("base", [10000.0, 500000.0])
def test_rotary_rows_in_16_bits_hold_far_beyond_the_trace(seq, base):
    fixed = onnxfix.repair(decoder(rotary_in_16_bits, seq=seq, base=base), axis=STEP)
    truth = decoder(rotary_in_16_bits, 2, seq, 900, base=base)
    np.testing.assert_allclose(run(fixed, feed(truth))[1], run(truth, feed(truth))[1], atol=0.01)


def test_a_rotary_table_in_16_bits_outgrows_its_length():
    def build(seq):
        body, stored = rotary_in_16_bits(np.arange(seq))
        return graph([1, seq, WIDTH], f"{body}  y = Identity(p)", **stored)

    fixed = onnxfix.repair(build(12), shapes={"x": {1: "seq"}})
    assert_answers(fixed, feed(build(700)), run(build(700), feed(build(700))), 0.01)


@pytest.mark.parametrize("seq", [1, 4])
@pytest.mark.parametrize("scale", [0.25, np.array([1, 1, 0.4, 0.125])])
def test_frequencies_that_were_scaled_are_read_from_the_rows(seq, scale):
    fixed = onnxfix.repair(decoder(seq=seq, scale=scale), axis=STEP)
    assert_decodes(fixed, rotary, [(2, seq, 30)], scale=scale)


@pytest.mark.parametrize("seq", [1, 4])
def test_rows_at_another_position_than_the_end_of_the_cache_are_refused(seq):
    model = decoder(lambda at: rotary(at + 2), seq=seq)
    assert refusal(model, axis=STEP)[0].code == "folded-position"


def test_the_end_of_a_position_table_is_a_limit_on_the_cache():
    fixed, report = onnxfix.repair_with_report(decoder(learned, seq=1), axis=STEP)
    assert [axis.limits.max for axis in report.axes if axis.name == "past"] == [63]
    assert any((node.name or "").startswith("onnxfix requires") for node in fixed.graph.node)


@pytest.mark.parametrize("loop_batch", [False, True])
def test_a_repair_whose_steps_differ_from_one_call_is_refused(loop_batch):
    finding, report = refusal(decoder(folded_rows), axis=AXES, loop_batch=loop_batch)
    assert "its own cache" in finding.message
    assert ("--loop-batch" in report.suggestion) == loop_batch
    assert report.keywords["shapes"]["x"][1] == 4


def test_a_suggestion_spells_out_the_axes_that_follow(tmp_path):
    model = decoder(lambda at: rotary(at + 2), seq=1)
    (source := tmp_path / "in.onnx").write_bytes(model.SerializeToString())
    suggestion = refusal(model, axis=STEP | {"mask": {1: "past+1"}})[1].suggestion
    assert "mask:batch,8" in suggestion
    assert main([str(source), str(tmp_path / "out.onnx"), *suggestion]) == 0


def test_a_mask_under_a_name_of_its_own_is_tied():
    fixed, report = onnxfix.repair_with_report(decoder(), axis=AXES | {"mask": {1: "total"}})
    assert_decodes(fixed, rotary, [(2, 3, 9)])
    assert dims(fixed.graph.input[1]) == ["batch", "total"]
    assert set(evidence(report)) == {"batch", "seq", "past"}


def summed(seq=6):
    return graph(
        f"float[2,{seq}] a, float[2,{seq}] b, float[6] c",
        "y = Add(a, b)  z = Neg(c)",
        "float y, float z",
    )


def test_only_an_axis_that_must_follow_is_freed():
    fixed = onnxfix.repair(summed(), shapes={"a": {1: "seq"}})
    assert list(map(dims, fixed.graph.input)) == [[2, "seq"], [2, "seq"], [6]]
    assert_answers(fixed, feed(summed(9)), run(summed(9), feed(summed(9))))


def test_an_axis_that_was_given_as_a_number_does_not_follow():
    assert refusal(summed(), shapes={"a": {1: "seq"}, "b": [2, 6]})[0].code == "fixed-size"


def test_a_range_from_zero_runs_the_empty_cache():
    report = onnxfix.repair_with_report(decoder(), axis=AXES, ranges={"past": (0, 20)})[1]
    past = next(axis for axis in report.axes if axis.name == "past")
    assert past.accepts(0) and 0 in past.tried


def test_a_range_from_zero_is_refused_where_the_model_needs_an_element():
    model = graph([2, 5], "y = Gather<axis=1>(x, at)", at=0)
    options = {"shapes": {"x": {1: "seq"}}, "ranges": {"seq": (0, 9)}}
    assert refusal(model, **options)[0].code == "outside-limits"


def test_the_command_takes_patterns(tmp_path):
    source, result = tmp_path / "in.onnx", tmp_path / "out.onnx"
    source.write_bytes(decoder().SerializeToString())
    flags = ["--shape", "cache.*:batch,past,8", "--axis", "*:0=batch", "--axis", "x:-2=seq"]
    assert main([str(source), str(result), *flags]) == 0
    assert_decodes(result, rotary, [(2, 3, 9)])


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        ({"past.*": {1: "past"}}, "no input like 'past.*'"),
        ({"cache.*": {3: "past"}}, "has an axis 3"),
        ({"x": ["batch"]}, "a dict of dims"),
        ({"x": {1: "1-2"}}, "is not a dim"),
    ],
)
def test_a_pattern_that_cannot_apply_is_an_error(axis, message):
    with pytest.raises(onnxfix.InputError, match=message):
        onnxfix.repair(decoder(), axis=axis)


def test_a_name_that_looks_like_a_glob_means_that_input():
    model = graph("float[2,3] a, float[2,5] ab", "y = Neg(a)  z = Neg(ab)", "float y, float z")
    model.graph.input[0].name = model.graph.node[0].input[0] = "a*"
    fixed = onnxfix.repair(model, axis={"a*": {1: "n"}})
    assert list(map(dims, fixed.graph.input)) == [[2, "n"], [2, 5]]


def after_padding_rows(at):
    return learned(at + 2)


def sliced(at):
    stored = {"table": weights(64, WIDTH), "first": [at[0]], "end": [at[-1] + 1]}
    return "r = Slice(table, first, end)  p = Add(x, r)", stored


def damped(at):
    body, stored = rotary(at)
    fading = np.tile(np.float32([0.3, 0.5, 0.7, 0.9]), 2) ** np.float32(at / 50)[:, None]
    return body, stored | {name: stored[name] * fading for name in ("cos", "sin")}


@pytest.mark.parametrize("positions", [after_padding_rows, sliced])
@pytest.mark.parametrize(("seq", "axis"), [(1, STEP), (4, AXES)])
def test_a_whole_table_is_read_from_the_end_of_the_cache(positions, seq, axis):
    fixed = onnxfix.repair(decoder(positions, seq=seq), axis=axis)
    assert_decodes(fixed, positions, [(3, seq, 0), (2, 2 * seq - 1, 40)])


def test_a_rotation_that_fades_with_the_position_is_refused():
    assert refusal(decoder(damped, seq=1), axis=STEP)[0].code == "folded-position"


@pytest.mark.parametrize(("past", "mask"), [(20, 21), ("past", "past+1")])
def test_an_axis_that_follows_is_fixed_with_those_that_it_follows(past, mask):
    fixed = onnxfix.repair(decoder(), axis={"x": {1: 1}, "cache.*": {1: past}})
    assert dims(fixed.graph.input[1]) == [1, mask]
    assert_decodes(fixed, rotary, [(1, 1, 20)])
