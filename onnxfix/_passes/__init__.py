"""Every pass, in order. Each module recognises, decides and rewrites one kind of fault."""

from __future__ import annotations

import enum

from onnxfix._passes.base import Pass
from onnxfix._passes.batch import function_bodies, looped_batch, own_scale, rows
from onnxfix._passes.numeric import training_mode, unstable_form
from onnxfix._passes.serving import (
    batch_first,
    class_maps,
    constant_branches,
    fixed_sequences,
    older_opset,
    pin_axes,
)
from onnxfix._passes.sizes import (
    adaptive_pool,
    baked_index,
    baked_output_shape,
    baked_reshape,
    baked_size,
    bare_squeeze,
    dropped_default,
    fixed_size,
    folded_constant,
    frozen_scale,
    gathered_pool,
    guards,
    input_shapes,
    moved_constant,
    output_shape,
    position_table,
    rule_failed,
    same_padding,
    sequence_pieces,
    short_table,
    size_in_scalar,
    stale_annotation,
    stated_constant,
    traced_at_one,
    unrolled_frames,
    unrolled_loop,
    whole_map_pool,
)
from onnxfix._passes.validity import (
    dead_branch,
    fallback_operator,
    inline_functions,
    ir_version,
    late_axis,
    misaligned_operand,
    missing_kernel,
    non_spatial_norm,
    operand_rank,
    operand_type,
    opset,
    schema_form,
    signal_rank,
    split_by_count,
    zero_bias,
)


class Stage(enum.Enum):
    """The points at which the driver has something to decide before the next passes."""

    OPEN = enum.auto()
    SCHEMAS = enum.auto()  # nodes that cannot be analysed as they are
    VALIDITY = enum.auto()  # what else keeps the original from running
    RUNTIME = enum.auto()  # valid nodes that the runtime cannot serve
    NUMBERS = enum.auto()  # what makes it give NaN, once it runs
    PREPARE = enum.auto()  # structure that no axis can be followed through
    SIZES = enum.auto()  # all planned from one analysis, in which numbers may be baked sizes
    SIZES_WORK = enum.auto()  # in place of SIZES, where no axis has to be freed
    BODIES = enum.auto()  # before ROWS, where that has failed
    SCALES = enum.auto()  # before ROWS, under dynamic quantization
    ROWS = enum.auto()  # a batch that strides cannot follow
    LOOP_NODES = enum.auto()  # in place of ROWS, for --loop-batch
    LOOP = enum.auto()  # in place of ROWS, as a last resort
    GUARD = enum.auto()  # the last that changes a node
    ANNOTATE = enum.auto()
    # The rest come after the final check.
    TENSORS = enum.auto()  # for --portable
    BATCH_FIRST = enum.auto()
    PIN = enum.auto()
    BRANCHES = enum.auto()  # for --portable, and where every size is fixed
    SEQUENCES = enum.auto()  # for --portable
    OLDER_FORMS = enum.auto()  # for --opset and --ir-version


PASSES: dict[Stage, tuple[Pass, ...]] = {
    Stage.OPEN: (ir_version.PASS, inline_functions.PASS),
    Stage.SCHEMAS: (opset.TOO_NEW_PASS, schema_form.PASS, fallback_operator.PASS),
    Stage.VALIDITY: (
        misaligned_operand.LEGACY_PASS,
        non_spatial_norm.PASS,
        opset.PASS,
        operand_type.PASS,
        zero_bias.PASS,
        operand_rank.PASS,
        late_axis.PASS,
        misaligned_operand.PASS,
        split_by_count.PASS,
    ),
    Stage.RUNTIME: (training_mode.PASS, missing_kernel.PASS, dead_branch.PASS),
    Stage.NUMBERS: (unstable_form.PASS,),
    Stage.PREPARE: (
        input_shapes.PASS,
        signal_rank.PASS,
        sequence_pieces.PASS,
        gathered_pool.PASS,
        unrolled_frames.PASS,
        unrolled_loop.SCAN_PASS,
        short_table.PASS,
    ),
    Stage.SIZES: (
        rule_failed.PASS,
        fixed_size.PASS,
        traced_at_one.PASS,
        bare_squeeze.PASS,
        baked_reshape.PASS,
        baked_size.PASS,
        baked_output_shape.PASS,
        frozen_scale.PASS,
        folded_constant.PASS,
        whole_map_pool.PASS,
        same_padding.PASS,
        adaptive_pool.PASS,
        baked_index.PASS,
        position_table.PASS,
        unrolled_loop.PASS,
        size_in_scalar.PASS,
        moved_constant.PASS,
        stated_constant.PASS,
    ),
    Stage.SIZES_WORK: (bare_squeeze.PASS,),
    Stage.BODIES: (function_bodies.PASS,),
    Stage.SCALES: (own_scale.PASS,),
    Stage.ROWS: (constant_branches.PASS, rows.PASS),
    Stage.LOOP_NODES: (constant_branches.PASS, looped_batch.PARTS_PASS),
    Stage.LOOP: (looped_batch.PASS,),
    # Guards go in last, since a later pass would see through them and drop them.
    Stage.GUARD: (output_shape.PASS, guards.PASS, rule_failed.PASS, fixed_size.PASS),
    Stage.ANNOTATE: (
        dropped_default.PASS,
        stale_annotation.PASS,
    ),
    Stage.TENSORS: (class_maps.PASS,),
    Stage.BATCH_FIRST: (batch_first.PASS,),
    Stage.PIN: (input_shapes.PASS, pin_axes.PASS, output_shape.PASS, stale_annotation.PASS),
    Stage.BRANCHES: (constant_branches.LATE_PASS,),
    Stage.SEQUENCES: (fixed_sequences.PASS,),
    Stage.OLDER_FORMS: (older_opset.PASS,),
}
