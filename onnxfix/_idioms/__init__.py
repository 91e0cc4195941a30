"""What serves a single family of architectures.

Importing an idiom registers its formulas and its hints. Nothing else imports one, so each can be
deleted along with its lines here.
"""

from onnxfix._idioms import (
    anchors,
    experts,
    inverse_stft,
    message_passing,
    relative_positions,
    rotary,
    shifted_windows,
    space_to_batch,
)
from onnxfix._passes.base import Pass
from onnxfix._shapes.walk import Recogniser

__all__ = ["PASSES", "RECOGNISERS", "anchors", "inverse_stft"]

# Both join the stage SIZES.
PASSES: tuple[Pass, ...] = (shifted_windows.PASS, rotary.PASS)
RECOGNISERS: tuple[Recogniser, ...] = (
    *relative_positions.RECOGNISERS,
    experts.recognise,
    message_passing.recognise,
    space_to_batch.recognise,
)
