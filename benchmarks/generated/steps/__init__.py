"""The steps that programs are made of, one module for each family."""

from . import arithmetic, constants, coupling, hidden, indexing, layers, layout
from .registry import KINDS, Kind

__all__ = [
    "KINDS",
    "Kind",
    "arithmetic",
    "constants",
    "coupling",
    "hidden",
    "indexing",
    "layers",
    "layout",
]
