"""Turn a trace into findings and the edits that mend them. Nothing here changes a model."""
