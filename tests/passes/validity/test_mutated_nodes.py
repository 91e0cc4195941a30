"""Whatever is done to a node, the answer is a model that loads, or an error that says where."""

import os
import random

import onnx
import pytest
from onnx import helper

import onnxfix
from tests.helpers import feed, graph, run, weights

SEEDS = range(int(os.environ.get("ONNXFIX_MUTATIONS", 60)))
IMAGE = """c = Conv<pads=[1,1,1,1], kernel_shape=[3,3]>(x, w, b)
    n = BatchNormalization(c, b, b, b, ones)
    r = LeakyRelu<alpha=0.1>(n)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    u = Resize<mode="linear">(p, "", by)  j = Concat<axis=1>(u, x)  d = Pad(j, pads)
    m = ReduceMean<axes=[2,3], keepdims=0>(d)  y = Gemm<transB=1>(m, head)"""
TEXT = """e = Gather<axis=0>(table, x)  a, z = Split<axis=2, num_outputs=2>(e)  v = Reshape(a, to)
    t = Transpose<perm=[0,2,1,3]>(v)  s = Softmax<axis=-1>(t)  f = Flatten<axis=2>(s)
    k = Constant<value=int64[1] {3}>()  top, i = TopK(f, k)  g = Cast<to=1>(i)
    q = Einsum<equation="ab,ab->ab">(top, g)  l = Slice(q, zero, k, one)
    y = If(yes) <then_branch = t () => (float[] o) { o = CumSum(l, axis) },
                 else_branch = e () => (float[] p) { p = Clip(l, low) }>"""
VALUES = [0, -7, 2.5, "text", [1, 2], [0.5], helper.make_tensor("t", 1, [1], [1.0])]


def healthy(chance):
    if chance.random() < 0.5:
        constants = {"w": weights(3, 3, 3, 3), "b": weights(3), "ones": [1.0] * 3, "pads": [0] * 8}
        return graph(
            [1, 3, 8, 8], IMAGE, opset=13, by=[1.0, 1, 2, 2], head=weights(4, 6), **constants
        )
    constants = {"to": [1, 5, 2, 2], "zero": [0], "one": [1], "yes": True, "axis": 1, "low": 0.0}
    return graph("int64[1,5] x", TEXT, table=weights(9, 8), **constants)


def mutate(model, chance):
    node = chance.choice(model.graph.node)
    kind = chance.choice(["operand", "extra", "blank", "output", "operator", "opset", "foreign"])
    if node.attribute and chance.random() < 0.5:
        attribute = node.attribute.pop(chance.randrange(len(node.attribute)))
        if chance.random() < 0.7:
            node.attribute.append(helper.make_attribute(attribute.name, chance.choice(VALUES)))
    elif kind == "operand" and node.input:
        node.input.pop(chance.randrange(len(node.input)))
    elif kind == "extra":
        node.input.append(chance.choice(model.graph.initializer).name)
    elif kind == "blank" and node.input:
        node.input[chance.randrange(len(node.input))] = chance.choice(["", "x"])
    elif kind == "output":
        node.output.append("further")
    elif kind == "operator":
        node.op_type = chance.choice(sorted({s.name for s in onnx.defs.get_all_schemas()}))
    elif kind == "opset":
        model.opset_import[0].version = chance.randrange(1, 32)
    else:
        name = chance.choice(["axis", "axes", "to", "value", "mode", "pads", "broadcast", "dim"])
        node.attribute.append(helper.make_attribute(name, chance.choice(VALUES)))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mutated_node_is_repaired_or_named(seed):
    chance = random.Random(seed)
    mutate(model := healthy(chance), chance)
    try:
        fixed = onnxfix.repair(model)
    except onnxfix.RepairError as error:
        assert any(f.node for f in error.report.findings if f.status in ("refused", "suspect"))
    except onnxfix.InputError as error:
        assert "node" in str(error) or "output" in str(error)
    else:
        assert run(fixed, feed(fixed, batch=1))
