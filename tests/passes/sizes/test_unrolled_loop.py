"""Loops that an exporter unrolled become one Scan, and other chains of picks do not."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    assert_answers,
    assert_repaired,
    codes,
    feed,
    free_shapes,
    graph,
    operators,
    refusal,
    run,
    weights,
)

SIZES = [{"batch": 3, "seq": 9}, {"batch": 1, "seq": 1}, {"batch": 2, "seq": 2}]


def pick(kind, source, name, t, seq):
    if kind == "gather":
        return f"{name}{t} = Gather<axis=1>({source}, at{t}) "
    if kind == "slice":
        piece = f"{name}{t}s = Slice({source}, from{t}, from{t + 1}, one) "
    else:
        pieces = ", ".join(f"{name}{k}s" for k in range(seq))
        piece = f"{pieces} = Split<axis=1, num_outputs={seq}>({source}) " if t == 0 else ""
    return f"{piece} {name}{t} = Squeeze({name}{t}s, one) "


def layer(source, name, seq, kind="gather", first="zeros", backward=False, step=None):
    """The body of a recurrence, and the name of its last state. Its stack is called `name`."""
    body = "".join(pick(kind, source, f"{name}x", t, seq) for t in range(seq))
    state = first
    for t in range(seq)[:: -1 if backward else 1]:
        n = f"{name}{t}"
        body += f"{n}i = MatMul({name}x{t}, w) "
        if step is not None:
            body += step(n, t, state)
        elif state is None:  # an optimiser dropped the product with zeros
            body += f"{n}h = Tanh({n}i) "
        else:
            body += f"{n}r = MatMul({state}, u)  {n}a = Add({n}i, {n}r)  {n}h = Tanh({n}a) "
        body += f"{n}u = Unsqueeze({n}h, one) "
        state = f"{n}h"
    pieces = ", ".join(f"{name}{t}u" for t in range(seq))
    return f"{body} {name} = Concat<axis=1>({pieces}) ", state


def model(body, batch, seq, outputs="float y", inputs="", **constants):
    constants |= {f"at{t}": t for t in range(seq)} | {f"from{t}": [t] for t in range(seq + 1)}
    constants |= {"w": weights(4, 4) / 2, "u": weights(4, 4, seed=1) / 2, "one": [1]}
    zeros = np.zeros((batch, 4))
    return graph(f"float[{batch},{seq},4] x{inputs}", body, outputs, zeros=zeros, **constants)


def stacked(**how):
    return lambda batch=2, seq=6: model(layer("x", "y", seq, **how)[0], batch, seq)


def last_state(**how):
    def build(batch=1, seq=6):
        body, state = layer("x", "a", seq, **how)
        return model(f"{body} y = Relu({state})", batch, seq)

    return build


def with_given_state(batch=1, seq=6):
    body, state = layer("x", "y", seq, first="h")
    body += f"z = Identity({state})"
    return model(body, batch, seq, "float y, float z", f", float[{batch},4] h")


def two_layers(batch=1, seq=6):
    return model(layer("x", "a", seq)[0] + layer("a", "y", seq)[0], batch, seq)


def both_ways(batch=1, seq=6):
    body = layer("x", "a", seq)[0] + layer("x", "b", seq, backward=True)[0]
    return model(f"{body} y = Concat<axis=2>(a, b)", batch, seq)


def appended(batch=1, seq=6):
    body, joined = layer("x", "a", seq)[0], "start"
    for t in range(seq):
        body, joined = f"{body} j{t} = Concat<axis=1>({joined}, a{t}u) ", f"j{t}"
    return model(f"start = Unsqueeze(zeros, one) {body} y = Neg({joined})", batch, seq)


def without_state(batch=1, seq=6):
    return model(layer("x", "y", seq, step=lambda n, t, h: f"{n}h = Relu({n}i) ")[0], batch, seq)


def running_sum(batch=1, seq=6):
    body = "".join(pick("gather", "x", "x", t, seq) for t in range(seq)) + "s0 = Identity(x0) "
    body += "".join(f"s{t} = Add(s{t - 1}, x{t}) " for t in range(1, seq))
    return model(f"{body} y = Neg(s{seq - 1})", batch, seq)


LOOPS = {
    "gathers": stacked(),
    "slices": stacked(kind="slice"),
    "split": stacked(kind="split"),
    "folded first step": stacked(first=None),
    "backward": stacked(backward=True),
    "backward and folded": stacked(backward=True, first=None),
    "last state": last_state(),
    "last state, folded": last_state(first=None),
    "last state, backward": last_state(backward=True),
    "given state": with_given_state,
    "two layers": two_layers,
    "both ways": both_ways,
    "appended": appended,
    "no state": without_state,
    "running sum": running_sum,
}


@pytest.mark.parametrize("name", LOOPS)
def test_unrolled_steps_become_a_scan(name):
    fixed, report = assert_repaired(LOOPS[name], SIZES)
    assert "unrolled-loop" in codes(report)
    assert operators(fixed).count("Scan") == 1 + (name in ("two layers", "both ways"))


def weighted_by_step(batch=1, seq=6):
    def step(n, t, h):
        return f"{n}m = Mul({n}i, k{t})  {n}h = Add({n}m, {h}) "

    shares = {f"k{t}": (t + 1) / seq for t in range(seq)}
    return model(layer("x", "y", seq, step=step)[0], batch, seq, **shares)


def with_rule(rule):
    def build(batch=1, seq=6):
        def step(n, t, h):
            return f"{n}a = Add({n}i, {h})  {n}h = {'Relu' if rule(t, seq) else 'Tanh'}({n}a) "

        return model(layer("x", "y", seq, step=step)[0], batch, seq)

    return build


def reads_a_middle_step(batch=1, seq=6):
    return model(layer("x", "a", seq)[0] + f"y = Add(a{seq - 1}h, a{seq - 2}h)", batch, seq)


@pytest.mark.parametrize(
    "build",
    [
        weighted_by_step,
        with_rule(lambda t, seq: t == seq - 1),
        with_rule(lambda t, seq: t < seq // 3),
        with_rule(lambda t, seq: t % 2),
        reads_a_middle_step,
    ],
)
def test_steps_that_differ_are_refused(build):
    assert refusal(build)[0].code == "unrolled-loop"


def test_a_loop_over_a_fixed_axis_stays_unrolled():
    fixed, _ = assert_repaired(stacked(), SIZES, free=["batch"])
    assert "Scan" not in operators(fixed)


def test_exports_with_other_numbers_of_steps_verify_the_scan():
    build = stacked(first=None)
    fixed, report = onnxfix.repair_with_report(
        build(), shapes=free_shapes(build), also=[build(2, 9), build(2, 4)]
    )
    assert {axis.evidence for axis in report.axes} == {"verified"}
    assert_answers(fixed, feed(build(3, 13)), run(build(3, 13), feed(build(3, 13))))


def mean_of_steps(divisor=None):
    def build(batch=1, seq=6):
        body, state = layer("x", "a", seq, step=lambda n, t, h: f"{n}h = Add({h}, {n}i) ")
        return model(f"{body} y = Div({state}, n)", batch, seq, n=divisor or float(seq))

    return build


def test_a_sum_over_the_steps_is_divided_by_their_number_and_by_no_other():
    assert "size-in-scalar" in codes(assert_repaired(mean_of_steps(), SIZES)[1])
    assert "size-in-scalar" not in codes(assert_repaired(mean_of_steps(7.0), SIZES)[1])


def test_a_rate_in_the_body_that_equals_one_over_the_steps_is_a_question():
    def build(batch=1, seq=6):
        def step(n, t, h):
            return f"{n}m = Mul({n}i, rate)  {n}a = Add({n}m, {h})  {n}h = Tanh({n}a) "

        return model(layer("x", "y", seq, step=step)[0], batch, seq, rate=1 / seq)

    finding = refusal(build)[0]
    assert finding.code == "size-in-scalar"
    assert_repaired(build, SIZES, assume={finding.id: finding.choices[0]})


def test_the_last_three_steps_are_not_taken_for_all_of_them():
    body = "".join(f"x{k} = Gather<axis=1>(x, back{k}) " for k in range(3))
    body += "a = Add(zeros, x0)  b = Add(a, x1)  y = Add(b, x2)"
    last = model(body, 1, 3, **{f"back{k}": k - 3 for k in range(3)})
    assert refusal(last, shapes={"x": {1: "seq"}})[0].code == "unrolled-loop"
