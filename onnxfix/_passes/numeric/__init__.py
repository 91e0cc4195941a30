"""Passes for models that run, and give NaN, infinities or random values."""
