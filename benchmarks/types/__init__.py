"""Models that the runtime does not load because of their element types."""
