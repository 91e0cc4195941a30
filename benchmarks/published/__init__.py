"""ONNX files that their makers publish, and that their makers' programs run as they are."""
