"""Passes for what keeps a model from loading or from running."""
