"""Change models. What to change is decided in `_plan`."""
