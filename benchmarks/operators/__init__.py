"""ONNX's own operator tests, each given a batch."""
