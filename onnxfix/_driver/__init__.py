"""The order of a repair: survey the model, run the passes, check at new sizes, hand over."""

from onnxfix._driver.outputs import Outputs
from onnxfix._driver.run import Progress, quiet
from onnxfix._driver.sources import attempted, compared, is_program, repair_in_memory, repaired

__all__ = [
    "Outputs",
    "Progress",
    "attempted",
    "compared",
    "is_program",
    "quiet",
    "repair_in_memory",
    "repaired",
]
