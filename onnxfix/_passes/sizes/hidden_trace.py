"""An axis that is declared dynamic and runs at any size, but shows a sign of the traced one.

There is nothing to rewrite here. A sign that is taken gives the traced size, and the other passes
then repair the axis like any that is baked.
"""

from __future__ import annotations

from onnxfix._passes.sizes.signs import lengths, rows
from onnxfix._passes.sizes.signs.sign import Sign
from onnxfix._shapes import traced
from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.guesses import Choices
from onnxfix._shapes.request import Request
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.limits import holds

CODE, TRACED = "hidden-trace", "traced"
TOPIC = "trace"  # the repair may have a question of its own at the same node


def read(
    analysis: ShapeAnalysis, request: Request, choices: Choices, batch_is_named: bool
) -> tuple[list[Sign], list[Sign]]:
    """The signs that are taken as the traced size, and those that are left as suspects."""
    batch = analysis.reading.binding.batch
    signs = [] if batch is None else list(rows.find(analysis, batch, batch_is_named))
    signs += lengths.find(analysis, request.required)
    settled = {name for name, axis in request.axes.items() if axis.baked}
    taken, suspects, asked = [], [], set()
    for sign in sorted(signs, key=lambda sign: not sign.sure):
        names = [symbol.name for symbol in sign.size.symbols]
        if sign.size.has(Kind.OPAQUE, Kind.DATA) or settled.issuperset(names):
            continue
        # At the one size that is left of a declared axis, the original says what is right.
        is_pinned = all(request.axes[name].pin for name in names) and not sign.sure
        if is_pinned or sign.node in asked or not _fits(analysis, sign):
            continue
        asked.add(sign.node)
        message = f"{sign.message}, as if {sign.size} was {sign.traced} at export"
        choice = choices.ask(
            CODE,
            sign.node,
            message,
            {"as-written": sign.size, TRACED: Size.of(sign.traced)},
            default=TRACED if sign.sure else None,
            topic=TOPIC,
            along=[sign.size],
            is_suspect=True,
        )
        if choice == TRACED:
            taken.append(sign)
            settled.update(names)
        elif choices.is_open(sign.node, TOPIC):
            suspects.append(sign)
    return taken, suspects


def _fits(analysis: ShapeAnalysis, sign: Sign) -> bool:
    """Whether the model can have been traced at the size that the sign speaks of."""
    unknowns = [symbol for symbol in sign.size.symbols if not symbol.recorded]
    if not unknowns:
        return sign.size.traced == sign.traced
    own = [c for c in analysis.solver.conditions() if set(c.gap.symbols) <= set(sign.size.symbols)]
    return any(holds(own, row) for row in traced.solve(analysis, unknowns, [sign.equation]))
