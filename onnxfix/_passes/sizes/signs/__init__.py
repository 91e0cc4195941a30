"""Signs that an axis which is declared dynamic, and runs at any size, holds the traced one."""
