"""The original, on the same rows in a batch of the size that it takes.

Independent rows give what they give alone. Rows that mix only in a maximum or a minimum give the
same however often each is repeated, so `[a, a, b]` must give the rows of the original on `[a, b]`.
If they also mix in means, that holds where all are repeated equally often, as in `[a, a, b, b]`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxfix._graphs import label
from onnxfix._passes.batch import own_scale
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import How
from onnxfix._shapes.facts import EndsThenStarts
from onnxfix._verify import ties
from onnxfix._verify.compare import Difference, Tolerance, largest_gap, varies
from onnxfix._verify.diverge import first_divergence
from onnxfix._verify.evidence import Comparison, OracleKind
from onnxfix._verify.feeds import scaled, signals
from onnxfix._verify.new_sizes import run_at
from onnxfix._verify.oracles import coupling
from onnxfix._verify.oracles.arrangement import Arrangement
from onnxfix._verify.rows import Rows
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
    mixing = coupling.how_samples_mix(validation, batch or "")
    found = [] if mixing is None else _compare(_Check(validation, batch or "", mixing), runs)
    # Where the samples mix, a comparison can only fail if what they share has an effect.
    is_shown = bool(mixing) and any(comparison.discriminating for comparison in found)
    coupling.note_if_mixed(validation, runs, is_shown)
    return found


def _compare(check: _Check, runs: list[Run]) -> list[Comparison]:
    validation, mixing = check.validation, check.mixing
    if How.MEAN in mixing:
        doubled = validation.prober.at(validation.request.sizes, check.batch, 2 * check.group)
        runs = [*filter(None, [run_at(validation, doubled)]), *runs]
    # A batch of 1 comes last. Its outputs count only if larger batches showed that they vary.
    usable = [run for run in runs if run.sizes.get(check.batch)]
    usable.sort(key=lambda run: run.sizes[check.batch] == 1)
    found = [c for run in usable if check.suits_original(run) for c in check.at(run)]
    # Rows that the original keeps apart must stay apart at other lengths, where only the model
    # itself can show it. That refutes, and never verifies.
    is_apart = found and not mixing and not any(c.voids_oracle for c in found)
    if is_apart or validation.candidate.unbatched:
        for run in usable:
            if not check.suits_original(run):
                check.at(run)
    return found


def _has_bare_squeeze(model: ir.Model) -> bool:
    squeezes = (node for node in model.graph.all_nodes() if node.op_type == "Squeeze")
    return any(not any(node.inputs[1:]) and "axes" not in node.attributes for node in squeezes)


@dataclass(frozen=True)
class _Outcome:
    """One feed through both models."""

    arrangement: Arrangement
    feed: Feed  # of the candidate
    shares: list[ties.Share]
    difference: Difference | None
    discriminating: frozenset[str]
    empty: bool


class _Check:
    def __init__(self, validation: Validation, batch: str, mixing: set[How]) -> None:
        self.validation, self.batch, self.mixing = validation, batch, mixing
        self.axis, self.tolerance = validation.request.axes[batch], validation.runner.tolerance
        squeezes = bool(
            validation.candidate.edited and _has_bare_squeeze(validation.baseline.staged.model)
        )
        # The original would squeeze a single row away, and one row has none to mix with.
        self.group = self.axis.traced or 1 + bool(squeezes or mixing)
        self.shares_a_scale = own_scale.first_sharing(validation.analysis) is not None
        shifted = replace(self.tolerance, norm=SHIFTED, by_column=False)
        self.lenient = shifted if self.shares_a_scale else self.tolerance
        how = "on repeated samples" if mixing else "sample by sample"
        self.source = f"{validation.baseline.subject}, {how}"
        self.varying: frozenset[str] = frozenset()
        # Where each operator was batched by its rule, no threshold can hide rows that mix.
        self.was_amplified = validation.candidate.unbatched is not None and self.group == 1

    def suits_original(self, run: Run) -> bool:
        others = (name for name in run.sizes if name != self.batch)
        traced = self.validation.request.sizes
        return not self.validation.candidate.edited or all(
            run.sizes[n] == traced[n] for n in others
        )

    def at(self, run: Run) -> list[Comparison]:
        """Return the comparisons at the sizes of one run. Raise `RefusalError` if one fails."""
        validation, count = self.validation, run.sizes[self.batch]
        if count == self.group and (count == 1 or self.mixing):
            return []
        original = self.suits_original(run)
        rows = self._oracle(is_original=original)
        varying: frozenset[str] = frozenset()
        inconclusive, first = None, None
        for feed in self._feeds(run, original):
            try:
                outcome = self._through_both(rows, run, feed)
            except RunError:
                continue
            found, first = outcome.difference, first or outcome
            is_optional = feed is not run.feed or not (original or validation.candidate.unbatched)
            if (
                found
                and is_optional
                and validation.is_unstable(rows.staged, outcome.shares[0].feed)
            ):
                continue
            if found and found.certain:
                return self._contradicted(rows, run, outcome, found.why)
            if found and feed is run.feed:
                inconclusive = f"at {count} it is close to the original, but {found.why}"
            if not found:
                varying |= outcome.discriminating
            self.was_amplified |= feed is not run.feed
            if varying.issuperset(validation.data_outputs) and self.was_amplified:
                break
        if first is None or not original:
            return []
        if self._needs_inner_tensors(rows, first, varying):
            if (node := self._divergence(rows, run, first, sparse=True)) is not None:
                return self._contradicted(rows, run, first, "an inner tensor differs", node)
            varying = frozenset(validation.data_outputs)
        self.varying |= varying
        return self._records(count, varying, inconclusive)

    def _oracle(self, *, is_original: bool) -> Rows:
        """Return the original, or at lengths that it does not take, the candidate with no batch."""
        validation, candidate = self.validation, self.validation.candidate
        staged = validation.baseline.staged
        if not is_original:
            staged = validation.runner.load(candidate.unbatched or candidate.model)
        facts = validation.analysis.facts(EndsThenStarts)
        masks = filter(None, (node.inputs[fact.index] for node, fact in facts.items()))
        halved = [value.name for value in masks]
        return Rows(validation.runner, staged, self.group, validation.request.batch_axes, halved)

    def _needs_inner_tensors(self, rows: Rows, outcome: _Outcome, varying: frozenset[str]) -> bool:
        """Return whether an output was the same for all samples, so that it shows nothing."""
        if self.mixing or outcome.empty or len(outcome.arrangement.order) == 1:
            return False
        return not varying.issuperset(self.validation.data_outputs) and self._shares_inner_tensors(
            rows
        )

    def _records(
        self, count: int, varying: frozenset[str], inconclusive: str | None
    ) -> list[Comparison]:
        candidate = self.validation.candidate
        if not candidate.trusted:
            return []
        if (node := candidate.first_constant_index) is not None:
            inconclusive = (
                f"{label(node)} picks samples by number, which no comparison can rule out"
            )
        # With no traced size on record, the model is held against itself, at two sizes.
        counts = [count] if self.axis.traced else [self.group, count]
        counts = [] if count == self.group else counts
        return [
            Comparison(OracleKind.ROWS, self.source, {self.batch: n}, varying, inconclusive)
            for n in counts
        ]

    def _feeds(self, run: Run, original: bool) -> Iterator[Feed]:
        """Yield the run's feed, and scaled ones that may get past a threshold."""
        yield run.feed
        if not original or run.sizes[self.batch] == 1:
            return
        if self.mixing:
            yield from self._contrasting(run)
            return
        for make in self.validation.amplified_feeds():
            with contextlib.suppress(RunError):
                yield make(run.sizes)

    def _contrasting(self, run: Run) -> Iterator[Feed]:
        """Yield feeds whose first sample is on another scale than the rest."""
        axes, count = self.validation.request.batch_axes, run.sizes[self.batch]
        names = [n for n in signals(run.feed, self.validation.sampler.inputs) if n in axes]
        if not names:
            return
        for first, rest in CONTRASTS:
            feed = dict(run.feed)
            for name in names:
                length, *inner = feed[name].shape[axes[name] :]
                factors = np.where(np.arange(length) < length // count, first, rest)
                feed[name] = scaled(feed[name], factors.reshape(-1, *[1] * len(inner)))
            yield feed

    def _arrangement(self, count: int) -> Arrangement:
        if not self.mixing:
            distinct = min(count, MOST_DISTINCT)
            more = np.random.default_rng(count).integers(0, distinct, count - distinct).tolist()
            return Arrangement(
                [*range(distinct), *more], [[row] * self.group for row in range(distinct)]
            )
        distinct = (math.gcd if How.MEAN in self.mixing else min)(count, self.group)
        order, group = ([k * distinct // n for k in range(n)] for n in (count, self.group))
        return Arrangement(order, [group])

    def _through_both(self, rows: Rows, run: Run, feed: Feed) -> _Outcome:
        validation, count = self.validation, run.sizes[self.batch]
        arrangement = self._arrangement(count)
        batch = (
            feed
            if arrangement.order == list(range(count))
            else rows.pick(feed, count, arrangement.order)
        )
        got = run.outputs if batch is run.feed else validation.run(batch)
        shares = [
            ties.Share(
                rows.pick(feed, count, group), [arrangement.order.index(r) for r in group], count
            )
            for group in arrangement.groups
        ]
        by_group = [
            validation.baseline.answer(validation.job, rows.staged, share.feed) for share in shares
        ]
        found = self._difference(got, arrangement, by_group, self.lenient)
        if found and (
            tied := ties.with_same_choices(
                validation.runner, validation.candidate.model, batch, rows.staged.model, shares
            )
        ):
            found = self._difference(got, arrangement, tied, self.lenient)
        if found and found.certain and not self.shares_a_scale:
            found = self._beyond_rounding(found, rows, run, batch, got, arrangement, shares)
        if found is None and self.shares_a_scale and not self.mixing:
            # Copies of one row share their scale with nothing else.
            copies = validation.run(rows.pick(feed, count, [0] * count))
            found = self._difference(
                copies,
                Arrangement([0] * count, arrangement.groups[:1]),
                by_group[:1],
                self.tolerance,
            )
        empty = validation.has_empty_output(got)
        varying = (
            frozenset() if empty else self._discriminating(rows, feed, count, arrangement, by_group)
        )
        return _Outcome(arrangement, batch, shares, found, varying, empty)

    def _beyond_rounding(
        self,
        found: Difference,
        rows: Rows,
        run: Run,
        batch: Feed,
        got: Outputs,
        arrangement: Arrangement,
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
        if self._difference(together, arrangement, optimized, self.tolerance) is None:
            return None
        slack = replace(self.tolerance, atol=4 * max(largest_gap(*pair) for pair in pairs))
        is_within = self._difference(got, arrangement, plain, slack) is None
        is_noise = is_within and not coupling.samples_mix(self.validation, run.sizes, batch)
        return replace(found, certain=not is_noise)

    def _discriminating(
        self, rows: Rows, feed: Feed, count: int, arrangement: Arrangement, by_group: list[Outputs]
    ) -> frozenset[str]:
        """The outputs in which the rows differ, provided that what the rows share has an effect."""
        if max(arrangement.order) == 0:
            return self.varying
        if self.mixing:
            distinct = range(max(arrangement.order) + 1)
            apart = Arrangement(arrangement.groups[0], [[row] * self.group for row in distinct])
            alone = [rows.runner.run(rows.staged, rows.pick(feed, count, g)) for g in apart.groups]
            shared = self._difference(by_group[0], apart, alone, self.tolerance)
            if shared is None or not shared.certain:
                return frozenset()
            by_group = [*alone, by_group[0]]
        names, values = rows.staged.names, self.validation.analysis.model.graph.outputs
        return frozenset(
            name
            for name, value, first, *others in zip(names, values, *by_group, strict=False)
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
        self, got: Outputs, arrangement: Arrangement, by_group: list[Outputs], tolerance: Tolerance
    ) -> Difference | None:
        return arrangement.difference(self.validation, got, by_group, tolerance)

    def _contradicted(
        self, rows: Rows, run: Run, outcome: _Outcome, why: str, node: ir.Node | None = None
    ) -> list[Comparison]:
        """Refuse the candidate, unless it only keeps what the original does with its rows."""
        candidate, count = self.validation.candidate, run.sizes[self.batch]
        as_declared = not candidate.edited and self.axis.declared
        may_couple = candidate.unbatched is None and self.suits_original(run)
        is_mixed = coupling.samples_mix(self.validation, run.sizes, outcome.feed)
        inconclusive = (
            coupling.MIXED if is_mixed else f"a sample's output is not what it is alone ({why})"
        )
        if as_declared or (may_couple and self._original_couples(rows, outcome)):
            return [
                Comparison(
                    OracleKind.ROWS,
                    self.source,
                    {self.batch: count},
                    frozenset(),
                    inconclusive,
                    True,
                )
            ]
        node = node or self._divergence(rows, run, outcome, sparse=False)
        raise self.validation.refusal(node, run.sizes, f"{inconclusive}, from this node on")

    def _original_couples(self, rows: Rows, outcome: _Outcome) -> bool:
        """Whether the original's own rows break the rule that the candidate was held to."""
        if not self.axis.needs_work:  # it takes the whole batch
            feeds = (outcome.feed, *(share.feed for share in outcome.shares))
            together, *by_group = (rows.runner.run(rows.staged, feed) for feed in feeds)
            return (
                self._difference(together, outcome.arrangement, by_group, self.tolerance)
                is not None
            )
        if self.group == 1:
            return False
        count = len(outcome.arrangement.order)
        group = [k * count // self.group for k in range(self.group)]
        feed = rows.pick(outcome.feed, count, group if count < self.group else range(self.group))
        is_shown = any(run.sizes.get(self.batch) != self.group for run in self.validation.confirmed)
        if not (self.mixing or is_shown) and rows.output_axes(feed) is not None:
            return False  # its samples stay apart, but not as the candidate has them
        together = rows.runner.run(rows.staged, feed)
        backward = list(range(self.group))[::-1]
        arrangement = Arrangement(
            backward[::-1],
            [backward] if self.mixing else [[r] * self.group for r in backward[::-1]],
        )
        by_group = [
            rows.runner.run(rows.staged, rows.pick(feed, self.group, g)) for g in arrangement.groups
        ]
        return self._difference(together, arrangement, by_group, self.tolerance) is not None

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
        if self.mixing:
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
