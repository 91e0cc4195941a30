"""What servers and compilers need of a checked model: its layout, and plain operators."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxfix._driver import finalisation, target_opset
from onnxfix._driver.loop import PassLoop
from onnxfix._driver.merged_axes import ROWS
from onnxfix._driver.search import Delivery
from onnxfix._graphs import label
from onnxfix._passes import PASSES, Stage
from onnxfix._passes.serving import class_maps
from onnxfix._passes.sizes import stale_annotation
from onnxfix._results import Finding
from onnxfix._verify import batch_first
from onnxfix._verify.runner import Outputs

AGAINST = "the repaired model"
UNPORTABLE = ("If", "ZipMap", "SplitToSequence", "ConcatFromSequence")


def prepare(delivery: Delivery) -> Delivery:
    """Take the checked model through the stages that the options ask for."""
    loop, options = delivery.loop, delivery.loop.goal.options
    if options.portable and any(class_maps.zipped(loop.model)):
        _unzip(delivery)
    if options.batch_first:
        _put_batch_first(loop)
    delivery = finalisation.pin_axes(delivery)
    kinds = {node.op_type for node in loop.model.graph.all_nodes()}
    stages = []
    if "If" in kinds and (options.portable or options.constants or not loop.goal.request.axes):
        stages.append(Stage.BRANCHES)
    if options.portable and any("Sequence" in kind for kind in kinds):
        stages.append(Stage.SEQUENCES)
    if stages:
        model = loop.model
        _start_checks(delivery)
        bare = loop.model
        for stage in stages:
            loop.run(stage)
        if loop.model is bare:
            loop.model = model
        else:
            finalisation.annotate(loop)
    if opsets := target_opset.wanted(loop.model, options):
        _start_checks(delivery)
        target_opset.convert(loop, opsets)
        finalisation.annotate(loop)
    loop.findings += _left(loop) if options.portable else ()
    return delivery


def _start_checks(delivery: Delivery) -> None:
    """Hold the next passes to the model as it is, at the traced sizes and at two others."""
    loop = delivery.loop
    loop.start_checks(loop.goal.request, AGAINST)
    free = [
        axis for axis in delivery.grades.axes if axis.name in loop.goal.request.axes and axis.tried
    ]
    if free:
        for end in (0, -1):
            assert loop.baseline is not None
            loop.baseline = loop.baseline.also_at(loop.job, {a.name: a.tried[end] for a in free})


def _unzip(delivery: Delivery) -> None:
    loop = delivery.loop
    _start_checks(delivery)
    labels = {position: names for position, _, names in class_maps.zipped(loop.model)}

    def as_tensors(outputs: Outputs) -> Outputs:
        return [
            np.array([[row[name] for name in labels[k]] for row in maps], "f")
            if k in labels
            else maps
            for k, maps in enumerate(outputs)
        ]

    if loop.baseline is not None:
        runs = tuple((feed, as_tensors(outputs)) for feed, outputs in loop.baseline.runs)
        loop.baseline = replace(loop.baseline, runs=runs)
    loop.run(Stage.TENSORS)
    finalisation.annotate(loop)


def _put_batch_first(loop: PassLoop) -> None:
    request, before = loop.goal.request, loop.model
    several = request.with_axes(traced={request.batch: ROWS} if request.batch else {})
    check = functools.partial(batch_first.check, loop.job, request, before)
    loop.apply(PASSES[Stage.BATCH_FIRST], several, check=check)
    if loop.model is before:
        return
    inputs = dict(request.inputs)
    for name, axis in request.batch_axes.items():
        terms = inputs[name] or ()
        inputs[name] = (terms[axis], *terms[:axis], *terms[axis + 1 :])
    moved = replace(request, inputs=inputs, outputs={}, required=frozenset())
    loop.goal = replace(loop.goal, request=moved, declared_outputs={})
    loop.model = stale_annotation.annotated(
        loop.job.analyse(loop.model, moved), loop.goal, loop.model
    )
    loop.start_checks(moved, AGAINST)
    finalisation.annotate(loop)


def _left(loop: PassLoop) -> Iterator[Finding]:
    for node in loop.model.graph.all_nodes():
        if node.op_type in UNPORTABLE or node.op_type.startswith("Sequence"):
            message = f"{node.op_type} stays, since the data, a free size or an output needs it"
        elif node.op_type == "Resize" and bool(node.attributes.get_int("antialias")):
            message = "this Resize is antialiased, which TensorRT rejects"
        elif node.op_type == "Scan" and not node.inputs[node.attributes["num_scan_inputs"].value :]:
            message = "this Scan has no state, which TensorRT rejects"
        else:
            continue
        yield Finding("not-portable", label(node), "note", message)
