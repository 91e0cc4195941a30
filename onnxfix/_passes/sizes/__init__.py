"""Passes for sizes that the exporter baked in, and for constants that it folded at those sizes."""
