"""A repaired model that has not had its final check."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfix._shapes.analysis import ShapeAnalysis
from onnxfix._shapes.guesses import Guess
from onnxfix._shapes.request import Request
from onnxfix._verify.baseline import BaselineRun


@dataclass(frozen=True)
class Resizing:
    """The step that repaired the baked sizes, which can be taken again with other answers."""

    request: Request  # the axes that it freed
    model: ir.Model  # its result
    questions: Collection[str]  # the IDs of those that it asked
    under: Callable[[Mapping[str, str]], ir.Model]  # raises `RefusalError` if that fails


@dataclass(frozen=True)
class Candidate:
    """The model, and what the checks need to know of how it was made."""

    model: ir.Model
    request: Request
    analysis: ShapeAnalysis  # literal, with the axes of the request
    baseline: BaselineRun | None
    guesses: tuple[Guess, ...]
    passes: frozenset[str]  # the names of those that changed it
    resizing: Resizing
    edited: bool  # whether a node differs from the baseline's
    trusted: bool  # whether the baseline is meant to compute what the original does
    unbatched: ir.Model | None = None  # with the other axes free, and the batch as traced
    ragged: Mapping[str, int] = field(default_factory=dict)  # see `looped_batch`
    # The samples are worked in groups although this node of the original picks them by number.
    first_constant_index: ir.Node | None = None
    needs_rows: bool = False  # it is refused unless its batch is verified

    @property
    def as_it_came(self) -> bool:
        """Whether neither a node nor an axis has changed."""
        return not self.edited and all(axis.declared for axis in self.request.axes.values())
