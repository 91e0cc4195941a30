"""What the Python functions take, return, keep and raise."""

import copy
import logging
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxfix
from onnxfix._keywords import Keywords
from onnxfix._options import DECLARED
from tests.helpers import assert_answers, evidence, graph, weights
from tests.interface.models import (
    W,
    assert_dense,
    assert_tokens,
    dense,
    distinct_rows,
    files,
    healthy,
    nodes,
    save_external,
    tokens,
    tokens_answer,
)

BATCH, LENGTH = {"shapes": {"x": {0: "batch"}}}, {"shapes": {"x": {1: "seq"}}}


def test_the_public_surface():
    errors = ["InputError", "OnnxfixError", "RepairError"]
    records = ["Axis", "Finding", "Limits", "Report"]
    functions = ["compare", "diagnose", "repair", "repair_file", "repair_with_report"]
    assert sorted(onnxfix.__all__) == sorted([*errors, *records, *functions])
    assert all(getattr(onnxfix, name).__doc__ for name in onnxfix.__all__)
    assert all(issubclass(getattr(onnxfix, name), onnxfix.OnnxfixError) for name in errors)
    assert not hasattr(onnxfix, "Options")


def test_a_proto_gives_a_new_proto():
    model = dense()
    fixed = onnxfix.repair(model)
    assert type(fixed) is onnx.ModelProto
    assert model == dense()
    assert_dense(fixed)


def test_an_ir_model_gives_a_new_ir_model_that_outlives_the_call():
    model = ir.from_proto(dense())
    before = ir.to_proto(model)
    fixed = onnxfix.repair(model)
    assert type(fixed) is ir.Model
    assert ir.to_proto(model) == before
    np.testing.assert_array_equal(fixed.graph.initializers["w"].const_value.numpy(), W)
    assert_dense(ir.to_proto(fixed))


def test_an_ir_model_with_external_data():
    save_external(dense(), "source/in.onnx")
    before = files()
    fixed = onnxfix.repair(ir.load("source/in.onnx"))
    assert files() == before
    ir.save(fixed, "out.onnx", external_data="out.data")
    assert_dense("out.onnx")


@pytest.mark.parametrize("convert", [copy.deepcopy, ir.from_proto])
def test_even_a_healthy_model_comes_back_as_a_copy(convert):
    model = convert(healthy())
    before = str(model)
    fixed, report = onnxfix.repair_with_report(model)
    assert (report.outcome, report.faults) == ("unchanged", ())
    assert nodes(ir.to_proto(fixed) if convert is ir.from_proto else fixed) == nodes(healthy())
    (fixed.graph.node if convert is copy.deepcopy else fixed.graph)[0].name = "other"
    assert str(model) == before


def test_repair_file_and_diagnose_take_paths():
    onnx.save(dense("batch"), "in.onnx")
    assert [(f.node, f.status) for f in onnxfix.diagnose("in.onnx").faults] == [
        ("flatten", "found")
    ]
    report = onnxfix.repair_file(Path("in.onnx"), Path("out.onnx"))
    assert [(f.node, f.status) for f in report.faults] == [("flatten", "fixed")]
    assert onnxfix.diagnose(Path("out.onnx")).faults == ()
    assert_dense("out.onnx")


def labelled(opset):
    """Inputs and outputs out of alphabetical order, and a label wherever one fits."""
    body = """[flatten] f = Reshape(z, flat)  [scale] g = Mul(f, gain)
        [join] y = Concat<axis=1>(token, g)  [negate] b = Neg(a)"""
    inputs = "float[1,3,4] z, int32[1,2] a, double[1] unused"
    constants = {"flat": [1, 12], "token": weights(1, 2), "gain": weights(12)}
    model = graph(inputs, body, "float[1,14] y, int32[1,2] b", opset, **constants)
    model.producer_name, model.producer_version = "exporter", "1.2"
    model.domain, model.model_version, model.graph.name = "org.example", 7, "net"
    for index, part in enumerate(parts(model).values()):
        part.doc_string = f"doc {index}"
        part.metadata_props.add(key="origin", value=f"ü {index}")
    model.graph.input[0].type.denotation = "IMAGE"
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    return model


def parts(model):
    """Everything but the constants that hold the batch size, which a repair may replace."""
    top = model.graph
    named = (*top.input, *top.output, *top.node, *top.initializer)
    kept = {part.name: part for part in named if part.name not in ("flat", "token")}
    return {"model": model, "graph": top} | kept


@pytest.mark.parametrize(
    ("opset", "rows"), [(18, "batch"), (18, 5), (7, "batch")], ids=["free", "fixed", "old opset"]
)
def test_names_order_types_and_labels_are_kept(opset, rows):
    model = labelled(opset)
    fixed = onnxfix.repair(model, shapes={"z": {0: rows}, "a": {0: rows}})
    for field in ("producer_name", "producer_version", "domain", "model_version", "ir_version"):
        assert getattr(fixed, field) == getattr(model, field)
    assert fixed.graph.name == "net"
    for side in ("input", "output"):
        for old, new in zip(getattr(model.graph, side), getattr(fixed.graph, side), strict=True):
            assert new.name == old.name
            assert new.type.tensor_type.elem_type == old.type.tensor_type.elem_type
    for name, old in parts(model).items():
        new = parts(fixed)[name]
        assert (name, new.doc_string.partition("\nonnxfix")[0]) == (name, old.doc_string)
        assert old.metadata_props[0] in new.metadata_props, name
    image = fixed.graph.input[0].type
    assert (image.denotation, image.tensor_type.shape.dim[1].denotation) == (
        "IMAGE",
        "DATA_CHANNEL",
    )
    z, a = weights(5, 3, 4), np.arange(10, dtype=np.int32).reshape(5, 2)
    y = np.hstack([weights(1, 2).repeat(5, 0), z.reshape(5, 12) * weights(12)])
    assert_answers(fixed, {"z": z, "a": a, "unused": np.zeros(1)}, [y, -a])


@pytest.mark.parametrize(
    ("build", "options"),
    [(dense, {}), (tokens, LENGTH), (dense, {"shapes": {"x": [8, 3, 4]}})],
    ids=["batch", "length", "fixed"],
)
def test_a_second_repair_changes_nothing(build, options):
    once = onnxfix.repair(build(), **options)
    twice, report = onnxfix.repair_with_report(once, **options)
    assert (report.outcome, report.faults) == ("unchanged", ())
    assert twice.graph == once.graph
    assert [entry.key for entry in twice.metadata_props] == ["onnxfix"]


def test_the_same_model_gives_the_same_bytes():
    first, second = (onnxfix.repair(dense()).SerializeToString() for _ in range(2))
    assert first == second


def test_a_reference_verifies_and_the_callers_arrays_are_spared():
    def reference(arrays):
        answer = tokens_answer(arrays["x"])
        arrays["x"][...] = 0
        return [answer]

    x = weights(1, 6, 4)
    options = {"reference": reference, "inputs": {"x": x}, **LENGTH}
    fixed, report = onnxfix.repair_with_report(tokens(), **options)
    assert evidence(report) == {"seq": "verified"}
    np.testing.assert_array_equal(x, weights(1, 6, 4))
    assert_tokens(fixed)


def test_a_reference_that_always_raises_is_not_ignored():
    def reference(arrays):
        return arrays["misspelt"]

    try:
        told = onnxfix.repair_with_report(tokens(), reference=reference, **LENGTH)[1]
    except onnxfix.OnnxfixError as error:
        told = error
    assert "misspelt" in str(told)


def test_a_refusal_carries_its_report_and_the_library_only_logs(capfd, caplog):
    model = distinct_rows()
    with caplog.at_level(logging.INFO, "onnxfix"):
        onnxfix.repair(dense())
        with pytest.raises(onnxfix.RepairError, match="offset") as caught:
            onnxfix.repair(model, **BATCH)
    assert caught.value.report.outcome == "refused"
    assert copy.copy(caught.value).report == caught.value.report
    assert model == distinct_rows()
    assert "flatten" in caplog.text
    assert max(record.levelno for record in caplog.records) == logging.INFO
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("model", [None, b"\x08\x07", onnx.ModelProto(), onnx.GraphProto(), "a\0b"])
def test_what_is_no_model_is_an_input_error(model):
    with pytest.raises(onnxfix.InputError):
        onnxfix.repair(model)


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": [["batch", 3, 4]]},
        {"shapes": {"x": "batch,3,4"}},
        {"shapes": {"x": [2.5, 3, 4]}},
        {"shapes": {"x": [1.5, 3, 4]}},
        {"shapes": {"x": {3: "batch"}}},
        {"shapes": {0: ["batch", 3, 4]}},
        {"ranges": {"batch": 8}},
        {"ranges": {"batch": (-1, 8)}},
        {"traced": {"batch": "1"}},
        {"batch": 0},
        {"require": True},
        {"inputs": [np.zeros((3, 4))]},
        {"inputs": {"x": [[[1.0], [1.0, 2.0]]]}},
        {"reference": "model.onnx"},
        {"rtol": "0.1"},
        {"custom_ops": [None]},
        {"max_nodes": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_an_input_error(options):
    with pytest.raises(onnxfix.InputError):
        onnxfix.repair(dense(), **options)


def test_options_are_keywords_and_a_misspelt_one_is_corrected():
    with pytest.raises(TypeError, match="positional"):
        onnxfix.repair(dense(), BATCH["shapes"])
    with pytest.raises(TypeError, match="did you mean 'shapes'"):
        onnxfix.repair(dense(), shape=BATCH["shapes"])


def test_type_checkers_and_help_know_every_option():
    assert Keywords.__annotations__.keys() == DECLARED.keys()
    assert all(
        f"{name}: {option.help}" in onnxfix.repair.__doc__ for name, option in DECLARED.items()
    )
