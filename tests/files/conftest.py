import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxfix._files import walk


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """The temporary folder, which every test must leave empty."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    assert list(folder.glob("onnxfix*")) == []


@pytest.fixture
def parse():
    def parse(text):
        opsets = '["": 21, "ai.onnx.ml": 3, "local": 1]'
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}>{text}")
        # The parser sets empty fields, which count when protos are compared.
        for node in (node for body in walk.bodies(model) for node in body.node if not node.domain):
            node.ClearField("domain")
        return model

    return parse


@pytest.fixture
def weighted(parse):
    """y = x + 11111 * arange(300), from large tensors in every place that can hold one."""
    model = parse("""g (float[300] x) => (float[300] y) <bool yes = {1}> {
        a = Add(x, w)
        k = Constant<value = float {0}>()
        b = Add(a, k)
        c = If(yes) <
            then_branch = t () => (float[300] u) {
                j = Constant<value = float {0}>()
                u = Sum(b, j, v)
            },
            else_branch = e () => (float[300] n) { n = Neg(b) }>
        y = local.shift(c)
    }
    <domain: "local", opset_import: ["": 21]>
    shift (p) => (q) { m = Constant<value = float {0}>() q = Add(p, m) }""")

    def ramp(step, name=""):
        return onnx.numpy_helper.from_array(step * np.arange(300, dtype=np.float32), name)

    branch = model.graph.node[3].attribute[0].g
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.array(True), "yes"))
    model.graph.initializer.append(ramp(1, "w"))
    branch.initializer.append(ramp(10, "v"))
    model.graph.node[1].attribute[0].t.CopyFrom(ramp(100))
    branch.node[0].attribute[0].t.CopyFrom(ramp(1000))
    model.functions[0].node[0].attribute[0].t.CopyFrom(ramp(10000))
    return model


@pytest.fixture
def save_external():
    def save_external(model, path, location="weights.bin"):
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        path.parent.mkdir(exist_ok=True, parents=True)
        onnx.save(
            copy,
            path,
            save_as_external_data=True,
            all_tensors_to_one_file=location is not None,
            location=location,
            size_threshold=0,
            convert_attribute=True,
        )
        return path

    return save_external


@pytest.fixture
def run():
    def run(model, feed, folder=None):
        options = onnxruntime.SessionOptions()
        if folder:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(folder))
        if isinstance(model, onnx.ModelProto):
            model = model.SerializeToString()
        return onnxruntime.InferenceSession(model, options).run(None, feed)

    return run


@pytest.fixture
def has_weights(run):
    """Whether a model computes what `weighted` does."""

    def has_weights(model, folder=None):
        y = run(model, {"x": np.ones(300, np.float32)}, folder)[0]
        return y.tolist() == [1 + 11111 * i for i in range(300)]

    return has_weights
