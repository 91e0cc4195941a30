"""An STFT whose signal lacks its last axis, which the runtime takes and the checker does not.

STFT(signal[N,T])  ->  STFT(Unsqueeze(signal, [2]))
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxfix._passes.base import Context, Pass
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.pattern import Builder, PatternRule


class SignalRank(PatternRule[None]):
    def pattern(self, op: Any, signal: Any) -> Any:
        return op.STFT(signal, **self.root)

    def build(self, op: Builder, node: ir.Node, _: None, /, **matched: Any) -> Any:
        return op.like(node, {0: op.Unsqueeze(matched["signal"], axes=[2])})


def plan(context: Context) -> Rewrite:
    rewrite = Rewrite()
    for node in context.nodes("STFT"):
        if len(shape := context.analysis.sizes(node.inputs[0]) or ()) == 2:
            rewrite.use(SignalRank, node, None)
            message = "STFT is given a signal of rank 2, which the checker rejects"
            rewrite.found("signal-rank", node, message, listed(shape), listed([*shape, 1]))
    return rewrite


PASS = Pass("signal-rank", plan)
