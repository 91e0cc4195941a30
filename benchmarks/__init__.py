"""Benchmarks of onnxfix. Each package runs with `python -m` from the repository root."""
