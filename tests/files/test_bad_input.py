import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from onnxfix._budget import Budget
from onnxfix._errors import InputError
from onnxfix._files import Document, read_arrays

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4\n"


def refusal(source, **budget):
    with pytest.raises(InputError) as caught:
        Document(source, Budget(**budget))
    assert str(caught.value).isprintable()
    return str(caught.value)


def archive(name, data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", LFS, "git lfs pull"),
        ("m.json", LFS, "git lfs pull"),
        ("m.onnx", b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        ("m.pt", archive("m/data.pkl", b"."), "PyTorch"),
        ("m.pt", pickle.dumps({}, 2), "PyTorch"),
        ("m.tflite", b"\x1c\0\0\0TFL3\x14\0", "TFLite"),
        ("m.onnx", b"some words", "not an ONNX model"),
        ("m.onnx", b"\x08\x0a", "no graph"),
        ("m.onnx", b"ir_version: 10\ngraph {}", "text format"),
        ("m.textproto", b"graph { \x1b[31m", "not valid textproto"),
        ("m.onnxtxt", b"g (float x", "not valid onnxtxt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_models(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    assert cause in refusal(tmp_path / name)


def test_sources_that_are_no_files(tmp_path):
    assert "does not exist" in refusal(tmp_path / "missing.onnx")
    assert "is a folder" in refusal(tmp_path)
    assert "not list" in refusal([8, 10])
    assert "no graph" in refusal(onnx.ModelProto())


def test_a_truncated_file(weighted, tmp_path):
    data = weighted.SerializeToString()
    for length in range(3, len(data), 499):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        assert "truncated" in refusal(tmp_path / "m.onnx")


def test_a_damaged_byte_is_refused_or_harmless(weighted, tmp_path):
    data = weighted.SerializeToString()
    random = np.random.default_rng(0)
    framing = [i for i, byte in enumerate(data) if byte and data[i : i + 12].count(0) < 2]
    refused = 0
    for index in random.choice(framing, 300):
        damaged = bytearray(data)
        damaged[index] = random.integers(256)
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            with Document(tmp_path / "m.onnx", Budget()) as document:
                assert len(document.to_proto(document.model.clone()).graph.output) == 1
        except InputError:
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("[one] y = Add(x, z) [one] z = Neg(y)", "cycle through node 'one'"),
        ("y = Neg(y)", "cycle through the 'Neg' node of 'y'"),
        ("y = If(x) <then_branch = t () => (u) { [one] u = Neg(y) }>", "cycle"),
        ('["\x1b[2J"] y = Add(x, z)', r"node '\x1b[2J' reads the undefined value 'z'"),
        ("y = If(x) <then_branch = t () => (u) { u = Neg(z) }>", "undefined value 'z'"),
        ("z = Neg(x)", "output 'y' is undefined"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("y = Constant<value = float[3] {1, 2}>()", "holds 2 values, but its shape needs 3"),
    ],
)
def test_graphs_that_make_no_sense(parse, nodes, cause):
    assert cause in refusal(parse(f"g (float x) => (float y) {{ {nodes} }}"))


def test_a_short_inline_tensor(weighted, tmp_path):
    weighted.graph.initializer[1].dims[0] = 301
    onnx.save(weighted, tmp_path / "m.onnx")
    for source in (weighted, tmp_path / "m.onnx", ir.from_proto(weighted)):
        assert refusal(source) == "tensor 'w' holds 1,200 bytes, but its shape needs 1,204"


def function(name, nodes):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} (x) => (y) {{ {nodes} }}'


def test_function_calls_count_against_the_budget(parse):
    def doubling(levels):
        calls = [
            function(f"f{i}", f"t = local.f{i - 1}(x) y = local.f{i - 1}(t)")
            for i in range(1, levels + 1)
        ]
        main = f"g (float x) => (float y) {{ y = local.f{levels}(x) }}"
        return parse(main + function("f0", "y = Neg(x)") + "".join(calls))

    Document(doubling(3), Budget(max_nodes=8, max_depth=4)).close()
    assert "--max-nodes" in refusal(doubling(3), max_nodes=7)
    assert "--max-depth" in refusal(doubling(3), max_depth=3)
    assert "more than 1,000,000 nodes" in refusal(doubling(30))


def test_a_recursive_function(parse):
    main = "g (float x) => (float y) { y = local.f(x) }"
    assert "'f' is recursive" in refusal(parse(main + function("f", "y = local.f(x)")))


def test_subgraphs_count_against_the_budget(parse, tmp_path):
    def nested(levels):
        model = parse("g (bool x) => (bool y) {}")
        graph = model.graph
        for _ in range(levels):
            node = graph.node.add(op_type="If", input=["x"], output=["y"])
            graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
            graph.output.add(name="y")
        graph.node.append(helper.make_node("Not", ["x"], ["y"]))
        return model

    Document(nested(3), Budget(max_depth=3, max_nodes=4)).close()
    assert "--max-depth" in refusal(nested(3), max_depth=2)
    assert "--max-nodes" in refusal(nested(3), max_nodes=3)
    onnx.save(nested(40), tmp_path / "m.onnx")
    assert "nested more deeply than protobuf" in refusal(tmp_path / "m.onnx", max_depth=99)


def test_missing_and_short_weight_files(weighted, save_external, tmp_path):
    path, weights = save_external(weighted, tmp_path / "m.onnx"), tmp_path / "weights.bin"
    assert "pass the model's path" in refusal(onnx.load(path, load_external_data=False))
    os.truncate(weights, weights.stat().st_size - 1)
    assert "'weights.bin' is too short" in refusal(path)
    weights.write_bytes(LFS)
    assert "'weights.bin' is a Git LFS pointer" in refusal(path)
    weights.unlink()
    assert "weights.bin' does not exist" in refusal(path)


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("location", ["../other.bin", "a/../../other.bin", "{}/other.bin", "link"])
def test_weights_outside_the_folder(weighted, tmp_path, location, in_function):
    (tmp_path / "other.bin").write_bytes(bytes(1200))
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "link").symlink_to("../other.bin")
    constant = weighted.functions[0].node[0].attribute[0].t
    tensor = constant if in_function else weighted.graph.initializer[1]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location.format(tmp_path))
    (tmp_path / "in" / "m.onnx").write_bytes(weighted.SerializeToString())
    assert "outside the model's folder" in refusal(tmp_path / "in" / "m.onnx")


def test_read_arrays(tmp_path):
    np.savez(tmp_path / "in.npz", **{"x:0": np.arange(3), "text": np.array(["größe"])})
    arrays = {name: array.tolist() for name, array in read_arrays(tmp_path / "in.npz").items()}
    assert arrays == {"x:0": [0, 1, 2], "text": ["größe"]}


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda file: np.savez(file, x=np.array([{}])), "Python objects"),
        (lambda file: np.savez(file), "no arrays"),
        (lambda file: np.save(file, np.array([{}])), "Python objects"),
        (lambda file: pickle.dump({}, file), "not a .npz archive"),
        (lambda file: file.write(archive("x.txt", b"words")), "not a NumPy array"),
        (lambda file: file.write(archive("x.npy", b"\x93NUMPY\x01")), "cannot read"),
    ],
)
def test_a_bad_npz(tmp_path, write, cause):
    with open(tmp_path / "in.npz", "wb") as file:
        write(file)
    with pytest.raises(InputError, match=cause):
        read_arrays(tmp_path / "in.npz")
