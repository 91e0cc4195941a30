"""Attention scores by relative position, which a Pad and a Reshape turn into scores by key."""

from onnxfix._idioms.relative_positions import flat_shift, relative_shift

RECOGNISERS = (relative_shift.recognise, flat_shift.recognise)
