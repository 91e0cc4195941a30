"""The sources of independent outputs. Each refuses a candidate, or records a comparison."""
