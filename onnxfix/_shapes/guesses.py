"""The record of a guess, and the questions that make one.

Two source models can export to the same file: `x[:, :12]` and `x[:, :seq]` do at seq=12. The code
that meets such a number lists its readings and takes one. The verifier later asks whether each of
the others would have failed a comparison.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._findings import refused
from onnxfix._flags import pasteable
from onnxfix._graphs import key, label
from onnxfix._render import plain
from onnxfix._results import Finding, Status, listed
from onnxfix._rewrite.edits import Rewrite
from onnxfix._shapes import stated
from onnxfix._shapes.priors import LEAST_WHOLE_BLOCK
from onnxfix._sizes.algebra import Atom, Kind, Pair, Size

LIMIT = "limit"  # the choice that confines an axis to the sizes at which the readings agree
FIXED = "fixed"  # the choice that leaves a number as it is
UNKNOWN = "another reading"  # stands for the alternatives of a question that can name none


class Prior(enum.Enum):
    """How likely the reading is that was taken."""

    LIKELY = enum.auto()  # it is the default; an alternative that survives leaves the axis inferred
    SUSPECT = enum.auto()  # a healthy model looks the same, so every alternative must be refuted
    OPEN = enum.auto()  # nothing speaks for it, so a true output must tell the readings apart


@dataclass(frozen=True)
class Formula:
    """A number that is a function of a size, such as `1/sqrt(seq)`."""

    size: Size
    function: Callable[[int], float]


Expression = Size | Formula | float


def value_at(expression: Expression, sizes: Mapping[str, int]) -> float:
    """Return the value at these sizes of the input axes. Those left out are as traced."""
    if not isinstance(expression, Size | Formula):
        return expression
    size = expression if isinstance(expression, Size) else expression.size
    count = int(size.evaluate({s: sizes[s.name] for s in size.symbols if s.name in sizes}))
    return count if isinstance(expression, Size) else expression.function(count)


@dataclass(frozen=True)
class Guess:
    """What a number or a node may mean. All the readings are the same at the traced size."""

    code: str
    node: ir.Node
    readings: Mapping[str, Expression | None]  # None for one that no single number describes
    taken: str
    prior: Prior = Prior.LIKELY
    axes: frozenset[str] = frozenset()  # the input axes along which the readings may part
    # A question has an ID, and its `choices` are built by planning the repair with that answer.
    id: str | None = None
    choices: tuple[str, ...] = ()
    is_answered: bool = True
    # For a number that was kept without a question: writes another value in its place.
    write: Callable[[Rewrite, float], None] | None = None
    is_fitted: bool = False  # to the other exports, which therefore cannot confirm it

    def is_stated_in(self, assume: Mapping[str, str]) -> bool:
        return self.id is not None and assume.get(self.id, assume.get(self.code)) == self.taken

    def resolved(self, size: Callable[[Size], Size], at_node: frozenset[str]) -> Guess:
        """Return the guess with its axes, once the analysis has settled every maybe-baked size."""
        readings = {n: size(e) if isinstance(e, Size) else e for n, e in self.readings.items()}
        own = axes_of(e for e in readings.values() if isinstance(e, Size))
        return replace(self, readings=readings, axes=self.axes or own or at_node)


def axes_of(readings: Iterable[Size | Formula]) -> frozenset[str]:
    sizes = (one.size if isinstance(one, Formula) else one for one in readings)
    return frozenset(s.name for size in sizes for s in size.symbols if s.kind is Kind.FREE)


def other_roundings(size: Size, but: Collection[Atom] = ()) -> Iterator[Size]:
    """Yield `size` with one of its divisions rounded the other way, where that fits the trace.

    At seq=22, `seq//2` gives `(seq+1)//2`. Rounding up may also add a whole block to a multiple.
    """
    for monomial, factor in size.terms:
        for floor in (a for a in monomial if isinstance(a, Pair) and a not in but):
            if (stride := floor.stride) is None:
                continue
            term = Size({monomial: factor})
            shifts = [
                stride - 1,
                1 - stride,
                *([1] if factor >= stride >= LEAST_WHOLE_BLOCK else []),
            ]
            for shift in shifts:
                other = size - term + term // Size.of(floor) * ((floor.left + shift) // stride)
                if other.traced == size.traced:
                    yield other


def _question_id(node: ir.Node, topic: str) -> str:
    """Return the ID as it is printed, so that what is copied from a report names the question."""
    return plain(label(node) + (f":{topic}" if topic else ""))


@dataclass
class Choices:
    """Answers each question from `--assume`, or with a default, or not at all."""

    assumed: Mapping[str, str]
    guesses: dict[str, Guess] = field(default_factory=dict)  # by ID
    findings: dict[str, Finding] = field(default_factory=dict)

    def ask(
        self,
        code: str,
        node: ir.Node,
        message: str,
        options: Sequence[str] | Mapping[str, Size],
        *,
        default: str | None = None,
        topic: str = "",
        along: Iterable[Size] = (),
        is_suspect: bool = False,
    ) -> str:
        """Record a guess, and return the chosen option. With no answer that is the first.

        `options` may give each as a size. If they do not, `along` says which sizes they concern.
        With `is_suspect`, the first option leaves the node alone, and the repair goes on without an
        answer to see whether true outputs settle the question.
        """
        name, choices = _question_id(node, topic), tuple(options)
        default = FIXED if FIXED in choices and stated.read_by(node) is not None else default
        choice = self.assumed.get(name, self.assumed.get(code, default))
        if choice is not None and choice not in choices:
            if name in self.assumed:
                raise InputError(f"--assume {name}: {choice!r} is not one of {listed(choices)}")
            choice = default
        taken = choices[0] if choice is None else choice
        readings = {**options} if isinstance(options, Mapping) else dict.fromkeys(choices)
        readings |= {UNKNOWN: None} if len(choices) == 1 else {}
        prior = Prior.LIKELY if taken == default else Prior.SUSPECT if is_suspect else Prior.OPEN
        guess = Guess(
            code, node, readings, taken, prior, axes_of(along), name, choices, bool(choice)
        )
        self.guesses[name], self.findings[name] = guess, _finding(guess, message)
        return taken

    def add_readings(self, node: ir.Node, topic: str, sizes: Iterable[Size]) -> None:
        """Add readings that are too rare to be offered, and that must still be refuted."""
        guess = self.guesses[name := _question_id(node, topic)]
        rare = {str(size): size for size in sizes if size not in guess.readings.values()}
        self.guesses[name] = replace(guess, readings={**rare, **guess.readings})

    def keep_alternatives(
        self, code: str, node: ir.Node, taken: Size, others: Sequence[Size]
    ) -> None:
        """Record, without a question, that the exports fit rarer formulas than `taken` too."""
        if others:
            readings = {str(size): size for size in (taken, *others)}
            guess = Guess(code, node, readings, str(taken), axes=axes_of(others), is_fitted=True)
            self.guesses[_question_id(node, f"{others[0]} for {taken}")] = guess

    def mark_as_fitted(self, node: ir.Node, topic: str) -> None:
        name = _question_id(node, topic)
        self.guesses[name] = replace(self.guesses[name], is_fitted=True)

    def answer(self, code: str, node: ir.Node, topic: str = "") -> str | None:
        """Return what `--assume` says of this question, if anything."""
        return self.assumed.get(_question_id(node, topic), self.assumed.get(code))

    def is_open(self, node: ir.Node, topic: str) -> bool:
        return not self.guesses[_question_id(node, topic)].is_answered

    def refuse(self, code: str, node: ir.Node, message: str, advice: str) -> None:
        self.findings[f"{code} {key(node)}"] = refused(code, node, message, advice)

    def clear(self) -> None:
        self.guesses.clear()
        self.findings.clear()


def _finding(guess: Guess, message: str) -> Finding:
    answer = guess.taken if guess.is_answered else None
    status: Status = (
        "assumed" if answer else "suspect" if guess.prior is Prior.SUSPECT else "refused"
    )
    flags = " or ".join(pasteable(assume={guess.id: c}) for c in guess.choices if c != answer)
    return Finding(
        guess.code,
        label(guess.node),
        status,
        message,
        after=answer,
        advice=f"{'otherwise' if answer else 'choose with'} {flags}" if flags else None,
        id=guess.id,
        choices=guess.choices,
        axes=tuple(sorted(guess.axes)) if status == "suspect" else (),
    )
