"""Each operator's shape rule, and beside it its lift. Importing the package registers them."""

from onnxfix._shapes.ops import (
    attention,
    control,
    creation,
    elementwise,
    fused_attention,
    indexing,
    layout,
    linear,
    padding,
    reductions,
    reshape,
    resize,
    slicing,
    splitting,
    spreading,
    windows,
)
from onnxfix._shapes.ops.unruled import observed

__all__ = [
    "attention",
    "control",
    "creation",
    "elementwise",
    "fused_attention",
    "indexing",
    "layout",
    "linear",
    "observed",
    "padding",
    "reductions",
    "reshape",
    "resize",
    "slicing",
    "splitting",
    "spreading",
    "windows",
]
