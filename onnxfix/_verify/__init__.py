"""Run models in ONNX Runtime, in a child process, compare them, and grade the evidence."""
