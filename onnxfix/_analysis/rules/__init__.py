"""One small function per family of operators. Importing this package registers them all."""

from onnxfix._analysis.rules import (
    control,
    creation,
    elementwise,
    indexing,
    layout,
    linear,
    reductions,
    reshape,
    resize,
    slicing,
    windows,
)
from onnxfix._analysis.rules.unruled import observed

__all__ = [
    "control",
    "creation",
    "elementwise",
    "indexing",
    "layout",
    "linear",
    "observed",
    "reductions",
    "reshape",
    "resize",
    "slicing",
    "windows",
]
