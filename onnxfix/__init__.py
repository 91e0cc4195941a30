"""Repair ONNX models whose exporter baked the example's sizes into the graph."""

__version__ = "0.1.0"
