"""Run a candidate at new sizes. It must give the predicted shapes, and survive optimisation."""

from __future__ import annotations

import bisect
import contextlib
import functools
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxfix._findings import REPORT_IT, NoVerdictError, RefusalError
from onnxfix._graphs import dims_of, last_node
from onnxfix._passes.sizes import output_shape
from onnxfix._results import Finding, listed
from onnxfix._rewrite import saved_shapes
from onnxfix._rewrite.edits import Guard
from onnxfix._sizes.algebra import Kind, Size
from onnxfix._verify import ties
from onnxfix._verify.examples import Example
from onnxfix._verify.failures import NO_CHECKS, blamed, limit_note, outside_limits, refusal_for
from onnxfix._verify.probes import Sizes
from onnxfix._verify.runner import Feed, Outputs, same_feed
from onnxfix._verify.runtime import RunError
from onnxfix._verify.validation import Run, Validation, where

OVER_BUDGET = ("timeout", "memory")


class LimitFoundError(Exception):
    """A run met a limit that the analysis did not derive. The model needs `guard`."""

    def __init__(self, guard: Guard, note: Finding) -> None:
        super().__init__(note.message)
        self.guard, self.note = guard, note


def run_all(validation: Validation) -> list[Run]:
    validation.job.progress("running at new sizes")
    usual = validation.prober.usual()
    found = [run_at(validation, sizes) for sizes in usual]
    for name, sizes in validation.prober.ends():
        if sizes not in usual:
            usual.append(sizes)
            found.append(_run_end(validation, name, sizes))
    for name, (low, _) in validation.job.options.ranges.items():
        if low == 0 and name in validation.limits and not validation.request.axes[name].pin:
            _run_empty(validation, name)
    runs = [run for run in found if run is not None]
    validation.job.progress("running with optimisation")
    _check_optimised(validation, runs)
    return [
        *runs,
        *filter(None, (_run_example(validation, example) for example in validation.job.examples)),
    ]


def run_at(
    validation: Validation, sizes: Sizes, feed: Feed | None = None, optional: bool = False
) -> Run | None:
    """A run at `sizes`, or None where they turn out to lie beyond a limit.

    With `optional`, a run that exceeds the budget raises its `RunError`, and is no refusal.
    """
    try:
        return _accept(validation, _first_that_runs(validation, sizes, feed))
    except RunError as error:
        if optional and error.kind in OVER_BUDGET:
            raise
        node = blamed(validation.analysis.model, error)
        if _met_table_limit(validation, sizes, node, error):
            return None
        if (other := _within_hidden_limit(validation, sizes, node, error)) is not None:
            return _accept(validation, other)
        advice = REPORT_IT if error.is_verdict else NO_CHECKS
        raise refusal_for(error)(
            validation.refusal(node, sizes, str(error), advice).findings
        ) from error


def _first_that_runs(validation: Validation, sizes: Sizes, feed: Feed | None = None) -> Run:
    try:
        if feed is None:  # a large input is to be held once
            made = validation.feed(sizes)
            feed = validation.baseline.feed if same_feed(made, validation.baseline.feed) else made
        return Run(sizes, feed, validation.run(feed))
    except RunError as error:
        if error.kind == "run":
            for make in validation.real_feeds():
                with contextlib.suppress(RunError):
                    return Run(sizes, feed := make(sizes), validation.run(feed))
        raise


def _run_end(validation: Validation, name: str, sizes: Sizes) -> Run | None:
    with contextlib.suppress(RunError):
        if validation.prober.is_affordable(sizes):
            return run_at(validation, sizes, optional=True)
    validation.untried[name].add(sizes[name])
    return None


def _run_empty(validation: Validation, name: str) -> None:
    """The analysis takes each size to be 1 or more, so only a run shows that an axis may be 0."""
    sizes = validation.prober.start | {name: 0}
    try:
        _accept(validation, _first_that_runs(validation, sizes))
    except RunError as error:
        node = blamed(validation.analysis.model, error) or last_node(validation.candidate.model)
        raise outside_limits(node, f"{name} cannot be 0: {error}") from error
    validation.limits[name] = replace(validation.limits[name], min=0)


def _run_example(validation: Validation, example: Example) -> Run | None:
    """The example as it is. Without true outputs, a failure is about its data, and only a note."""
    sizes = example.sizes(validation.request)
    if sizes is None and any(axis.needs_work for axis in validation.request.axes.values()):
        return _unused(
            validation, example, "its shapes are not among those that the model now takes"
        )
    try:
        complete = validation.baseline.feed.keys() <= example.inputs.keys()
        feed = {**({} if complete else validation.feed(sizes or {})), **example.inputs}
        run = Run(
            sizes or {},
            feed,
            validation.run(feed),
            example.outputs,
            example.source,
            example.made_up,
        )
    except RunError as error:
        if example.outputs is not None and not error.is_verdict:
            why = f"the result could not be compared with {example.source}: {error}"
            advice = "raise the budget, or give a smaller example"
            raise NoVerdictError(
                validation.refusal(None, sizes or {}, why, advice).findings
            ) from error
        if example.outputs is None or sizes is None:
            return _unused(validation, example, str(error))
        if not validation.takes(sizes):
            return _unused(validation, example, "it lies outside the model's limits")
        node = blamed(validation.analysis.model, error)
        why = f"the model fails on the example that has expected outputs: {error}"
        raise validation.refusal(
            node, sizes, why, "check the example against the source"
        ) from error
    within = sizes is not None and validation.takes(sizes)
    return _accept(validation, run) if within else run


def _unused(validation: Validation, example: Example, why: str) -> Run | None:
    if example.made_up:
        sizes = example.sizes(validation.request) or {}
        raise validation.refusal(
            None, sizes, f"the result does not take the input of {example.source}: {why}"
        )
    arrays = {name: a for name, a in example.inputs.items() if isinstance(a, np.ndarray)}
    shapes = ", ".join(name + listed(array.shape) for name, array in arrays.items())
    if validation.job.options.must_take_inputs:
        limits = "; ".join(f"{name} takes {own}" for name, own in validation.limits.items())
        message = f"the result would not take {shapes} either ({limits or 'it is static'}): {why}"
        raise outside_limits(last_node(validation.candidate.model), message)
    message = f"{shapes} was not run as it is: {why}"
    validation.notes.append(Finding("unused-example", None, "note", message))
    return None


def _accept(validation: Validation, run: Run) -> Run:
    """Hold the shapes against the prediction, and count the sizes as tried."""
    values, model = validation.binding.at(run.sizes), validation.candidate.model
    outputs = zip(
        validation.analysis.model.graph.outputs, model.graph.outputs, run.outputs, strict=True
    )
    required = list(output_shape.binding_outputs(validation.analysis.model, validation.request))
    for value, annotated, result in outputs:
        demands = validation.binding.outputs[value.name or ""] if value in required else ()
        if demands and any(
            size is not None and size.evaluate(values) != got
            for size, got in zip(demands, np.shape(result), strict=False)
        ):
            found = f"{listed(np.shape(result))} at {where(run.sizes)}"
            raise RefusalError([output_shape.refusal(value, validation.request, found)])
        shape = validation.analysis.sizes(value)
        if shape is None or not isinstance(result, np.ndarray):
            continue
        want = [None if s.has(Kind.OPAQUE, Kind.DATA) else s.evaluate(values) for s in shape]
        pairs = zip(want, result.shape, strict=False)
        if len(want) == result.ndim and all(a in (b, None) for a, b in pairs):
            continue
        if not validation.candidate.as_it_came:
            why = f"{value.name!r} is {listed(result.shape)}, and {listed(want)} was predicted"
            raise validation.refusal(value.producer(), run.sizes, why)
        # The model is as it came, so the prediction is what is wrong.
        rank = len(dims_of(annotated) or ())
        saved_shapes.strip(model)
        saved_shapes.set_dims(annotated, (None,) * rank)
    for name, size in run.sizes.items():
        validation.tried[name].add(size)
    return run


def _check_optimised(validation: Validation, runs: list[Run]) -> None:
    is_excused = functools.cache(functools.partial(_optimiser_is_at_fault, validation))
    for run in runs:
        optimized: Outputs = []
        try:
            optimized = validation.runner.run(validation.staged, run.feed, True)
            why = validation.runner.tolerance.first(validation.staged.names, optimized, run.outputs)
        except RunError as error:
            why = None if error.kind in OVER_BUDGET else str(error)
        if why and is_excused():
            return
        if why and not (optimized and _is_by_chance(validation, run, optimized)):
            raise validation.refusal(
                None, run.sizes, f"runtime optimisation changes the result: {why}"
            )


def _is_by_chance(validation: Validation, run: Run, optimized: Outputs) -> bool:
    """Whether a rounding error, or a near tie that fell the other way, explains the difference."""
    runner, model = validation.runner, validation.candidate.model
    if validation.rounding_explains(run, optimized):
        return True
    tied = ties.with_same_choices(runner, model, run.feed, model, [ties.Share(run.feed)], True)
    return bool(tied and not runner.tolerance.first(validation.staged.names, tied[0], run.outputs))


def _optimiser_is_at_fault(validation: Validation) -> bool:
    """Whether optimisation changes the original's answers too, as it may under quantization."""
    runner, baseline = validation.runner, validation.baseline
    try:
        optimized = runner.run(baseline.staged, baseline.feed, optimize=True)
    except RunError:
        return True
    usual = runner.tolerance
    strict = replace(usual, rtol=usual.rtol / 10, norm=usual.norm / 10)
    return strict.compare_all(baseline.staged.names, optimized, baseline.outputs) is not None


def _within_hidden_limit(
    validation: Validation, sizes: Sizes, node: ir.Node | None, error: RunError
) -> Run | None:
    """A run of an unchanged model at other lengths, which shows that they are not baked."""
    lengths = {name: validation.request.sizes[name] for name in validation.prober.lengths}
    if (
        not validation.candidate.as_it_came
        or error.kind != "run"
        or lengths.items() <= sizes.items()
    ):
        return None
    for factor in (0.5, 2):
        other = sizes | {name: max(int(size * factor), 2) for name, size in lengths.items()}
        with contextlib.suppress(RunError):
            run = _first_that_runs(validation, other)
            for name, ends in validation.job.options.ranges.items():
                if name in sizes and sizes[name] in ends:
                    raise outside_limits(node, f"{name} cannot be {sizes[name]}: {error}")
            if not any(note.code == "limit" for note in validation.notes):
                message = f"the model has a limit that was not derived: at {where(sizes)}, {error}"
                validation.notes.append(limit_note(node, message))
            return run
    return None


def _met_table_limit(
    validation: Validation, sizes: Sizes, node: ir.Node | None, error: RunError
) -> bool:
    """Whether computed positions ran off a stored table. The largest size that fits is found."""
    if node is None or node.op_type != "Gather" or error.cause != "index":
        return False
    if node not in validation.analysis.lanes or validation.analysis.operand(node, 0).stored is None:
        return False
    traced = validation.request.sizes
    for name in validation.prober.lengths:
        longer = range(traced[name], sizes[name] + 1, validation.limits[name].multiple_of)
        fitting = bisect.bisect(longer, False, key=lambda n: _fails(validation, traced | {name: n}))
        if not 0 < fitting < len(longer):
            continue
        most = longer[fitting - 1]
        note = limit_note(node, f"a table of positions ends at {name}={most}")
        _, top = validation.job.options.ranges.get(name, (1, None))
        if (top or validation.request.axes[name].pin or 0) > most:
            raise outside_limits(node, f"{name} cannot be above {most}: {note.message}")
        if not validation.candidate.as_it_came:
            raise LimitFoundError(
                Guard.at_most(Size.of(validation.binding.symbols[name]), most), note
            )
        if validation.limits[name].max != most:
            validation.limits[name] = replace(validation.limits[name], max=most)
            validation.notes.append(note)
        return True
    return False


def _fails(validation: Validation, sizes: Sizes) -> bool:
    """Whether an input with no padding fails. Positions often count the tokens that are not."""
    try:
        feed: Feed = {
            name: np.full_like(array, array.max()) if _holds_tokens(array) else array
            for name, array in validation.feed(sizes).items()
        }
        validation.run(feed)
    except RunError:
        return True
    return False


def _holds_tokens(array: object) -> bool:
    return isinstance(array, np.ndarray) and array.dtype.kind in "biu" and array.size > 0
