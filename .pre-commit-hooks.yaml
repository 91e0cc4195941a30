- id: onnxfix-check
  name: Check ONNX models
  description: Fail if a model does not load, has a formula that is known to give NaN, or has traced sizes baked into it.
  entry: onnxfix --check
  language: python
  files: (?i)\.onnx$
  require_serial: true
