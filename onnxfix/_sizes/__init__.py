"""Symbolic sizes, the equations between them, and the limits that those leave."""
