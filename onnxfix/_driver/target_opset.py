"""Give the checked model the opset that `--opset` asks for, or that `--ir-version` allows."""

from __future__ import annotations

from dataclasses import replace

import onnx
import onnx_ir as ir

from onnxfix._driver.loop import PassLoop
from onnxfix._errors import OptionError
from onnxfix._findings import RefusalError
from onnxfix._options import Options
from onnxfix._passes import Stage
from onnxfix._passes.base import Pass
from onnxfix._passes.serving import older_opset
from onnxfix._passes.validity import missing_kernel, operand_type, opset
from onnxfix._results import Finding
from onnxfix._rewrite.edits import Rewrite
from onnxfix._schemas import standard

ML = "ai.onnx.ml"


def check(options: Options) -> None:
    """Raise `OptionError` for an opset that does not exist, or not with that IR version."""
    rows = [row for row in onnx.helper.VERSION_TABLE if row[1] <= (options.ir_version or row[1])]
    newest = (
        onnx.defs.onnx_opset_version()
        if len(rows) == len(onnx.helper.VERSION_TABLE)
        else rows[-1][2]
    )
    if (options.opset or 0) > newest:
        where = f"IR version {options.ir_version}" if options.ir_version else "the installed onnx"
        raise OptionError("opset", f"goes up to {newest} with {where}")


def wanted(model: ir.Model, options: Options) -> dict[str, int]:
    """Return the opsets that have to change, by domain.

    Every runtime of an IR version takes the opsets of the first ONNX release that had it: ONNX
    Runtime 1.16 loads IR version 9, and not opset 20, which came later with the same version.
    """
    have, found = model.opset_imports, {}
    if first := next((r for r in onnx.helper.VERSION_TABLE if r[1] == options.ir_version), None):
        found[""] = min(have[""], max(first[2], opset.OLDEST_LOADED))
        if ML in have:  # runtimes are slower to take up this domain, so it gets the least it can
            used = (n.op_type for n in model.graph.all_nodes() if n.domain == ML)
            needs = (s.since for op_type in used if (s := standard(ML, op_type, have[ML])))
            found[ML] = min(max(needs, default=1), first[3])
    found |= {"": options.opset} if options.opset else {}
    return {domain: version for domain, version in found.items() if version != have[domain]}


def convert(loop: PassLoop, opsets: dict[str, int]) -> None:
    """The steps toward an older opset do not load, so only their result is checked."""
    old = dict(loop.model.opset_imports)
    if opsets.get("", 0) > old[""]:
        loop.apply([opset.raising_to(opsets[""], "the opset was raised, as asked")])
    if not (lower := {domain: n for domain, n in opsets.items() if n < old[domain]}):
        return
    inner = loop.fork(newest_opset=lower.get("", loop.model.opset_imports[""]))
    inner.baseline = None
    inner.run(Stage.OLDER_FORMS)
    inner.model = older_opset.relabel(lower, inner.model.clone())
    inner.goal = replace(inner.goal, options=replace(inner.goal.options, assume={}))
    try:
        inner.run(Stage.SCHEMAS)
        for one in (operand_type.PASS, missing_kernel.PASS):
            inner.repeat(one)
    except RefusalError as refusal:
        advised = (
            replace(f, advice=opset.HIGHER) for f in refusal.findings if f.status == "refused"
        )
        raise RefusalError(advised, loop.runs) from refusal
    message = "the opset{} was lowered, as asked"
    notes = [
        Finding(
            "opset-lowered", None, "note", message.format(d and f" of {d}"), str(old[d]), str(n)
        )
        for d, n in lower.items()
    ]
    rewrite = Rewrite(transform=lambda _: inner.model, findings=notes)
    loop.apply([Pass("opset", lambda _: rewrite, advice=opset.HIGHER)])
