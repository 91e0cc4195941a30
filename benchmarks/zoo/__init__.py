"""Published models, made static, then freed again by onnxfix and by its peers."""
