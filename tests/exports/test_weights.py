"""Exports with other weights are other models, however few elements differ."""

import numpy as np
import pytest

import onnxfix
from tests.helpers import evidence, graph, weights

TABLE, MATRIX, VECTOR = weights(3000, 32), weights(32, 32), weights(32)


def export(batch=1, seq=12, table=TABLE, w=MATRIX, gain=VECTOR, other=TABLE):
    body = """e = Gather(table, ids)  h = Cast<to=1>(other)  o = Gather(h, ids)  a = Add(e, o)
        t = Transpose(w)  m = MatMul(a, t)  n = LayerNormalization(m, gain)  y = Reshape(n, s)"""
    stored = {"table": table, "w": w, "gain": gain, "other": other.astype(np.float16)}
    return graph(f"int64[{batch},{seq}] ids", body, s=[batch, seq, 4, 8], **stored)


@pytest.mark.parametrize("sizes", [{"seq": 19}, {"batch": 3}])
@pytest.mark.parametrize(
    ("name", "stored"), [("table", TABLE), ("other", TABLE), ("w", MATRIX), ("gain", VECTOR)]
)
def test_one_retrained_element_is_another_model(name, stored, sizes):
    tuned = stored.copy()
    tuned.flat[stored.size * 7 // 9] += 0.25
    with pytest.raises(onnxfix.InputError, match=f"holds other weights .*'{name}'"):
        onnxfix.repair(export(), also=[export(**sizes, **{name: tuned})])


def test_equal_weights_are_one_model():
    report = onnxfix.repair_with_report(export(), also=[export(seq=19)])[1]
    assert set(evidence(report).values()) == {"verified"}


TABLE = weights(300, 8)
TUNED = np.concatenate([TABLE[:-1], TABLE[-1:] + 1])


def lookup(seq, table="u = Identity(t)", ids="i = Identity(x)", **constants):
    body = f"{table}  {ids}  e = Gather(u, i)  y = Reshape(e, s)"
    return graph(f"int64[1,{seq}] x", body, f"float[1,{seq},2,4] y", s=[1, seq, 2, 4], **constants)


@pytest.mark.parametrize(
    ("table", "stored"),
    [
        ("u = Transpose(t)", lambda t: {"t": t.T.copy()}),
        ("u = Add(t, d)", lambda t: {"t": TABLE, "d": t - TABLE}),
        ("u = Identity(t)", lambda t: {"t": np.concatenate([t, weights(6, 8)])}),
    ],
)
def test_weights_are_compared_in_whichever_form_they_are_stored(table, stored):
    first = lookup(5, t=TABLE)
    assert onnxfix.diagnose(first, also=[lookup(11, table, **stored(TABLE))])
    with pytest.raises(onnxfix.InputError, match="holds other weights"):
        onnxfix.repair(first, also=[lookup(11, table, **stored(TUNED))])


def test_weights_in_attributes_are_compared():
    ids = (
        "i = ai.onnx.ml.LabelEncoder<keys_int64s=[0,299], values_int64s=[1,%d], default_int64=0>(x)"
    )
    with pytest.raises(onnxfix.InputError, match="holds other weights at LabelEncoder"):
        onnxfix.repair(lookup(5, ids=ids % 5, t=TABLE), also=[lookup(11, ids=ids % 6, t=TABLE)])
