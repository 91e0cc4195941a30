"""The order of a repair: survey the model, run the passes, check at new sizes, hand over."""

from onnxfix._driver.run import (
    Progress,
    open_loop,
    open_model,
    quiet,
    repair,
    repair_in_memory,
    run,
)

__all__ = ["Progress", "open_loop", "open_model", "quiet", "repair", "repair_in_memory", "run"]
