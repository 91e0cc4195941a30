"""Attention within windows that are shifted from layer to layer, as in Swin."""

from onnxfix._idioms.shifted_windows import window_masks
from onnxfix._idioms.shifted_windows.lone_window import PASS

__all__ = ["PASS", "window_masks"]
