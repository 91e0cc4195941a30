"""The order of a repair: survey, free the axes pass by pass, check at new sizes, hand over."""

from onnxfix._pipeline.run import run

__all__ = ["run"]
