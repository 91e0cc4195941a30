"""Passes that bring a repaired model into the form that a server or a compiler needs."""
