"""The generator is sound, and so is its judge."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnxfix
from benchmarks.generated import runtime
from benchmarks.generated.choices import Choices
from benchmarks.generated.dims import BATCH
from benchmarks.generated.export import build, trace
from benchmarks.generated.program import draw
from benchmarks.generated.steps import KINDS
from benchmarks.generated.trial import judge, trial


def row_by_row(program, sizes, feed):
    session = runtime.load(build(program, {**sizes, BATCH: 1}))
    batched = [x.tensor for x in program.graph.inputs if any(d.batched for d in x.tensor.dims)]
    rows = [
        runtime.call(
            session, feed | {x.name: feed[x.name].take([i], x.batch_axis) for x in batched}
        )
        for i in range(sizes[BATCH])
    ]
    return {
        name: np.concatenate([row[name] for row in rows], output.batch_axis)
        for name, output in zip(rows[0], program.outputs, strict=True)
    }


@pytest.mark.parametrize("seed", range(40))
def test_generated_program_is_sound(seed):
    program = draw(Choices.from_seed(seed))
    for sizes in [program.traced, *program.other_sizes(list(program.traced))]:
        model = build(program, sizes)
        onnx.checker.check_model(model, full_check=True)
        outputs = runtime.run(model, program.feed(sizes))
        for value, output in zip(outputs.values(), program.outputs, strict=True):
            assert list(value.shape) == [dim.at(sizes) for dim in output.dims]
            assert str(output.dims[output.batch_axis]) == BATCH
            assert np.isfinite(value).all()
            if sizes == program.traced and sizes[BATCH] == 1:
                assert value.shape.index(1) == output.batch_axis

    sizes = {**program.traced, BATCH: 5}
    feed = program.feed(sizes)
    together = runtime.run(build(program, sizes), feed)
    difference = runtime.difference(row_by_row(program, sizes, feed), together)
    assert difference is None or not program.independent, difference
    # A threshold may keep what couples the rows from showing.
    hidden = {"shared_peak", "first_row"} & {step.kind for step in program.steps}
    assert difference is not None or program.independent or hidden


def test_every_step_kind_is_drawn():
    drawn = {step.kind for seed in range(500) for step in draw(Choices.from_seed(seed)).steps}
    assert {kind.name for kind in KINDS} <= drawn


def test_verdicts():
    program = draw(Choices.from_seed(0))
    static, larger = build(program, program.traced), {**program.traced, BATCH: 5}
    assert judge(program, static, [(program.traced, True)])[0] == "right"
    assert judge(program, static, [(larger, True)])[0] == "broken"
    assert judge(program, static, [(larger, False)])[0] == "limited"

    producer = next(node for node in static.graph.node if "y" in node.output)
    producer.output[list(producer.output).index("y")] = "true_y"
    static.graph.node.append(onnx.helper.make_node("Cos", ["true_y"], ["y"]))
    assert judge(program, static, [(program.traced, True), (larger, True)])[0] == "wrong"


def test_a_wrong_column_of_small_values_is_seen_beside_one_of_large_values():
    want = np.float32([[1000, 0.1], [500, 0.05]])
    got = {"y": want * np.float32([1, 1.5])}
    assert runtime.difference(got, {"y": want}) is None
    assert runtime.difference(got, {"y": want}, mixed=True) is not None


def test_a_wrong_axis_that_is_called_verified_is_counted(monkeypatch):
    programs = (draw(Choices.from_seed(seed)) for seed in range(500))
    program = next(p for p in programs if p.independent and p.style.optimiser is None)
    honest = onnxfix.repair_with_report

    def vouching(model, **options):
        fixed, report = honest(model, **options)
        producer = next(node for node in fixed.graph.node if "y" in node.output)
        producer.output[list(producer.output).index("y")] = "true_y"
        fixed.graph.node.append(onnx.helper.make_node("Cos", ["true_y"], ["y"]))
        return fixed, replace(report, axes=[replace(a, evidence="verified") for a in report.axes])

    monkeypatch.setattr(onnxfix, "repair_with_report", vouching)
    assert trial(program, trace(program)[0], "batch").verdict == "misverified"
