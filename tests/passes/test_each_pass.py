"""Each pass has a model that it must act on, and a look-alike that it must leave alone.

Both are checked by value at other sizes, unless the pass is one that refuses.
"""

import numpy as np
import pytest

import onnxfix
from onnxfix import _idioms
from onnxfix._passes import PASSES
from tests.helpers import assert_answers, assert_repaired, feed, graph, refusal, run, weights
from tests.passes.sizes import held_models as held
from tests.passes.sizes import length_models as lengths

ACT = '<domain: "local", opset_import: ["": 18]> act (a) => (b) { b = Relu(a) }'
SHORTER = [{"batch": 3, "seq": 6, "past": 5, "height": 4, "width": 6}]


def plain(batch=1, seq=12):
    return graph([batch, seq, 4], "y = Tanh(x)")


def viewed(batch=1, seq=12, copies=False):
    return graph(
        [batch, seq, 4], "y = Reshape(x, to)", to=[0, 0, 2, 2] if copies else [batch, seq, 2, 2]
    )


def squeezed(axes="", batch=2, seq=12):
    return graph([batch, 1, seq], f"y = Squeeze(x{axes})", one=[1])


def transform(rank=2, seq=24):
    shape = [1, seq, 1][:rank]
    return graph(
        shape, 'y = STFT(x, hop, "", frame)', f"float[1,{(seq - 4) // 2 + 1},3,2] y", hop=2, frame=4
    )


def piece(position="at", seq=12):
    body = f"s = SplitToSequence<axis=1>(x, parts)  y = SequenceAt(s, {position})"
    return graph([seq, 5], body, parts=[2, 3], at=1)


def listed(seq=12):
    return graph([seq, 5], "s = SequenceConstruct(x)  y = SequenceAt(s, at)", at=0)


def overlapping_cuts(seq=12):
    cuts = "".join(
        f"s{k} = Slice(x, a{k}, b{k}, one)  u{k} = Unsqueeze(s{k}, one) " for k in range(3)
    )
    bounds = {
        f"{end}{k}": [k * (end == "a") + (k + 1) * (end == "b")] for k in range(3) for end in "ab"
    }
    return graph([seq, 9], f"{cuts} y = Concat<axis=1>(u0, u1, u2)", one=[1], **bounds)


def branch(test, batch=1):
    body = f"""flag = {test}  y = If(flag) <then_branch = t () => (float[?,?] p) {{ p = Sin(x) }},
        else_branch = e () => (float[?,?] q) {{ q = Cos(x) }}>"""
    inputs = f"float[{batch},3] x, bool switch"
    return graph(inputs, body, f"float[{batch},3] y", yes=True)


def cut_table(seq=12, grows=True):
    body = "t = Slice(table, zero, end)  y = Add(x, t)"
    shape = [seq, 4] if grows else [seq, 3, 4]
    return graph(shape, body, table=weights(64, 4), zero=[0], end=[seq if grows else 3])


def unbound(axis, seq=3):
    count = (seq, 3)[axis]
    pieces = ", ".join(f"s{k}" for k in range(count))
    body = f"{pieces} = Split<axis={axis}, num_outputs={count}>(x)  y = Sum({pieces})"
    return graph([seq, 3], body)


def step_after_cache(constant, past=8):
    body = "r = Mul(x, c)  y = Concat<axis=0>(k, r)"
    return graph(f"float[1,4] x, float[{past},4] k", body, c=np.full((1, 4), constant))


def acted(build, **options):
    """The passes that changed the model, and the codes of what they found."""
    report = assert_repaired(build, SHORTER, **options)[1]
    return {one.name for one in report.passes} | {finding.code for finding in report.findings}


REPAIRS = {
    "inline-functions": (
        lambda batch=1: graph(
            [batch, 3], "a = local.act(x)  y = Reshape(a, to)", functions=ACT, to=[batch, 3, 1]
        ),
        plain,
    ),
    "signal-rank": (lambda seq=24: transform(2, seq), lambda seq=24: transform(3, seq)),
    "sequence-pieces": (lambda seq=12: piece(seq=seq), listed),
    "unrolled-frames": (lengths.framing, overlapping_cuts),
    "bare-squeeze": (
        lambda batch=2, seq=12: squeezed("", batch, seq),
        lambda batch=2, seq=12: squeezed(", one", batch, seq),
    ),
    "baked-reshape": (lambda seq=12: viewed(1, seq), lambda seq=12: viewed(1, seq, copies=True)),
    "baked-size": (lengths.causal_convolution, lengths.first_steps),
    "baked-output-shape": (held.deconvolution, held.deconvolution_of_a_point),
    "frozen-scale": (held.resized_grid, held.resized_kernel),
    "folded-constant": (lengths.causal_mask, lengths.bias_as_wide_as_the_length),
    "whole-map-pool": (lengths.pool_over_the_map, lengths.pool_with_a_window),
    "same-padding": (lengths.same_padding, lengths.even_padding),
    "baked-index": (lengths.last_step, lengths.first_step),
    "size-in-scalar": (lengths.mean_by_division, held.scaled_scores),
    "constant-branches": (
        lambda batch=1: branch("Identity(yes)", batch),
        lambda batch=1: branch("Identity(switch)", batch),
    ),
    "batch": (lambda batch=1: viewed(batch), lambda batch=2: viewed(batch)),
    "guards": (lambda seq=12: cut_table(seq), lambda seq=12: cut_table(seq, grows=False)),
    "position-table": (lengths.learned_positions, lengths.sinusoids),
    "opset": (
        lambda batch=1: graph(
            [batch, 3, 4],
            "y = Concat<axis=1>(t, x)",
            opset=7,
            t=weights(1, 4)[None].repeat(batch, 0),
        ),
        lambda batch=1: graph([batch, 3, 4], "y = Concat<axis=1>(x, x)", opset=7),
    ),
}
REFUSALS = {
    "fixed-size": (lengths.flatten_into_gemm, lengths.resize_into_a_fixed_layer),
    "traced-at-one": (lengths.attention_traced_at_one, lambda seq=1: plain(2, seq)),
    "adaptive-pool": (lengths.pyramid_pool, lengths.resize_to_skip),
    "unrolled-loop": (lambda seq=3: unbound(0, seq), lambda seq=3: unbound(1, seq)),
    "folded-position": (
        lambda past=8: step_after_cache(np.cos(past), past),
        lambda past=8: step_after_cache(0.5, past),
    ),
}


def biased(shape, opset=18, attributes=""):
    dims = ",".join(map(str, shape))
    return graph(shape, f"y = Add{attributes}(x, b)", f"float[{dims}] y", opset, b=weights(3))


def positives():
    return graph(
        [1, 6],
        "k = Greater(x, zero)  f = Reshape(k, flat)  y = Compress(x, f)",
        "float[n] y",
        zero=0.0,
        flat=[-1],
    )


# A model and options on which the pass runs, and those on which it does not.
REQUESTS = {
    "ir-version": ((plain(), {"ir_version": 8}), (plain(), {"ir_version": 10})),
    "input-shapes": ((plain(), {}), (plain(), {"keep_static": True})),
    "pin-axes": ((viewed(), {"shapes": {"x": {0: 5}}}), (viewed(), {"shapes": {"x": {0: 1}}})),
    "looped-nodes": ((positives(), {"loop_batch": True}), (viewed(), {"loop_batch": True})),
    "misaligned-operand": ((biased([1, 3, 5]), {}), (biased([1, 3, 3]), {})),
    "legacy-broadcast": (
        (biased([1, 3, 3], 6, "<broadcast=1, axis=1>"), {}),
        (biased([1, 3, 3], 7), {}),
    ),
}
# These run on every model. The tests of the driver have the cases for what they find.
ALWAYS = {"rule-failed", "saved-shapes"}
# These need more set-up, and have their cases in files of their own.
ELSEWHERE = {
    "batch-first",
    "class-maps",
    "fixed-sequences",
    "function-bodies",
    "looped-batch",
    "lone-window",
    "roll-up",
    "stated-constant",
    "operand-type",
    "opset-too-new",
    "schema-form",
    "fallback-operator",
    "zero-bias",
    "late-axis",
    "operand-rank",
    "missing-kernel",
    "dead-branch",
    "training-mode",
    "unstable-form",
    "short-table",
    "split-by-count",
    "non-spatial-norm",
    "dropped-default",
    "output-shape",
    "moved-constant",
    "own-scale",
    "older-forms",
    "gathered-pool",
}


def test_every_pass_has_its_cases():
    names = {one.name for stage in (*PASSES.values(), _idioms.PASSES) for one in stage}
    assert names == {*REPAIRS, *REFUSALS, *REQUESTS, *ALWAYS, *ELSEWHERE}


@pytest.mark.parametrize("name", REPAIRS)
def test_a_repairing_pass_acts(name):
    assert name in acted(REPAIRS[name][0])


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusing_pass_refuses(name):
    assert refusal(REFUSALS[name][0], batch="none")[0].code == name


@pytest.mark.parametrize("name", REPAIRS | REFUSALS)
def test_a_look_alike_is_left_alone(name):
    assert name not in acted((REPAIRS | REFUSALS)[name][1])


@pytest.mark.parametrize("name", REQUESTS)
def test_a_pass_runs_only_where_it_is_needed(name):
    (needy, options), (fine, others) = REQUESTS[name]
    assert name in {one.name for one in onnxfix.repair_with_report(needy, **options)[1].passes}
    fixed, report = onnxfix.repair_with_report(fine, **others)
    assert name not in {one.name for one in report.passes}
    assert_answers(fixed, feed(fine), run(fine, feed(fine)))


def test_a_rewritten_node_keeps_its_name_and_notes_and_sizes_are_shared():
    body = "[split] h = Reshape(x, heads)  t = Tanh(h)  [merge] y = Reshape(t, merged)"
    model = graph([1, 12, 4], body, heads=[1, 12, 2, 2], merged=[1, 12, 4])
    model.graph.node[0].doc_string = "splits the heads"
    model.graph.node[0].metadata_props.add(key="source", value="model.py")
    fixed = onnxfix.repair(model, shapes={"x": {1: "seq"}}, batch="none")
    split, merge = (node for node in fixed.graph.node if node.op_type == "Reshape")
    assert (split.name, merge.name) == ("split", "merge")
    assert split.doc_string.startswith("splits the heads\nonnxfix")
    assert [(e.key, e.value) for n in fixed.graph.node for e in n.metadata_props] == [
        ("source", "model.py")
    ]
    assert [node.op_type for node in fixed.graph.node].count("Shape") == 1


def test_the_report_lists_the_passes_and_their_checks():
    report = onnxfix.repair_with_report(viewed())[1]
    checked = [(one.name, one.checked_against) for one in report.passes]
    against = "the original, at the traced size"
    assert checked == [("input-shapes", against), ("batch", against), ("saved-shapes", against)]
    assert onnxfix.Report.from_json(report.to_json()) == report
    unchecked = onnxfix.repair_with_report(viewed(), verify=False)[1]
    assert [one.checked_against for one in unchecked.passes] == [None] * 3
