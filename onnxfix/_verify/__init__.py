"""Run models in ONNX Runtime, in a child process, and compare them."""
