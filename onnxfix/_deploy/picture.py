"""What the page draws for a finding: the way from an input to its node, and one step on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._results import Dims, listed
from onnxfix._rewrite.tidy import name_everything
from onnxfix._shapes.analysis import Origin, Reading, ShapeAnalysis
from onnxfix._shapes.request import Request
from onnxfix._shapes.walk import analyse

NEAR = 2  # nodes that are drawn in front of the finding's own
STAND_IN = 67
Subject = tuple[ir.Model, Request]


@dataclass(frozen=True)
class Step:
    """An input or a node, and the shape of what it passes on."""

    title: str
    name: str
    before: Dims | None  # in the original, given the inputs that were asked for
    after: Dims | None
    operands: tuple[str, ...] = ()
    is_subject: bool = False
    lost: tuple[str, ...] = ()  # the free axes that reach the node in the original, and stop there
    skipped: int = 0  # nodes in front of it that are not drawn


def _analysed(model: ir.Model, request: Request) -> ShapeAnalysis:
    name_everything(model := model.clone())
    sized = request.with_axes(size_hint=dict.fromkeys(request.axes, STAND_IN))
    return analyse(model, Reading(sized.bind()))


def _dims(analysis: ShapeAnalysis, value: ir.Value) -> Dims | None:
    sizes = analysis.sizes(value)
    dims = tuple(str(size) if size.number is None else size.number for size in sizes or ())
    return None if sizes is None else dims


class Pictures:
    """The original, read with the requested inputs, beside the repaired model if there is one."""

    def __init__(self, original: Subject, repaired: Subject | None) -> None:
        self._analysis = _analysed(*original)
        self._nodes = {label(node): node for node in self._analysis.nodes}
        after = _analysed(*repaired) if repaired else None
        self._after = {v.name: _dims(after, v) for v in after.tensors} if after else {}

    def of(self, name: str | None) -> list[Step]:
        if (subject := self._nodes.get(name or "")) is None:
            return []
        *nodes, source = self._way_back(subject)
        path = [node for node in reversed(nodes) if isinstance(node, ir.Node)]
        stop = next((node for node in path if self._lost(node)), None)
        steps, skipped, far = [], 0, set(path[: -NEAR - 1])
        if isinstance(source, ir.Value):
            steps.append(Step("input", source.name or "", *self._shapes(source)))
        for node in (*path, *subject.successors()[:1]):
            if node in far and node is not stop:
                skipped += 1
                continue
            step = Step(node.op_type, label(node), *self._shapes(node.outputs[0]), skipped=skipped)
            step = replace(step, operands=tuple(self._constants(node)), lost=self._lost(node))
            steps.append(replace(step, is_subject=node is subject))
            skipped = 0
        return steps

    def _way_back(self, node: ir.Node) -> Iterator[ir.Node | ir.Value | None]:
        """The nodes through which the most free axes came, and at last the input."""
        while True:
            yield node
            known = (v for v in node.inputs if v in self._analysis.tensors and v is not None)
            data = [v for v in known if self._analysis.tensors[v].origin is Origin.DATA]
            value = max(data, key=self._freedom, default=None)
            if value is None or (producer := value.producer()) is None:
                yield value
                return
            node = producer

    def _freedom(self, value: ir.Value) -> tuple[int, ...]:
        return tuple(sum(isinstance(d, str) for d in dims or ()) for dims in self._shapes(value))

    def _shapes(self, value: ir.Value) -> tuple[Dims | None, Dims | None]:
        return _dims(self._analysis, value), self._after.get(value.name)

    def _lost(self, node: ir.Node) -> tuple[str, ...]:
        """A reduction ends an axis on purpose, and demands nothing of its size."""
        if (node, 1) not in self._analysis.operands or not node.inputs[0]:
            return ()
        old, new = (
            dict.fromkeys(s.name for size in self._analysis.sizes(v) or () for s in size.symbols)
            for v in (node.inputs[0], node.outputs[0])
        )
        return tuple(name for name in old if name not in new)

    def _constants(self, node: ir.Node) -> Iterator[str]:
        tensors = (self._analysis.tensors.get(value) for value in node.inputs if value)
        for tensor in itertools.islice((t for t in tensors if t and t.stored is not None), 3):
            if tensor.value is not None and tensor.value.size <= 8 and tensor.value.ndim < 2:
                yield listed(f"{number:g}" for number in tensor.value.ravel().tolist())
            else:
                yield f"a constant of {listed(dim.size for dim in tensor.shape or ())}"
