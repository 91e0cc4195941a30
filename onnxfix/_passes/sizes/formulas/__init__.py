"""Formulas that give back a folded constant. Importing the package registers their families."""

from onnxfix._passes.sizes.formulas import families

__all__ = ["families"]
