"""What the installed ONNX Runtime supports: its opsets, its own operators, and its kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxfix._schemas import SURELY_LOADED_OPSET, Parameter, Signature, standard, tensor_types
from onnxfix._verify.runner import Runner
from onnxfix._verify.runtime import RunError

Kernel = tuple[tuple[int, int], Mapping[str, frozenset[ir.DataType]]]  # its opsets, and its types


@dataclass
class RuntimeSupport:
    """Asks the runtime, and remembers the answers. `_passes/support.py` explains each method."""

    runner: Runner
    _kernels: dict[tuple[str, str], list[Kernel]] = field(default_factory=dict)
    _tried: dict[bytes, RunError | None] = field(default_factory=dict)

    def newest_opset(self, wanted: int) -> int:
        if wanted <= SURELY_LOADED_OPSET:
            return wanted
        return min(wanted, self.runner.runtime.versions()[1])

    def signature(self, domain: str, op_type: str, opset: int) -> Signature | None:
        if found := standard(domain, op_type, opset):
            return found
        versions = self.runner.runtime.describe("schemas", domain, op_type)
        newest = max((s for s in versions if s[0] <= opset), key=lambda s: s[0], default=None)
        return None if newest is None else _signature(*newest)

    def has_kernel_list(self) -> bool:
        return bool(self.runner.runtime.describe("kernels"))

    def lists_kernel(
        self, node: ir.Node, since: int, bound: Mapping[str, ir.DataType]
    ) -> bool | None:
        kernels = [types for (low, high), types in self._of(node) if low <= since <= high]
        if not kernels:
            return None
        return any(all(t in types.get(v, (t,)) for v, t in bound.items()) for types in kernels)

    def node_error(
        self, node: ir.Node, operands: Sequence[ir.DataType | None], opsets: Mapping[str, int]
    ) -> RunError | None:
        inputs = [ir.val(f"x{k}", dtype) if dtype else None for k, dtype in enumerate(operands)]
        outputs = [ir.Value(name=v.name and f"y{k}") for k, v in enumerate(node.outputs)]
        alone = ir.Node(
            node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name="n"
        )
        given, results = list(filter(None, inputs)), [value for value in outputs if value.name]
        graph = ir.Graph(given, results, nodes=[alone], opset_imports=dict(opsets), name="node")
        return self.load_error(ir.Model(graph, ir_version=10))

    def load_error(self, model: ir.Model) -> RunError | None:
        data = self.runner.document.stage(model)
        if data not in self._tried:
            try:
                self.runner.runtime.run(data, [])
                self._tried[data] = None
            except RunError as error:
                self._tried[data] = error
        return self._tried[data]

    def _of(self, node: ir.Node) -> list[Kernel]:
        if (operator := (node.domain, node.op_type)) not in self._kernels:
            listed = self.runner.runtime.describe("kernels")
            self._kernels[operator] = [
                (opsets, {variable: tensor_types(names) for variable, names in types.items()})
                for domain, op_type, opsets, types in listed
                if (domain, op_type) == operator
            ]
        return self._kernels[operator]


def _signature(
    since: int,
    inputs: list[Any],
    outputs: list[Any],
    input_counts: range,
    output_counts: range,
    attributes: Mapping[str, tuple[int, bool]],
) -> Signature:
    def parameters(plain: list[Any]) -> tuple[Parameter, ...]:
        return tuple(Parameter(n, var, tensor_types(ts), needed) for n, var, ts, needed in plain)

    return Signature(
        since,
        parameters(inputs),
        parameters(outputs),
        input_counts,
        output_counts,
        {name: ir.AttributeType(kind) for name, (kind, _) in attributes.items()},
        frozenset(name for name, (_, is_required) in attributes.items() if is_required),
    )
