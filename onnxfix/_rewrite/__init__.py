"""How a model is changed: expressions, edits, and the glue to onnxscript's rewriter."""
