import os
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper

import onnxfix
from onnxfix._budget import Budget
from onnxfix._files import Document, destination_for
from onnxfix._verify.runtime import Runtime
from tests.helpers import needs_recent

RAMP = np.arange(300, dtype=np.float32)


@pytest.fixture(params=["proto", "ir", "inline", "one file", "many files", "external ir"])
def source(request, weighted, save_external, tmp_path):
    path = tmp_path / "in" / "model.onnx"
    match request.param:
        case "proto":
            return weighted
        case "ir":
            return ir.from_proto(weighted)
        case "inline":
            onnx.save(weighted, tmp_path / "model.onnx")
            return str(tmp_path / "model.onnx")
        case "external ir":
            return ir.load(save_external(weighted, path, None))
    return save_external(weighted, path, "weights.bin" if request.param == "one file" else None)


def test_weights_come_out_of_every_exit(source, has_weights, tmp_path):
    with Document(source, Budget()) as document:
        model = document.model.clone()
        staged = document.stage(model)
        assert len(staged) < RAMP.nbytes
        assert has_weights(staged, document.weights_folder)
        proto, copy = document.to_proto(model), document.to_ir(model)
        document.save(model, destination_for(tmp_path / "out.onnx", [document]))
    assert not document.scratch.exists()
    assert has_weights(proto)
    assert has_weights(ir.to_proto(copy))
    assert has_weights(tmp_path / "out.onnx")


def test_large_tensors_are_mapped_and_small_ones_are_not(source):
    with Document(source, Budget()) as document:
        values = document.model.graph.initializers
        (function,) = document.model.functions.values()
        constant = function[0].attributes["value"].as_tensor()
        assert not isinstance(values["yes"].const_value, ir.ExternalTensor)
        assert values["yes"].const_value.numpy().item() is True
        for tensor, step in ((values["w"].const_value, 1), (constant, 10000)):
            assert isinstance(tensor, ir.ExternalTensor)
            np.testing.assert_array_equal(tensor.numpy(), step * RAMP, strict=True)
            assert tensor.tobytes() == np.asarray(tensor).tobytes() == (step * RAMP).tobytes()


def test_an_edited_clone_runs_and_checks_in_the_child(weighted):
    with Document(weighted, Budget()) as document:
        folder = document.scratch
        before = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
        model = document.model.clone()
        add = model.graph[0]
        extra = ir.val("extra", const_value=ir.tensor(-RAMP))
        model.graph.register_initializer(extra)
        add.replace_input_with(0, extra)
        model.graph.outputs[:] = [add.outputs[0], model.graph[2].outputs[0]]
        with Runtime(document.weights_folder, Budget()) as runtime:
            ((a, b),) = runtime.run(document.stage(model), [{"x": RAMP}])
            assert runtime.check(document.stage(document.model)) is None
        assert {file: file.stat().st_mtime_ns for file in folder.iterdir()} == before
    assert (a.tolist(), b.tolist()) == ([0] * 300, (100 * RAMP).tolist())


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("as_ir", [True, False])
def test_the_source_is_never_changed(weighted, has_weights, as_ir, in_order):
    if not in_order:
        weighted.graph.node.reverse()
    source = ir.from_proto(weighted) if as_ir else weighted
    before = str(source), weighted.SerializeToString()
    with Document(source, Budget()) as document:
        model = document.model.clone()
        for value in list(model.graph.initializers.values()):
            value.name += "_renamed"
        assert has_weights(document.to_proto(model))
        assert has_weights(document.to_proto(document.model))
        model.graph.inputs[0].dtype = ir.DataType.DOUBLE
    assert (str(source), weighted.SerializeToString()) == before


def test_an_untouched_model_comes_back_equal(weighted):
    weighted.graph.initializer[0].metadata_props.add(key="role", value="switch")
    with Document(weighted, Budget()) as document:
        assert document.to_proto(document.model) == weighted


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.int4, np.bool_, np.complex64])
@pytest.mark.parametrize("raw", [True, False])
@needs_recent
def test_element_types(parse, tmp_path, dtype, raw):
    array = (np.arange(3003) % 7).astype(dtype).reshape(3, 1001)
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    model = parse("g () => (y) { y = Identity(w) }")
    model.graph.initializer.append(helper.make_tensor("w", element, array.shape, array, raw=raw))
    onnx.save(model, tmp_path / "model.onnx")
    with Document(tmp_path / "model.onnx", Budget()) as document:
        mapped = document.model.graph.initializers["w"].const_value.numpy().copy()
        document.save(document.model, destination_for(tmp_path / "out.onnx", [document]))
    saved = numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[0])
    np.testing.assert_array_equal(mapped, array, strict=True)
    np.testing.assert_array_equal(saved, array, strict=True)


def test_long_size_lists_stay_readable_for_shape_inference(parse, run, save_external, tmp_path):
    parts = ", ".join(f"p{i}" for i in range(200))
    model = parse(f"g (float[200] x) => (float[1] p199) {{ {parts} = Split(x, sizes) }}")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(200, np.int64), "sizes"))
    with Document(save_external(model, tmp_path / "model.onnx"), Budget()) as document:
        assert run(document.stage(document.model), {"x": RAMP[:200]})[0] == 199


@pytest.mark.parametrize("convert", [ir.from_proto, lambda proto: proto])
def test_old_one_hot_indices_stay_readable_too(parse, run, convert):
    model = parse(
        "g () => (y) <int64 depth = {2}, float[2] v = {0, 1}> { y = OneHot(i, depth, v) }"
    )
    model.opset_import[0].version = 9
    model.graph.initializer.append(numpy_helper.from_array(np.ones((30, 30), np.int64), "i"))
    with Document(convert(model), Budget()) as document:
        assert run(document.stage(document.model), {})[0].sum((0, 1)).tolist() == [0, 900]


def test_a_doc_string_in_a_legacy_encoding(weighted):
    weighted.graph.node[0].doc_string = "cafe"
    damaged = weighted.SerializeToString().replace(b"cafe", b"caf\xe9")
    with Document(onnx.ModelProto.FromString(damaged), Budget()) as document:
        assert document.model.graph[0].doc_string == "caf\ufffd"


def test_reading_and_writing_do_not_hold_the_weights(weighted, tmp_path):
    weighted.graph.initializer.append(numpy_helper.from_array(np.ones(2**22, np.float32), "big"))
    onnx.save(weighted, tmp_path / "model.onnx")
    tracemalloc.start()
    with Document(tmp_path / "model.onnx", Budget()) as document:
        assert document.model.graph.initializers["big"].const_value.numpy()[-1] == 1
        document.save(document.model, destination_for(tmp_path / "out.onnx", [document]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**22
    assert onnx.load(tmp_path / "out.onnx") == weighted


def test_dims_are_text_or_unknown(parse):
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    names = ["?", "None", "batch size", "9**9**9", "größe"]
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", 1, [-1, None, 0, *names]))
    with Document(model, Budget()) as document:
        shape = document.model.graph.inputs[0].shape
        dims = document.to_proto(document.model).graph.input[0].type.tensor_type.shape.dim
    assert [getattr(dim, "value", dim) for dim in shape] == [None, None, 0, *names]
    assert [dim.dim_param for dim in dims[3:]] == names


def test_sparse_tensors_read_as_dense_and_are_written_as_sparse(parse, run, tmp_path):
    def sparse(name, indices):
        values = numpy_helper.from_array(np.float32([5, 7]), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])

    model = parse("g (float[2,2] x) => (float[2,2] y) { y = Sum(x, w, k) }")
    model.graph.sparse_initializer.append(sparse("w", [0, 3]))
    constant = helper.make_node("Constant", [], ["k"], sparse_value=sparse("", [[0, 1], [1, 1]]))
    model.graph.node.insert(0, constant)
    with Document(model, Budget()) as document:
        graph = document.model.graph
        assert graph.initializers["w"].const_value.numpy().tolist() == [[5, 0], [0, 7]]
        assert graph[0].attributes["value"].as_tensor().numpy().tolist() == [[0, 5], [0, 7]]
        (y,) = run(document.stage(document.model.clone()), {"x": np.ones((2, 2), np.float32)})
        document.save(document.model.clone(), destination_for(tmp_path / "out.onnx", [document]))
    assert y.tolist() == [[6, 6], [1, 15]]
    assert onnx.load(tmp_path / "out.onnx") == model


def test_maps_repeated_outputs_and_training_info_survive(parse, run, caplog):
    model = parse("""g (float[1,2] x) => (seq(map(int64, float)) m, float[1,2] y, float[1,2] y) {
        y = Neg(x)
        m = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(y)
    }""")
    step = model.training_info.add().algorithm
    step.initializer.append(numpy_helper.from_array(RAMP, "rates"))
    with Document(model, Budget()) as document:
        assert document.model.graph.outputs[0].type is None
        assert document.to_proto(document.model.clone()) == model
        m, y, again = run(document.stage(document.model), {"x": np.float32([[1, 2]])})
    assert (m, y.tolist(), again.tolist()) == ([{4: -1, 7: -2}], [[-1, -2]], [[-1, -2]])
    assert caplog.records == []


def test_a_hugging_face_cache(weighted, save_external, has_weights, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    save_external(weighted, snapshot / "model.onnx")
    blobs.mkdir()
    for blob, name in enumerate(["model.onnx", "weights.bin"]):
        (snapshot / name).rename(blobs / str(blob))
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    with Document(snapshot / "model.onnx", Budget()) as document:
        assert has_weights(document.to_proto(document.model))


@pytest.mark.parametrize("location", ["weights.bin", None])
def test_external_weights_are_read_where_they_lie(weighted, save_external, tmp_path, location):
    with Document(save_external(weighted, tmp_path / "m.onnx", location), Budget()) as document:
        assert sum(file.stat().st_size for file in document.scratch.iterdir()) == 0
        with Runtime(document.weights_folder, Budget(), (), document.weight_files) as runtime:
            ((y,),) = runtime.run(document.stage(document.model), [{"x": RAMP}])
            assert runtime.check(document.stage(document.model)) is None
    assert y.tolist() == (11112 * RAMP).tolist()


def test_weights_that_change_during_a_repair_are_not_handed_over(weighted, save_external, tmp_path):
    def retrain(feed):
        os.utime(tmp_path / "weights.bin", (0, 0))
        return feed["x"] + 11111 * RAMP

    source = save_external(weighted, tmp_path / "m.onnx")
    with pytest.raises(onnxfix.InputError, match="changed during the repair"):
        onnxfix.repair_file(source, tmp_path / "out.onnx", reference=retrain, keep_static=True)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "weights.bin"]
