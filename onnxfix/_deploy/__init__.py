"""Files and flags for the tools that a repaired model goes on to."""
