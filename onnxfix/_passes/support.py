"""What a pass may ask about the installed runtime. `_verify/support.py` gives the answers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import onnx_ir as ir

from onnxfix._schemas import Signature


class Rejection(Protocol):
    """An error of the runtime. Its text is the runtime's message."""

    @property
    def node(self) -> str | None:
        """The name of the node that it blames."""

    @property
    def cause(self) -> str | None:
        """Such as "kernel" where none exists, and "type" where the kernel turns the type down."""


class Support(Protocol):
    """The runtime's opsets, its own operators, and its kernels."""

    def newest_opset(self, wanted: int) -> int:
        """Return `wanted`, or the newest opset that loads if that is older."""

    def signature(self, domain: str, op_type: str, opset: int) -> Signature | None:
        """Return the schema of ONNX, or else that of the runtime, as for com.microsoft."""

    def has_kernel_list(self) -> bool:
        """Whether the runtime lists its kernels. If not, only loading a node shows them."""

    def lists_kernel(
        self, node: ir.Node, since: int, bound: Mapping[str, ir.DataType]
    ) -> bool | None:
        """Whether a kernel takes these types for its variables. None if the operator has none."""

    def node_error(
        self, node: ir.Node, operands: Sequence[ir.DataType | None], opsets: Mapping[str, int]
    ) -> Rejection | None:
        """Return why the node alone does not load with operands of these types, if it does not.

        That needs no kernel where the runtime casts float16 itself, or inlines a function body.
        """

    def load_error(self, model: ir.Model) -> Rejection | None:
        """Return why the model does not load, if it does not."""
