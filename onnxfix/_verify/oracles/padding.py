"""The original, on a shorter input that is padded to the traced length.

That is an answer where the original ignores what follows, by a mask or by being causal, and where
no value of the source depends on the length.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from onnxfix._passes.sizes import baked_index, frozen_scale, position_table
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import How, Origin
from onnxfix._shapes.ops.slicing import WHOLE
from onnxfix._shapes.priors import NEAR
from onnxfix._sizes.algebra import Size
from onnxfix._verify.compare import Tolerance, varies
from onnxfix._verify.evidence import Comparison, OracleKind
from onnxfix._verify.probes import Sizes, unique
from onnxfix._verify.runner import Feed
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import Validation

MOST_GROUPS = 8
# The readings under which a shorter input is treated as the start of a longer one.
PREFIX_READINGS = {(position_table.CODE, "first"), (WHOLE, "whole")}


def compare(validation: Validation, names: Sequence[str]) -> list[Comparison]:
    """Each length is shortened alone. Of very many, several go together, for each run has all."""
    traced, prober = validation.request.sizes, validation.prober
    # A length that was this short may have been a single block, and then no block shows.
    names = [n for n in names if validation.request.axes[n].needs_work and traced[n] > NEAR]
    names = [
        name
        for name in names
        if validation.candidate.trusted and _values_ignore_length(validation, name)
    ]
    found = []
    for group in (names[first::MOST_GROUPS] for first in range(MOST_GROUPS)):
        probes = [traced] * 4
        for name in group:
            probes[0] = prober.near(probes[0], name, max(traced[name] * 2 // 3, 2))
            ends = (validation.request.axes[name].pin, *validation.job.options.ranges.get(name, ()))
            for k, end in enumerate(ends, 1):
                probes[k] = prober.at(probes[k], name, min(end or traced[name], traced[name]))
        for sizes in unique(probes):
            shorter = {name: sizes[name] for name in group if sizes[name] < traced[name]}
            with contextlib.suppress(RunError):
                found += _compare_at(validation, shorter) if shorter else []
    return found


def _values_ignore_length(validation: Validation, name: str) -> bool:
    analysis, symbol = validation.analysis, validation.binding.symbols[name]
    sizes = (d.size for shape in validation.binding.inputs.values() for d in shape or ())
    if any(symbol in size.atoms and size != Size.of(symbol) for size in sizes):
        return False
    if any(
        (guess.code, guess.taken) not in PREFIX_READINGS for guess in validation.candidate.guesses
    ):
        return False
    if validation.candidate.passes & {baked_index.PASS.name, frozen_scale.PASS.name}:
        return False
    if any(across.how is How.MEAN for across in roles.mixing(analysis, symbol)):
        return False
    if roles.first_size_use(analysis, symbol) or any(
        analysis.is_lone_block(n, symbol) for n in analysis.nodes
    ):
        return False
    # Padding or cropping that was 0 at the traced size changes the result at other remainders.
    divisions = validation.prober.divisions(name)
    return all(
        validation.prober.count_remainders(name, d.left, d.right.traced) < 2 for d in divisions
    )


def _compare_at(validation: Validation, sizes: Sizes) -> list[Comparison]:
    runner, baseline = validation.runner, validation.baseline
    source = f"{baseline.subject} on a padded input"
    masks = {value.name for value in validation.sampler.inputs if validation.sampler.is_mask(value)}
    feed = validation.unmasked_feed(sizes, seed=1)
    got = validation.run(feed)
    padded = [
        runner.run(baseline.staged, _padded(validation, feed, masks, seed)) for seed in (2, 3, 4)
    ]
    inconclusive, usable = None, []
    values = validation.analysis.model.graph.outputs
    for value, result, traced, *arrays in zip(values, got, baseline.outputs, *padded, strict=False):
        if validation.analysis.tensors[value].origin is Origin.SHAPES:
            continue
        if not isinstance(result, np.ndarray) or result.ndim != arrays[0].ndim or not result.size:
            return []
        tolerance = runner.tolerance.of(value.name)
        strict = Tolerance(tolerance.rtol / 100, tolerance.atol, by_column=False)
        front = tuple(map(slice, result.shape))
        first, *others = (np.asarray(array[front]) for array in arrays)
        # An output that ignores the input altogether ignores the padding too.
        discriminating = varies(np.asarray(traced[front]), first, tolerance)
        ignores = not any(strict.difference(other, first) for other in others)
        usable.append(discriminating and ignores and validation.analysis.sizes(value) is not None)
        if not usable[-1]:
            continue
        if (found := tolerance.compare(result, first)) and found.certain:
            if any(_counts_from_the_end(validation, name, feed) for name in sizes):
                return []
            reach = max(_reach_from_the_end(validation, name) for name in sizes)
            lengths = zip(result.shape, arrays[0].shape, strict=True)
            early = tuple(slice(max(n - reach, 0) if n < whole else n) for n, whole in lengths)
            if reach and not tolerance.difference(result[early], first[early]):
                return []
            message = (
                f"{value.name!r} differs from the original's on the same input, padded: {found.why}"
            )
            raise validation.refusal(None, sizes, message)
        inconclusive = f"it is close to {source}, but {found.why}" if found else inconclusive
    if not usable or not all(usable):
        return []
    for name, size in sizes.items():
        validation.tried[name].add(size)
    return [
        Comparison(
            OracleKind.PADDED, source, sizes, frozenset(validation.staged.names), inconclusive
        )
    ]


def _counts_from_the_end(validation: Validation, name: str, feed: Feed) -> bool:
    """Whether something by position is not the start of what it is at the traced length."""
    symbol, analysis = validation.binding.symbols[name], validation.analysis
    names = [
        value.name or ""
        for node in analysis.model.graph
        if analysis.tensors[node.outputs[0]].origin is Origin.DATA
        for value in filter(None, node.inputs)
        if analysis.tensors[value].origin is not Origin.DATA
        and any(symbol in size.atoms for size in analysis.sizes(value) or ())
    ]
    if not names:
        return False
    staged = validation.runner.exposing(validation.candidate.model, list(dict.fromkeys(names)))
    pairs = zip(
        *(validation.runner.run(staged, f) for f in (feed, validation.feed({}))), strict=True
    )
    return any(
        validation.runner.tolerance.difference(a, b[tuple(map(slice, a.shape))]) for a, b in pairs
    )


def _reach_from_the_end(validation: Validation, name: str) -> int:
    """How many of the last positions a node cuts off or replaces. Padding moves them elsewhere."""
    symbol, analysis = validation.binding.symbols[name], validation.analysis
    cuts = (a for a in analysis.across if symbol in analysis.solver.size(a.dim.size).atoms)
    places = ((c.node, i) for c in cuts if c.how is How.CUT for i in (1, 2) if c.node.inputs[i:])
    values = (analysis.operand(*use).value for place in places for use in roles.behind(*place))
    numbers = (n for v in values if v is not None and v.dtype.kind == "i" for n in v.flat)
    return max((-int(n) for n in numbers if -validation.request.sizes[name] < n < 0), default=0)


def _padded(validation: Validation, feed: Feed, masks: set[str | None], seed: int) -> Feed:
    filler = dict(validation.feed({}, seed))
    for name, array in feed.items():
        if not isinstance(array, np.ndarray) or array.shape == filler[name].shape:
            filler[name] = array
            continue
        if name in masks:
            filler[name] = np.zeros_like(filler[name])
        elif array.dtype.kind == "f":  # large enough to win a maximum, or a minimum
            filler[name] = filler[name] * array.dtype.type((1, 8, -8)[seed % 3])
        filler[name][tuple(map(slice, array.shape))] = array
    return filler
