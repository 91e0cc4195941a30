"""An adaptive pool, which the exporter wrote as the kernel that it came to.

AveragePool(x[N,C,12], kernel=4, stride=4)  ->  ReduceMean(Reshape(x, [N, C, 3, seq/3]), [3])
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxfix._families import UNARY, VIEWS
from onnxfix._passes.base import Context, Pass
from onnxfix._passes.sizes import gathered_pool
from onnxfix._passes.sizes.whole_map_pool import reduction_of
from onnxfix._results import listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._rewrite.expr import ref, sizes
from onnxfix._rewrite.pattern import Builder, PatternRule
from onnxfix._shapes.analysis import How, ShapeAnalysis
from onnxfix._shapes.ops.windows import POOLS, Sliding, Window, pooled, windows_of
from onnxfix._shapes.site import Site
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._sizes.dims import Dim

CODE, ADAPTIVE = "adaptive-pool", "adaptive"
CHOICES = ("window", ADAPTIVE)
RESIZED_WITHIN = 8  # nodes between a pool and a Resize that undoes it


class PoolToCells(PatternRule[Sequence[Size | int]]):
    """The decision is the input's shape with each axis of the map cut into cells."""

    def pattern(self, op: Any, x: Any) -> Any:
        return getattr(op, self.op_type)(x, **self.root)

    def build(
        self, op: Builder, node: ir.Node, blocks: Sequence[Size | int], /, **matched: Any
    ) -> Any:
        cells, inside = op.Reshape(matched["x"], sizes(blocks)), list(range(3, len(blocks), 2))
        return op.node(reduction_of(node), cells, axes=inside, keepdims=0)


@dataclass(frozen=True)
class Cells:
    """The fact that a pool's kernel follows these windows' axes, as exports or outputs show."""

    windows: list[Window]


def recognise(op: Site) -> bool:
    node = op.node
    if node.op_type not in ("MaxPool", "AveragePool") or node.domain or len(op.results) > 1:
        return False
    if node.op_type == "AveragePool" and gathered_pool.is_pooled(node.inputs[0]):
        return _recognise_sibling(op)
    kernels = op.analysis.others.attributes(node, "kernel_shape")
    is_steady = all(list(kernel) == list(op.attr("kernel_shape")) for _, kernel in kernels)
    if is_steady and not _must_give_fixed_sizes(op):
        return False
    windows = windows_of(op)
    if not _tiles(windows) or (
        is_steady and any(w.dim.static or w.dim.traced == w.stride for w in windows)
    ):
        return False
    _pool_to_cells(op, windows)
    return True


def _recognise_sibling(op: Site) -> bool:
    """The levels of a pyramid that divide the map are exported as pools, and the others not."""
    if not _tiles(windows := windows_of(op)):
        return False
    message = "the same map is pooled adaptively, so this pool may have been adaptive too"
    is_usual = {window.stride for window in windows} == {2} and not [*_resizes_after(op.node)]
    default, along = None if is_usual else ADAPTIVE, [window.dim.size for window in windows]
    choice = op.choices.ask(CODE, op.node, message, CHOICES, default=default, along=along)
    if choice == ADAPTIVE:
        _pool_to_cells(op, windows)
    return choice == ADAPTIVE


def _pool_to_cells(op: Site, windows: list[Window]) -> None:
    op.note(Cells(windows))
    op.across((window.dim for window in windows), How.MEAN)
    pooled(op, [Dim.of(window.dim.traced // window.stride) for window in windows])


def _must_give_fixed_sizes(op: Site) -> bool:
    """Whether the pool's result becomes an output that the user gave numbers for, but its batch."""
    value, binding = op.node.outputs[0], op.analysis.reading.binding
    while len(users := value.consumers()) == 1 and users[0].op_type in (
        *UNARY,
        *VIEWS,
        "Transpose",
    ):
        value = users[0].outputs[0]
    wanted = binding.outputs.get(value.name or "", ()) if value.is_graph_output() else ()
    return len(wanted) > 1 and all(s is not None and s.number is not None for s in wanted[1:])


def _tiles(windows: list[Window]) -> bool:
    return not any(
        w.span != w.stride or w.before or w.after or w.dim.traced % w.stride for w in windows
    )


def plan(context: Context) -> Rewrite:
    rewrite, analysis = Rewrite(), context.analysis
    for node, cells in analysis.facts(Cells).items():
        _make_adaptive(analysis, rewrite, node, cells.windows)
    for node, fact in analysis.facts(Sliding).items():
        if node.op_type not in POOLS or not _may_be_adaptive(analysis, node, fact.windows):
            continue
        sizes_ = (analysis.solver.size(window.dim.size) for window in fact.windows)
        if analysis.others.attributes(node, "strides") and any(map(analysis.others.tell, sizes_)):
            continue
        message = "a pool whose result is resized back may have been adaptive"
        # Only a plain maximum or mean can be written as a reduction.
        reducible = node.op_type in ("MaxPool", "AveragePool") and len(node.outputs) == 1
        options = ["window", "adaptive"] if reducible else ["window"]
        default = "adaptive" if reducible and _is_in_a_pyramid(analysis, node) else None
        choice = context.choices.ask("adaptive-pool", node, message, options, default=default)
        if choice == "adaptive":
            _make_adaptive(analysis, rewrite, node, fact.windows)
    return rewrite


def _may_be_adaptive(analysis: ShapeAnalysis, node: ir.Node, windows: list[Window]) -> bool:
    free = [w for w in windows if analysis.solver.size(w.dim.size).has(Kind.FREE)]
    if not any(all(s.recorded for s in w.dim.size.symbols) for w in free) or not _tiles(windows):
        return False
    # A small kernel is usually meant, but not beside larger ones on the same map.
    sliding, siblings = analysis.facts(Sliding), _siblings(node)
    beside = (sliding[n].windows for n in siblings if n.op_type in POOLS and n in sliding)
    is_large = any(w.stride > 2 for tiling in filter(_tiles, beside) for w in tiling)
    is_asked = node.op_type == "AveragePool" and gathered_pool.is_pooled(node.inputs[0])
    return is_large and not is_asked and _is_resized(analysis, node)


def _siblings(node: ir.Node) -> Sequence[ir.Node]:
    return node.inputs[0].consumers() if node.inputs[0] is not None else ()


def _is_in_a_pyramid(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    """Whether the same map is also pooled to a single cell and resized back."""
    pools = (n for n in _siblings(node) if n.op_type in (*POOLS, "GlobalAveragePool", "ReduceMean"))
    whole = (n for n in pools if set((analysis.sizes(n.outputs[0]) or ())[2:]) == {Size.of(1)})
    return any(_is_resized(analysis, pool) for pool in whole)


def _resizes_after(node: ir.Node) -> Iterator[ir.Node]:
    frontier = {node}
    for _ in range(RESIZED_WITHIN):
        frontier = {user for n in frontier for user in n.successors()}
        yield from (user for user in frontier if user.op_type == "Resize")


def _is_resized(analysis: ShapeAnalysis, node: ir.Node) -> bool:
    return any((resize, 3) in analysis.operands for resize in _resizes_after(node))


def _make_adaptive(
    analysis: ShapeAnalysis, rewrite: Rewrite, node: ir.Node, windows: list[Window]
) -> None:
    """Pool to a fixed number of cells, of which the input must be a multiple.

    At other sizes, `adaptive_avg_pool2d` and a kernel of `size // cells` differ. Only an adaptive
    pool of the same map shows which the source has.
    """
    shape = analysis.sizes(node.inputs[0]) or ()
    cells = [window.dim.traced // window.stride for window in windows]
    blocks: list[Size | int] = list(shape[:2])
    for size, count in zip(shape[2:], cells, strict=True):
        blocks += [count, size // count]
    if node.op_type == "AveragePool" and gathered_pool.is_pooled(node.inputs[0]):
        rewrite.edit(node).results[0] = gathered_pool.averaged(ref(node.inputs[0]), cells)
    else:
        rewrite.use(PoolToCells, node, blocks)
    kernel = listed(window.stride for window in windows)
    rewrite.found(
        "adaptive-pool",
        node,
        "an adaptive pool was exported with a fixed kernel",
        kernel,
        listed(cells),
    )


PASS = Pass("adaptive-pool", plan, recognise=recognise)
