"""Judge results that follow a choice among scores, where rounding may swap a near tie.

TopK, ArgMax, NMS, thresholds and rounding turn a difference in the last bit into another answer.
Where both sides are models, one is handed the other's scores, once those are seen to agree; the
choices are then the same, and the outputs must be too. Where only true outputs are known, the
scores are shaken by a rounding error, to see which entries that can move.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import downstream, real_inputs
from onnxfix._rewrite.emit import Emitter
from onnxfix._verify.compare import Difference, Tolerance, as_floats, scale, worst
from onnxfix._verify.runner import Feed, Outputs, Runner
from onnxfix._verify.runtime import RunError

# Each operator that chooses, with the number of its leading inputs that hold scores.
CHOOSERS = {"TopK": 1, "ArgMax": 1, "ArgMin": 1, "Hardmax": 1, "NonMaxSuppression": 2}
CHOOSERS |= dict.fromkeys(("Greater", "Less", "GreaterOrEqual", "LessOrEqual"), 2)
ROUNDERS = ("Floor", "Ceil", "Round", "Cast")  # they choose between two whole numbers
CHOOSERS |= dict.fromkeys(ROUNDERS, 1)
SORTERS = ("TopK", "NonMaxSuppression")  # these move whole entries, such as a box with its score
WHERE_SINCE = 9
SHAKES = 6  # each is also tried with the opposite sign
Score = tuple[str, int]  # the name of a node, and one of its inputs


@dataclass(frozen=True)
class Share:
    """A feed for one model, made of the rows `rows` of the `count` that the other is given."""

    feed: Feed
    rows: Sequence[int] = (0,)
    count: int = 1


class _Steered:
    """A model whose scores can be read, and replaced from outside."""

    def __init__(self, runner: Runner, model: ir.Model, scores: dict[Score, np.ndarray]) -> None:
        model = model.clone()
        self._runner, self._count, self._scores = runner, len(model.graph.outputs), scores
        emitter, nodes = Emitter(model), {node.name: node for node in model.graph}
        self._names = {}
        for (name, index), array in scores.items():
            node, dtype = nodes[name], ir.DataType.from_numpy(array.dtype)
            flag = ir.val(emitter.fresh("steer"), ir.DataType.BOOL, [])
            given = ir.val(emitter.fresh("scores"), dtype)
            emitter.move_to(model.graph, node)
            own = emitter.node("Identity", [node.inputs[index]]).outputs[0]
            node.replace_input_with(index, emitter.node("Where", [flag, given, own]).outputs[0])
            model.graph.inputs.extend([flag, given])
            model.graph.outputs.append(own)
            self._names[name, index] = flag.name or "", given.name or ""
        self._staged = runner.load(model)

    def run(
        self, feed: Feed, given: dict[Score, np.ndarray], optimize: bool = False
    ) -> tuple[Outputs, dict[Score, np.ndarray]]:
        """The outputs, and the scores that the model came to by itself."""
        feed = dict(feed)
        for score, (flag, name) in self._names.items():
            feed[flag] = np.array(score in given)
            feed[name] = given.get(score, np.zeros((), self._scores[score].dtype))
        results = self._runner.run(self._staged, feed, optimize)
        return results[: self._count], dict(zip(self._names, results[self._count :], strict=True))


def _scores(runner: Runner, model: ir.Model, feed: Feed) -> dict[Score, np.ndarray]:
    """The computed floats that the model's choices rest on."""
    data = downstream(model, real_inputs(model))
    values = {
        (node.name or "", index): value.name or ""
        for node in model.graph
        for index, value in enumerate(node.inputs[: CHOOSERS.get(node.op_type, 0)])
        if value is not None and (source := value.producer()) and source.op_type != "Constant"
        if node.op_type not in ROUNDERS or (value in data and _rounds(node))
    }
    if not values or model.opset_imports[""] < WHERE_SINCE:
        return {}
    arrays = runner.run(runner.exposing(model, list(values.values())), feed)
    rounders = {node.name for node in model.graph if node.op_type in ROUNDERS}
    return {
        score: a
        for score, a in zip(values, arrays, strict=True)
        # Numbers that are all whole were rounded before, and are no near ties.
        if a.dtype.kind == "f" and not (score[0] in rounders and (a == a.round()).all())
    }


def _rounds(node: ir.Node) -> bool:
    return node.op_type != "Cast" or ir.DataType(node.attributes["to"].value).is_integer()


def with_same_choices(
    runner: Runner,
    leader: ir.Model,
    feed: Feed,
    follower: ir.Model,
    shares: Sequence[Share],
    optimize: bool = False,
) -> list[Outputs] | None:
    """What `follower` answers to each share if it chooses by the scores of `leader` on `feed`.

    None if nothing is chosen, or if the scores themselves differ.
    """
    with contextlib.suppress(RunError):
        names = {node.name for node in follower.graph if node.op_type in CHOOSERS}
        scores = {s: a for s, a in _scores(runner, leader, feed).items() if s[0] in names}
        if scores:
            steered = _Steered(runner, follower, scores)
            answers = [
                _follow(steered, scores, share, runner.tolerance, optimize) for share in shares
            ]
            return None if any(a is None for a in answers) else [a for a in answers if a]
    return None


def _follow(
    steered: _Steered,
    scores: dict[Score, np.ndarray],
    share: Share,
    tolerance: Tolerance,
    optimize: bool,
) -> Outputs | None:
    given: dict[Score, np.ndarray] = {}
    for _ in range(len(scores) + 1):  # later scores may agree only once the earlier choices do
        outputs, own = steered.run(share.feed, given, optimize)
        found = ((s, _matching(scores[s], own[s], share, tolerance)) for s in scores)
        matched = {score: array for score, array in found if array is not None}
        if matched.keys() <= given.keys():
            return outputs if len(matched) == len(scores) else None
        given = matched
    return None


def _matching(
    whole: np.ndarray, own: np.ndarray, share: Share, tolerance: Tolerance
) -> np.ndarray | None:
    """The part of the leader's scores that agrees with the follower's, wherever the rows lie."""
    per_row = whole.size // share.count
    parts: Iterator[np.ndarray] = (
        whole.reshape(outer, share.count, -1)[:, list(share.rows)]
        for outer in range(1, per_row + 1)
        if per_row % outer == 0
        and (outer == 1 or share.count > 1)
        and whole.size % share.count == 0
    )
    for part in (*([whole] if whole.size == own.size else []), *parts):
        if part.size == own.size and not tolerance.difference(part.reshape(own.shape), own):
            return np.ascontiguousarray(part).reshape(own.shape)
    return None


def up_to_ties(
    runner: Runner,
    model: ir.Model,
    feed: Feed,
    got: Outputs,
    want: Sequence[Any],
    found: Difference,
) -> Difference | None:
    """What is left of the difference `found` between the model's and true outputs, ties aside."""
    try:
        variants = _shaken(runner, model, feed, want)
    except RunError:
        return found
    names = [value.name or "" for value in model.graph.outputs]
    if any(runner.tolerance.compare_all(names, variant, want) is None for variant in variants):
        return None
    sorts = any(node.op_type in SORTERS for node in model.graph)
    left = worst(
        _unexplained(runner.tolerance.of(name), a, b, [variant[k] for variant in variants], sorts)
        for k, (name, a, b) in enumerate(zip(names, got, want, strict=False))
    )
    return left and Difference(found.why if left.certain else left.why, left.certain)


def _shaken(runner: Runner, model: ir.Model, feed: Feed, want: Sequence[Any]) -> list[Outputs]:
    """The outputs with the scores of one choice at a time, or of all, off by a rounding error."""
    if not (scores := _scores(runner, model, feed)):
        return []
    steered, random, variants = _Steered(runner, model, scores), np.random.default_rng(0), []
    for _ in range(SHAKES):
        noise = {score: random.uniform(-1, 1, array.shape) for score, array in scores.items()}
        for sign in (1, -1):
            given: dict[Score, np.ndarray] = {}
            own = scores
            for score in scores:  # a later score is that which the choices before it lead to
                if (array := own[score]).shape == noise[score].shape:
                    moved = array + sign * noise[score] * _error(runner.tolerance, array)
                    given[score] = np.asarray(moved, array.dtype)
                outputs, own = steered.run(feed, given)
            variants.append(outputs)
    leaning = dict(_toward_labels(runner.tolerance, model, scores, want))
    return [*variants, steered.run(feed, leaning)[0]] if leaning else variants


def _error(tolerance: Tolerance, scores: np.ndarray) -> np.ndarray:
    step = tolerance.rtol / 100
    size = np.abs(np.nan_to_num(scores, posinf=0, neginf=0))
    return max(step, 2 * np.finfo(scores.dtype).eps) * size + step * scale(scores) / 10


def _toward_labels(
    tolerance: Tolerance, model: ir.Model, scores: dict[Score, np.ndarray], want: Sequence[Any]
) -> Iterator[tuple[Score, np.ndarray]]:
    """The scores of each ArgMax, moved by no more than their error in favour of the true labels.

    Among many tied classes, a random shake would seldom hit on the true one.
    """
    for node in (node for node in model.graph if node.op_type in ("ArgMax", "ArgMin")):
        if (array := scores.get(score := (node.name or "", 0))) is None or not array.size:
            continue
        last = np.moveaxis(array, axis := node.attributes.get_int("axis", 0), -1)
        for labels in (a for a in want if isinstance(a, np.ndarray) and a.dtype.kind in "iu"):
            if labels.size * last.shape[-1] == last.size:
                true = np.arange(last.shape[-1]) == labels.reshape(*last.shape[:-1], 1)
                sign = np.moveaxis(np.where(true == (node.op_type == "ArgMax"), 1, -1), -1, axis)
                error = _error(tolerance, array) + tolerance.norm * scale(array)
                yield score, np.asarray(array + sign * error, array.dtype)


def _unexplained(
    tolerance: Tolerance, got: Any, want: Any, variants: list[Any], sorts: bool
) -> Difference | None:
    found = tolerance.compare(got, want)
    if found is None or not variants or not isinstance(got, np.ndarray) or got.dtype.kind in "OSU":
        return found
    tied = Difference("near ties in a choice keep the outputs from being compared", certain=False)
    if any(variant.shape != got.shape for variant in variants):
        return tied
    if got.shape != np.shape(want):
        return found
    allowed = tolerance.allowance(as_floats(got)) if got.dtype.kind == "f" else np.zeros(got.shape)
    # An entry is what a swap moves together: a box with its score, or else a single number.
    width = got.shape[-1] if sorts and got.ndim > 1 and got.dtype.kind == "f" else 1
    ours, truth, allowed, *others = (
        np.asarray(array, np.float64).reshape(-1, width)
        for array in (got, want, allowed, *variants)
    )

    def moved(entries: np.ndarray) -> np.ndarray:
        return ~(np.abs(entries - ours) <= allowed).all(axis=1)

    loose = np.any([moved(other) for other in others], axis=0)
    if (moved(truth) & ~loose).any():
        return found
    pool = np.unique(np.concatenate([entries[loose] for entries in (ours, *others)]), axis=0)

    def is_among(entry: np.ndarray, at: int, entries: np.ndarray) -> bool:
        return bool((np.abs(entries - entry) <= allowed[at]).all(axis=1).any())

    def strangers(entries: np.ndarray, known: np.ndarray | None) -> int:
        """How many of the moved entries are not among `known`, or among the variants' there."""
        places = np.flatnonzero(moved(entries)).tolist()
        return sum(
            not is_among(
                entries[at], at, np.array([o[at] for o in others]) if known is None else known
            )
            for at in places
        )

    unseen = strangers(truth, pool if sorts else None)
    # A tie at the cut lets in an entry that was not there, and what follows may spread that.
    let_in = max(strangers(other, ours[loose]) for other in others) if sorts else 0
    return None if not unseen else tied if unseen <= let_in else found
