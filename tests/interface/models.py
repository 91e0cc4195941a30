"""The few models that the interface tests share, and the answers that they must give."""

from pathlib import Path

import numpy as np
import onnx

from tests.helpers import assert_answers, graph, weights

W = weights(12, 32)  # large enough to go to an external file


def dense(batch=1):
    """Traced at a batch of 1. With a name for `batch`, it claims a freedom that it lacks."""
    body = "[flatten] f = Reshape(x, flat)  [project] y = MatMul(f, w)"
    return graph([batch, 3, 4], body, f"float[{batch},32] y", flat=[1, 12], w=W)


def assert_dense(model, batch=5, name="x"):
    x = weights(batch, 3, 4)
    assert_answers(model, {name: x}, [x.reshape(batch, 12) @ W])


def healthy():
    return graph(["batch", 3], "[squash] y = Tanh(x)", "float[batch,3] y")


def distinct_rows():
    """A constant with one row for each sample, which no other batch size can use."""
    return graph([2, 4], "[offset] y = Add(x, rows)", "float[2,4] y", rows=weights(2, 4))


REFUSED = ("--shape", "x:batch,4")  # what `distinct_rows` cannot deliver


def tokens(seq=6):
    """Traced at a length of 6."""
    body = "[split] h = Reshape(x, heads)  y = Softmax(h)"
    return graph([1, seq, 4], body, f"float[1,{seq},2,2] y", heads=[1, 6, 2, 2])


def tokens_answer(x):
    powers = np.exp(x.reshape(*x.shape[:2], 2, 2))
    return powers / powers.sum(-1, keepdims=True)


def assert_tokens(model, seq=11):
    x = weights(1, seq, 4)
    assert_answers(model, {"x": x}, [tokens_answer(x)])


def endless():
    body = """[forever] y = Loop("", go, x) <body = b (int64 i, bool c, float[1,3] s)
        => (bool d, float[1,3] t) { d = Or(c, c)  t = Sin(s) }>"""
    return graph([1, 3], body, "float[1,3] y", go=True)


def nodes(model):
    return [(n.name, n.op_type, [*n.input], [*n.output], [*n.attribute]) for n in model.graph.node]


def save_external(model, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, **options)


def files():
    """Every file under the current folder, with its contents."""
    return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()}
