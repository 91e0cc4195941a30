"""The independent answers. Each refuses a candidate that it contradicts, or leaves a record."""
