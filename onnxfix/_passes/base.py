"""What a pass is, and what it gets to see."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxfix._findings import REPORT_IT, RefusalError
from onnxfix._options import Options
from onnxfix._passes.support import Rejection, Support
from onnxfix._results import Dims, Oracle
from onnxfix._rewrite.edits import Guard, Rewrite
from onnxfix._rewrite.expr import Expr
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.guesses import Choices
from onnxfix._shapes.request import Request
from onnxfix._shapes.walk import Recogniser
from onnxfix._sizes.fitting import At


@dataclass(frozen=True)
class Goal:
    """What a repair is to reach."""

    request: Request
    options: Options
    declared_outputs: Mapping[str, Dims | None]  # as the original has them
    newest_ir_version: int  # that the runtime loads
    defaults: Mapping[
        str, frozenset[str]
    ]  # the inputs that have one, with the nodes that read them
    # The batch axis of the outputs for which a trace above 1 shows it, or a declaration says it.
    batch_outputs: Mapping[str, int] = field(default_factory=dict)
    newest_opset: float = math.inf  # it is set only while the opset is lowered


@dataclass(frozen=True)
class Context:
    """The model as the passes before have left it."""

    model: ir.Model
    goal: Goal
    choices: Choices
    guards: Sequence[Guard]  # that earlier passes asked for
    # Analyses the model, with any further recognisers. With none, the result is shared.
    analyse: Callable[[Sequence[Recogniser]], ShapeAnalysis]
    analyse_for_repair: Callable[[], ShapeAnalysis]  # as the size passes will see the model
    # The value of an expression at some sizes, or None if the runtime rejects it there.
    evaluate: Callable[[Expr, At], np.ndarray | None]
    # These values of the model at the traced sizes, as far as the runtime gives them.
    compute: Callable[[Sequence[str]], dict[str, np.ndarray]]
    support: Support
    run_error: Callable[[], Rejection | None]  # why it does not load, or does not run as traced
    # Those of these values that an input makes NaN or infinite, so that an output is too.
    overflowing: Callable[[Sequence[str]], set[str]]
    earlier: Sequence[Rewrite] = ()  # what the passes before this one planned, from this analysis

    @property
    def analysis(self) -> ShapeAnalysis:
        return self.analyse(())

    def if_unloadable(self, rewrite: Rewrite) -> Rewrite:
        """Return `rewrite`, or an empty one if the runtime takes the model as it is."""
        is_needed = (rewrite or rewrite.findings) and self.support.load_error(self.model)
        return rewrite if is_needed else Rewrite()

    def nodes(self, *op_types: str) -> list[ir.Node]:
        """The analysed nodes of these standard operators. Without any, nothing is analysed."""
        nodes = [n for n in self.model.graph.all_nodes() if n.op_type in op_types and not n.domain]
        return [node for node in nodes if node in self.analysis.lanes]


@dataclass(frozen=True)
class Pass:
    """One kind of change. `plan` says what to change, and changes nothing itself."""

    name: str
    plan: Callable[[Context], Rewrite]
    # The strongest that it can be held to. A pass that changes values on purpose says "upstream",
    # and one that keeps the meaning of a form which nothing can run says "none".
    oracle: Oracle = "runtime"
    changes_nodes: bool = True  # False for a pass that only writes shapes or versions
    # False where ONNX gives the original no meaning. An oracle can then agree, but not refute.
    is_defined: bool = True
    repeats: bool = False  # one repair may bring the next fault to light
    advice: str = REPORT_IT  # if it is rolled back
    refusal: type[RefusalError] = RefusalError  # what its refused findings mean to the search
    recognise: Recogniser | None = None  # joins the analysis that the size passes share
