"""The overlap-add of an inverse STFT: the envelope that divides it, and the end of its output."""

from onnxfix._idioms.inverse_stft import envelopes, trimming

__all__ = ["envelopes", "trimming"]
