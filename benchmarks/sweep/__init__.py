"""One small model for each family of five libraries, exported static and repaired."""
