"""The table of step kinds."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.generated.graph import Graph, Tensor

Apply = Callable[[Graph, Tensor], Tensor]


@dataclass(frozen=True)
class Kind:
    name: str
    apply: Apply
    weight: int
    couples_rows: bool


KINDS: list[Kind] = []


def step(weight: int = 2, couples_rows: bool = False) -> Callable[[Apply], Apply]:
    """Register a step. Its argument and its result have the batch as one factor of one axis."""

    def register(apply: Apply) -> Apply:
        KINDS.append(Kind(apply.__name__, apply, weight, couples_rows))
        return apply

    return register
