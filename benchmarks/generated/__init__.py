"""Random tensor programs, traced at one size, repaired, and compared with themselves at others."""
