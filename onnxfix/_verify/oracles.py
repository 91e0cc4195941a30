"""Independent answers at new sizes. Each is first tested on the original."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxfix._errors import InputError
from onnxfix._families import DYNAMIC_QUANTIZERS
from onnxfix._findings import REPORT_IT, RefusalError
from onnxfix._graphs import last_node
from onnxfix._options import unknown
from onnxfix._passes import bare_squeeze
from onnxfix._shapes import roles
from onnxfix._shapes.analysis import Origin, ShapeAnalysis
from onnxfix._shapes.request import Binding, Request
from onnxfix._sizes.algebra import Size
from onnxfix._verify import rows as by_row
from onnxfix._verify.baseline import BaselineRun
from onnxfix._verify.candidate import Candidate
from onnxfix._verify.compare import Tolerance
from onnxfix._verify.diverge import first_divergence
from onnxfix._verify.failures import check_failed
from onnxfix._verify.job import Job, logger
from onnxfix._verify.probes import Sizes
from onnxfix._verify.runner import Feed, Outputs, StagedModel
from onnxfix._verify.runtime import RunError

SHIFTED = 0.3  # of the norm: how far rows may move under a quantization scale that they share


def where(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the traced size"


@dataclass(frozen=True)
class Run:
    """The candidate's outputs for one feed."""

    sizes: Sizes
    feed: Feed
    plain: Outputs


@dataclass(frozen=True)
class Oracles:
    """Each check returns whether it applied, and refuses the candidate if it disagrees."""

    job: Job
    request: Request
    binding: Binding
    baseline: BaselineRun
    candidate: Candidate
    staged: StagedModel
    analysis: ShapeAnalysis  # of the candidate
    declined: list[str] = field(default_factory=list)  # what the reference raised

    def refusal(
        self, node: ir.Node | None, sizes: Sizes, why: str, advice: str = REPORT_IT
    ) -> RefusalError:
        node = node or last_node(self.staged.model)
        return RefusalError([check_failed(node, f"at {where(sizes)}, {why}", advice)])

    def against_truth(self, run: Run, truth: Any, source: str) -> None:
        want = self._in_order(truth, source)
        if why := self.job.runner.tolerance.first(self.staged.names, run.plain, want):
            advice = "the file holds the traced size in a way that cannot be recovered from it"
            raise self.refusal(None, run.sizes, f"the result differs from {source}: {why}", advice)

    def _in_order(self, truth: Any, source: str) -> Sequence[Any]:
        names = self.baseline.staged.names
        if isinstance(truth, Mapping):
            if list(truth) == [f"arr_{k}" for k in range(len(names))]:
                return list(truth.values())
            if missing := [name for name in names if name not in truth]:
                raise InputError(f"{source}: {unknown('array', missing[0], truth)}")
            return [truth[name] for name in names]
        truth = truth if isinstance(truth, list | tuple) else [truth]
        if len(truth) != len(names):
            raise InputError(f"{source} gave {len(truth)} outputs, and the model has {len(names)}")
        return truth

    def reference(self, run: Run) -> bool:
        if self.job.options.reference is None:
            return False
        try:
            truth = self.job.options.reference(
                {n: np.copy(a) if isinstance(a, np.ndarray) else a for n, a in run.feed.items()}
            )
        except Exception as error:
            logger.info("the reference does not take %s: %r", run.sizes, error)
            self.declined.append(repr(error))
            return False
        self.against_truth(run, truth, self.job.options.reference_name)
        return True

    def rows(self, run: Run) -> bool:
        """Compare with the original applied to each row."""
        batch, runner = self.request.batch, self.job.runner
        if batch is None or self.binding.batch is None or not self._rows_are_independent():
            return False
        axis, count = self.request.axes[batch], run.sizes[batch]
        as_traced = all(
            run.sizes[n] == size for n, size in self.request.sizes.items() if n != batch
        )
        original = as_traced or not self.candidate.edited
        if not original and self.candidate.unbatched is None:
            return False
        source = (
            self.baseline.staged
            if original
            else runner.load(self.candidate.unbatched or self.staged.model)
        )
        squeezes = any(finding.code == bare_squeeze.CODE for finding in self.candidate.findings)
        group = axis.traced or 1 + squeezes  # the original would squeeze a single row away
        if count == group == 1:
            return False
        rows = by_row.Rows(runner, source, group, self.request.batch_axes)
        shifting = any(node.op_type in DYNAMIC_QUANTIZERS for node in self.analysis.nodes)
        tolerance = replace(runner.tolerance, norm=SHIFTED) if shifting else runner.tolerance
        try:
            answers = rows.answers(run.feed, count)
        except RunError:
            return False
        why = self._row_mismatch(run.plain, answers, group, tolerance)
        if why is None and shifting:  # copies of one row share their scale with nothing else
            copies = runner.run(self.staged, rows.pick(run.feed, count, [0] * count))
            why = self._row_mismatch(copies, answers[:1] * count, group, runner.tolerance)
        telling = count == 1 or by_row.is_telling(answers, runner.tolerance)
        if why is None and telling:
            return original
        if why is not None and (
            (not self.candidate.edited and axis.declared) or self._coupled(rows, tolerance)
        ):
            return False
        feeds = [rows.pick(run.feed, count, [row] * group) for row in range(count)]
        fixed = self.request.fixing({batch: group})
        analysis = self.job.analyse(source.model, fixed)
        node = first_divergence(
            runner, analysis, self.staged.model, run.feed, feeds, group, tolerance, why is None
        )
        if why is None and node is None:
            return original
        raise self.refusal(
            node, run.sizes, f"rows mix or change here: {why or 'an inner tensor differs'}"
        )

    def _rows_are_independent(self) -> bool:
        """A batch that was added by rows is. One that was followed is, unless a node mixes it."""
        symbol = self.binding.batch
        assert symbol is not None
        if self.candidate.unbatched is not None:
            return not any(n.op_type in ("Bernoulli", "Multinomial") for n in self.analysis.nodes)
        return (
            not roles.mixing(self.analysis, symbol) and roles.reader(self.analysis, symbol) is None
        )

    def _coupled(self, rows: by_row.Rows, tolerance: Tolerance) -> bool:
        """Whether a row's output depends on the other rows in the original."""
        if rows.group == 1:
            return False
        original = replace(rows, staged=self.baseline.staged)
        answers = original.answers(self.baseline.feed, rows.group)
        return self._row_mismatch(self.baseline.outputs, answers, rows.group, tolerance) is not None

    def _row_mismatch(
        self, got: Outputs, answers: list[Outputs], group: int, tolerance: Tolerance
    ) -> str | None:
        values, batch = self.analysis.model.graph.outputs, self.binding.batch
        indices = iter(got[len(answers[0]) :])
        for index, value in enumerate(values[: len(answers[0])]):
            parts = [answer[index] for answer in answers]
            sizes = enumerate(self.analysis.sizes(value) or ())
            axis = next((a for a, size in sizes if batch in size.atoms), None)
            if value.name and value.name in self.candidate.ragged:
                axis = self.candidate.ragged[value.name]
                owners = np.repeat(range(len(parts)), [part.shape[axis] for part in parts])
                if not np.array_equal(next(indices), owners):
                    return f"the row index of {value.name!r} is wrong"
            elif self.analysis.tensors[value].origin is Origin.SHAPES and axis is None:
                continue  # it tells a shape
            elif self.analysis.sizes(value) is None:
                grown = (np.shape(got[index]), np.shape(parts[0]))
                axis = next(
                    (a for a, (m, n) in enumerate(zip(*grown, strict=False)) if m != n), None
                )
            if why := by_row.mismatch(got[index], parts, axis, group, tolerance):
                return f"{value.name!r}: {why}"
        return None

    def padding(self, name: str, sizes: Sizes) -> bool:
        """Compare a shorter input with the original on the same input, padded.

        That is an answer where the original ignores what follows, by a mask or by being causal.
        """
        runner, sampler, short = self.job.runner, self.job.sampler, sizes[name]
        symbol = self.binding.symbols[name]
        dims = [d.size for shape in self.binding.inputs.values() for d in shape or ()]
        if sampler is None or any(
            symbol in size.atoms and size != Size.of(symbol) for size in dims
        ):
            return False
        masks = {value.name for value in sampler.inputs if sampler.is_mask(value)}
        feed = self.job.feed(self.binding, sizes, seed=1)
        # A position that is itself masked may attend to everything, the padding included.
        feed |= {name: np.ones_like(feed[name]) for name in feed if name in masks}
        shapes = [self.analysis.sizes(value) for value in self.analysis.model.graph.outputs]
        try:
            got = runner.run(self.staged, feed)
            padded = [
                runner.run(self.baseline.staged, self._padded(feed, masks, seed))
                for seed in (2, 3, 4)
            ]
        except RunError:
            return False
        agreed = []
        for index, (output, result, shape) in enumerate(
            zip(self.staged.names, got, shapes, strict=True)
        ):
            if (
                self.analysis.tensors[self.analysis.model.graph.outputs[index]].origin
                is Origin.SHAPES
            ):
                continue
            arrays = [run[index] for run in padded if index < len(run)]
            if (
                shape is None
                or not arrays
                or not isinstance(result, np.ndarray)
                or result.ndim != arrays[0].ndim
            ):
                agreed.append(False)
                continue
            front = tuple(map(slice, result.shape))
            first, *others = (array[front] for array in arrays)
            strict = Tolerance(runner.tolerance.rtol / 100, runner.tolerance.atol)
            # An output that ignores the input altogether ignores the padding too.
            telling = runner.tolerance.difference(self.baseline.outputs[index][front], first)
            agreed.append(bool(telling) and not any(strict.difference(o, first) for o in others))
            if agreed[-1] and (why := runner.tolerance.difference(result, first)):
                message = f"{output!r} differs from the original's on the same input, padded: {why}"
                raise self.refusal(None, {name: short}, message)
        return bool(agreed) and all(agreed)

    def _padded(self, feed: Feed, masks: set[str | None], seed: int) -> Feed:
        filler = self.job.feed(self.binding, {}, seed)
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
