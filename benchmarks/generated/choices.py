"""The one source of randomness, so that a seed gives one program."""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


class Unfit(Exception):
    """The step that was drawn does not apply to the tensor at hand."""


class Choices:
    """Decisions made from `below(n)`, an integer in `range(n)`. Zero is the simplest choice."""

    def __init__(self, below: Callable[[int], int]) -> None:
        self.below = below

    @classmethod
    def from_seed(cls, seed: int) -> "Choices":
        return cls(random.Random(seed).randrange)

    def pick(self, options: Sequence[T]) -> T:
        if not options:
            raise Unfit
        return options[self.below(len(options))]

    def one_in(self, n: int) -> bool:
        return self.below(n) == n - 1

    def shuffled(self, options: Sequence[T]) -> list[T]:
        left = list(options)
        return [left.pop(self.below(len(left))) for _ in options]
