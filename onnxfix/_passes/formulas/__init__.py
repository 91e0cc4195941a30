"""Formulas that give back the values of a folded constant."""
