"""The original, on the same rows in a batch of the size that it takes.

Independent rows answer as they do alone. Rows that meet only in a maximum or a minimum answer the
same however often each is repeated, so `[a, a, b]` must give the rows of the original on `[a, b]`.
If they also meet in means, that holds where all are repeated equally often, as in `[a, a, b, b]`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._passes.batch import own_scale
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import How, Origin
from onnxfix._shapes.facts import EndsThenStarts
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._verify import ties
from onnxfix._verify.compare import Difference, Tolerance, largest_gap, varies, worst
from onnxfix._verify.diverge import first_divergence
from onnxfix._verify.evidence import Comparison, OracleKind
from onnxfix._verify.feeds import scaled, signals
from onnxfix._verify.new_sizes import run_at
from onnxfix._verify.oracles import coupling
from onnxfix._verify.rows import Part, Rows, mismatch
from onnxfix._verify.runner import Feed, Outputs
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import Run, Validation

SHIFTED = 0.3  # of the norm: how far rows may move under a quantization scale that they share
MOST_DISTINCT = 5  # a larger batch is made of these rows, in a random order
# Factors for the first row and for the others, until what the rows share makes a difference.
CONTRASTS = ((16, 1 / 16), (256, 1e-5), (1, 1e-7), (-256, 1))


def compare(validation: Validation, runs: list[Run]) -> list[Comparison]:
    batch = validation.request.batch
    if batch not in validation.limits:
        return []
    meeting = coupling.how_rows_meet(validation, batch or "")
    found = [] if meeting is None else _compare(_Check(validation, batch or "", meeting), runs)
    # Where the samples meet, a comparison can only fail if what they share has an effect.
    is_shown = bool(meeting) and any(comparison.discriminating for comparison in found)
    coupling.note_if_mixed(validation, runs, is_shown)
    return found


def _compare(check: _Check, runs: list[Run]) -> list[Comparison]:
    validation, meeting = check.validation, check.meeting
    if How.MEAN in meeting:
        doubled = validation.prober.at(validation.request.sizes, check.batch, 2 * check.group)
        runs = [*filter(None, [run_at(validation, doubled)]), *runs]
    # A batch of 1 comes last. Its outputs count only if larger batches showed that they vary.
    usable = [run for run in runs if run.sizes.get(check.batch)]
    usable.sort(key=lambda run: run.sizes[check.batch] == 1)
    found = [c for run in usable if check.suits_original(run) for c in check.at(run)]
    # Rows that the original keeps apart must stay apart at other lengths, where only the model
    # itself can show it. That refutes, and never verifies.
    is_apart = found and not meeting and not any(c.against for c in found)
    for run in usable if is_apart or validation.candidate.unbatched else ():
        if not check.suits_original(run):
            check.at(run)
    return found


def _is_derived(size: Size) -> bool:
    return not size.has(Kind.OPAQUE, Kind.DATA)


def _has_bare_squeeze(model: ir.Model) -> bool:
    squeezes = (node for node in model.graph.all_nodes() if node.op_type == "Squeeze")
    return any(not any(node.inputs[1:]) and "axes" not in node.attributes for node in squeezes)


@dataclass(frozen=True)
class _Layout:
    """A batch for the candidate, and the groups for the original that have the same rows."""

    order: list[int]  # which of the distinct rows stands at each place of the batch
    groups: list[list[int]]

    def parts(self, answers: Sequence[Outputs], index: int) -> list[Part]:
        places = {
            row: Part(answer[index], len(group), group.index(row))
            for group, answer in zip(self.groups, answers, strict=True)
            for row in group
        }
        return [places[row] for row in sorted(places)]


@dataclass(frozen=True)
class _Outcome:
    """One feed through both models."""

    layout: _Layout
    feed: Feed  # of the candidate
    shares: list[ties.Share]
    difference: Difference | None
    discriminating: frozenset[str]
    empty: bool


class _Check:
    def __init__(self, validation: Validation, batch: str, meeting: set[How]) -> None:
        self.validation, self.batch, self.meeting = validation, batch, meeting
        self.axis, self.tolerance = validation.request.axes[batch], validation.runner.tolerance
        squeezes = bool(
            validation.candidate.edited and _has_bare_squeeze(validation.baseline.staged.model)
        )
        # The original would squeeze a single row away, and one row meets no other.
        self.group = self.axis.traced or 1 + bool(squeezes or meeting)
        self.shifting = own_scale.first_sharing(validation.analysis) is not None
        shifted = replace(self.tolerance, norm=SHIFTED, by_column=False)
        self.lenient = shifted if self.shifting else self.tolerance
        how = "on repeated samples" if meeting else "sample by sample"
        self.source = f"{validation.baseline.subject}, {how}"
        self.told: frozenset[str] = frozenset()
        # Where each operator was batched by its rule, no threshold can hide rows that meet.
        self.was_amplified = validation.candidate.unbatched is not None and self.group == 1

    def suits_original(self, run: Run) -> bool:
        others = (name for name in run.sizes if name != self.batch)
        traced = self.validation.request.sizes
        return not self.validation.candidate.edited or all(
            run.sizes[n] == traced[n] for n in others
        )

    def at(self, run: Run) -> list[Comparison]:
        validation, candidate, count = (
            self.validation,
            self.validation.candidate,
            run.sizes[self.batch],
        )
        if count == self.group and (count == 1 or self.meeting):
            return []
        original = self.suits_original(run)
        staged = (
            validation.baseline.staged
            if original
            else validation.runner.load(candidate.unbatched or candidate.model)
        )
        masks = (
            n.inputs[fact.index] for n, fact in validation.analysis.facts(EndsThenStarts).items()
        )
        halved = [value.name for value in filter(None, masks)]
        rows = Rows(validation.runner, staged, self.group, validation.request.batch_axes, halved)
        told: frozenset[str] = frozenset()
        doubt, first = None, None
        for feed in self._feeds(run, original):
            try:
                outcome = self._through_both(rows, run, feed)
            except RunError:
                continue
            found, first = outcome.difference, first or outcome
            is_optional = feed is not run.feed or not (original or candidate.unbatched)
            if found and is_optional and validation.is_unstable(staged, outcome.shares[0].feed):
                continue
            if found and found.certain:
                return self._contradicted(rows, run, outcome, found.why)
            if found and feed is run.feed:
                doubt = f"at {count} it is close to the original, but {found.why}"
            told |= frozenset() if found else outcome.discriminating
            self.was_amplified |= feed is not run.feed
            if told.issuperset(validation.data_outputs) and self.was_amplified:
                break
        if first is None or not original:
            return []
        is_vacuous = not (
            told.issuperset(validation.data_outputs) or self.meeting or first.empty or count == 1
        )
        if is_vacuous and self._shares_inner_tensors(rows):
            if (node := self._divergence(rows, run, first, sparse=True)) is not None:
                return self._contradicted(rows, run, first, "an inner tensor differs", node)
            told = frozenset(validation.data_outputs)
        self.told |= told
        return self._records(count, told, doubt)

    def _records(self, count: int, told: frozenset[str], doubt: str | None) -> list[Comparison]:
        candidate = self.validation.candidate
        if not candidate.trusted:
            return []
        if (node := candidate.first_constant_index) is not None:
            doubt = f"{label(node)} picks samples by number, which no comparison can rule out"
        # With no traced size on record, the model is held against itself, at two sizes.
        counts = [count] if self.axis.traced else [self.group, count]
        counts = [] if count == self.group else counts
        return [
            Comparison(OracleKind.ROWS, self.source, {self.batch: n}, told, doubt) for n in counts
        ]

    def _feeds(self, run: Run, original: bool) -> Iterator[Feed]:
        validation, count = self.validation, run.sizes[self.batch]
        yield run.feed
        if not original or count == 1:
            return
        names = [
            n
            for n in signals(run.feed, validation.sampler.inputs)
            if n in validation.request.batch_axes
        ]
        for first, rest in CONTRASTS if self.meeting and names else ():
            feed = dict(run.feed)
            for name in names:
                length, axis = (
                    feed[name].shape[validation.request.batch_axes[name]],
                    validation.request.batch_axes[name],
                )
                factors = np.where(np.arange(length) < length // count, first, rest)
                feed[name] = scaled(
                    feed[name], factors.reshape(-1, *[1] * (feed[name].ndim - axis - 1))
                )
            yield feed
        for make in () if self.meeting else validation.amplified_feeds():
            with contextlib.suppress(RunError):
                yield make(run.sizes)

    def _layout(self, count: int) -> _Layout:
        if not self.meeting:
            distinct = min(count, MOST_DISTINCT)
            more = np.random.default_rng(count).integers(0, distinct, count - distinct).tolist()
            return _Layout(
                [*range(distinct), *more], [[row] * self.group for row in range(distinct)]
            )
        distinct = (math.gcd if How.MEAN in self.meeting else min)(count, self.group)
        order, group = ([k * distinct // n for k in range(n)] for n in (count, self.group))
        return _Layout(order, [group])

    def _through_both(self, rows: Rows, run: Run, feed: Feed) -> _Outcome:
        validation, count = self.validation, run.sizes[self.batch]
        layout = self._layout(count)
        batch = feed if layout.order == list(range(count)) else rows.pick(feed, count, layout.order)
        got = run.outputs if batch is run.feed else validation.run(batch)
        shares = [
            ties.Share(rows.pick(feed, count, group), [layout.order.index(r) for r in group], count)
            for group in layout.groups
        ]
        answers = [
            validation.baseline.answer(validation.job, rows.staged, share.feed) for share in shares
        ]
        found = self._difference(got, layout, answers, self.lenient)
        if found and (
            tied := ties.with_same_choices(
                validation.runner, validation.candidate.model, batch, rows.staged.model, shares
            )
        ):
            found = self._difference(got, layout, tied, self.lenient)
        if found and found.certain and not self.shifting:
            found = self._beyond_rounding(found, rows, run, batch, got, layout, shares)
        if found is None and self.shifting and not self.meeting:
            # Copies of one row share their scale with nothing else.
            copies = validation.run(rows.pick(feed, count, [0] * count))
            found = self._difference(
                copies, _Layout([0] * count, layout.groups[:1]), answers[:1], self.tolerance
            )
        empty = validation.has_empty_output(got)
        told = frozenset() if empty else self._discriminating(rows, feed, count, layout, answers)
        return _Outcome(layout, batch, shares, found, told, empty)

    def _beyond_rounding(
        self,
        found: Difference,
        rows: Rows,
        run: Run,
        batch: Feed,
        got: Outputs,
        layout: _Layout,
        shares: list[ties.Share],
    ) -> Difference | None:
        """Return what is left of a difference where the original magnifies rounding errors.

        The runtime's kernels may round otherwise in a batch, and otherwise again once optimised.
        """
        runner = self.validation.runner
        plain, optimized = (
            [runner.run(rows.staged, share.feed, on) for share in shares] for on in (False, True)
        )
        pairs = list(zip(itertools.chain(*optimized), itertools.chain(*plain), strict=True))
        if not any(self.tolerance.difference(*pair) for pair in pairs):
            return found
        together = runner.run(self.validation.staged, batch, True)
        if self._difference(together, layout, optimized, self.tolerance) is None:
            return None
        slack = replace(self.tolerance, atol=4 * max(largest_gap(*pair) for pair in pairs))
        is_within = self._difference(got, layout, plain, slack) is None
        is_noise = is_within and not coupling.samples_mix(self.validation, run.sizes, batch)
        return replace(found, certain=not is_noise)

    def _discriminating(
        self, rows: Rows, feed: Feed, count: int, layout: _Layout, answers: list[Outputs]
    ) -> frozenset[str]:
        """The outputs in which the rows differ, provided that what the rows share has an effect."""
        if max(layout.order) == 0:
            return self.told
        if self.meeting:
            distinct = range(max(layout.order) + 1)
            apart = _Layout(layout.groups[0], [[row] * self.group for row in distinct])
            alone = [rows.runner.run(rows.staged, rows.pick(feed, count, g)) for g in apart.groups]
            shared = self._difference(answers[0], apart, alone, self.tolerance)
            if shared is None or not shared.certain:
                return frozenset()
            answers = [*alone, answers[0]]
        names, values = rows.staged.names, self.validation.analysis.model.graph.outputs
        return frozenset(
            name
            for name, value, first, *others in zip(names, values, *answers, strict=False)
            if self._is_common(value)
            or any(varies(first, other, self.tolerance.of(name)) for other in others)
        )

    def _is_common(self, value: ir.Value) -> bool:
        """Whether an output is one for all rows, and rests on no input that has them."""
        return value.name not in self._batched_outputs

    @functools.cached_property
    def _batched_outputs(self) -> set[str | None]:
        model, inputs = self.validation.baseline.staged.model, self.validation.request.batch_axes
        return {value.name for value in roles.outputs_of_data(model, inputs)}

    def _difference(
        self, got: Outputs, layout: _Layout, answers: list[Outputs], tolerance: Tolerance
    ) -> Difference | None:
        analysis, batch, ragged = (
            self.validation.analysis,
            self.validation.binding.batch,
            self.validation.candidate.ragged,
        )
        indices, found = iter(got[len(answers[0]) :]), []
        for index, value in enumerate(analysis.model.graph.outputs[: len(answers[0])]):
            parts, sizes = layout.parts(answers, index), analysis.sizes(value)
            axis = next((a for a, size in enumerate(sizes or ()) if batch in size.atoms), None)
            if value.name and value.name in ragged:
                axis = ragged[value.name]
                lengths = [parts[row].output.shape[axis] for row in layout.order]
                if not np.array_equal(next(indices), np.repeat(range(len(lengths)), lengths)):
                    return Difference(f"the sample index of {value.name!r} is wrong")
            elif analysis.tensors[value].origin is Origin.SHAPES and axis is None:
                continue  # it tells a shape
            elif sizes is None or (axis is None and not all(map(_is_derived, sizes))):
                grown = zip(np.shape(got[index]), np.shape(parts[0].output), strict=False)
                axis = next((a for a, (m, n) in enumerate(grown) if m != n), None)
            difference = mismatch(got[index], parts, layout.order, axis, tolerance.of(value.name))
            found.append(
                difference and replace(difference, why=f"{value.name!r}: {difference.why}")
            )
        return worst(found)

    def _contradicted(
        self, rows: Rows, run: Run, outcome: _Outcome, why: str, node: ir.Node | None = None
    ) -> list[Comparison]:
        """Refuse the candidate, unless it only keeps what the original does with its rows."""
        candidate, count = self.validation.candidate, run.sizes[self.batch]
        as_declared = not candidate.edited and self.axis.declared
        may_couple = candidate.unbatched is None and self.suits_original(run)
        is_mixed = coupling.samples_mix(self.validation, run.sizes, outcome.feed)
        doubt = coupling.MIXED if is_mixed else f"a sample's output is not what it is alone ({why})"
        if as_declared or (may_couple and self._original_couples(rows, outcome)):
            return [
                Comparison(
                    OracleKind.ROWS, self.source, {self.batch: count}, frozenset(), doubt, True
                )
            ]
        node = node or self._divergence(rows, run, outcome, sparse=False)
        raise self.validation.refusal(node, run.sizes, f"{doubt}, from this node on")

    def _original_couples(self, rows: Rows, outcome: _Outcome) -> bool:
        """Whether the original's own rows break the rule that the candidate was held to."""
        if not self.axis.needs_work:  # it takes the whole batch
            feeds = (outcome.feed, *(share.feed for share in outcome.shares))
            together, *answers = (rows.runner.run(rows.staged, feed) for feed in feeds)
            return self._difference(together, outcome.layout, answers, self.tolerance) is not None
        if self.group == 1:
            return False
        count = len(outcome.layout.order)
        group = [k * count // self.group for k in range(self.group)]
        feed = rows.pick(outcome.feed, count, group if count < self.group else range(self.group))
        together = rows.runner.run(rows.staged, feed)
        backward = list(range(self.group))[::-1]
        layout = _Layout(
            backward[::-1],
            [backward] if self.meeting else [[r] * self.group for r in backward[::-1]],
        )
        answers = [
            rows.runner.run(rows.staged, rows.pick(feed, self.group, g)) for g in layout.groups
        ]
        return self._difference(together, layout, answers, self.tolerance) is not None

    def _shares_inner_tensors(self, rows: Rows) -> bool:
        """Not so where the rows run in a Loop."""
        inner = {v.name for node in rows.staged.model.graph for v in node.outputs} - {
            *rows.staged.names
        }
        return any(
            v.name in inner for node in self.validation.candidate.model.graph for v in node.outputs
        )

    def _divergence(self, rows: Rows, run: Run, outcome: _Outcome, sparse: bool) -> ir.Node | None:
        validation, count = self.validation, len(outcome.shares)
        if self.meeting:
            return None
        analysis = validation.job.analyse(
            rows.staged.model, validation.request.fixing({self.batch: self.group})
        )
        feed = rows.pick(outcome.feed, run.sizes[self.batch], range(count))
        feeds = [share.feed for share in outcome.shares]
        return first_divergence(
            validation.runner,
            analysis,
            validation.candidate.model,
            feed,
            feeds,
            self.group,
            self.lenient,
            sparse,
        )
