"""The ways to free a model's axes. Each takes the loop through some stages, to a candidate."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfix._driver.loop import SIZE_PASSES, PassLoop
from onnxfix._driver.survey import Survey, UnknownTraceError
from onnxfix._families import DYNAMIC_QUANTIZERS
from onnxfix._findings import RefusalError
from onnxfix._flags import pasteable
from onnxfix._options import Multiple
from onnxfix._passes import Stage
from onnxfix._passes.batch import function_bodies, own_scale, squeezed
from onnxfix._passes.batch.layouts import LIFTED
from onnxfix._passes.batch.looped_batch import ragged_outputs
from onnxfix._passes.batch.reach import reach
from onnxfix._passes.sizes.stale_annotation import MADE_UP
from onnxfix._shapes import roles
from onnxfix._shapes.facts import EndsThenStarts
from onnxfix._shapes.request import Request
from onnxfix._verify import independence
from onnxfix._verify.candidate import Candidate, Resizing
from onnxfix._verify.rows import Rows

Strategy = Callable[[PassLoop, Survey], Candidate]


def strategies(loop: PassLoop) -> Iterator[Strategy]:
    """Those that may reach the loop's goal, the best first."""
    request, options = loop.goal.request, loop.goal.options
    batch = request.batch
    if batch is None or not request.axes[batch].needs_work:
        yield by_strides
        return
    if request.axes[batch].size > 1:
        yield by_strides
        # Within a group, a constant could hold the product of a row and a length unseen.
        is_alone = not any(axis.needs_work for name, axis in request.axes.items() if name != batch)
        if is_alone and not _wants_own_scales(loop):  # a group would share its scale
            yield by_rows
    elif request.axes[batch].declared and _reads_batch(loop):
        yield by_strides
        return
    else:
        yield by_rows
        if options.reference is not None:  # it can show that the rows are coupled
            yield by_strides
        elif options.verify and _has_no_lanes(loop):
            yield by_checked_strides
        if _has_bodies(loop):
            yield by_bodies
        if options.loop_batch:
            yield by_looped_nodes
    if options.loop_batch:
        yield by_loop


def by_strides(loop: PassLoop, survey: Survey) -> Candidate:
    """Follow every axis, the batch too, by its stride. Rows that are coupled stay coupled."""
    resizing = _free(loop, survey, loop.goal.request)
    if loop.goal.request.batch is not None and _wants_own_scales(loop):
        _give_own_scales(loop)
    return finish(loop, resizing)


def _wants_own_scales(loop: PassLoop) -> bool:
    is_quantized = any(n.op_type in DYNAMIC_QUANTIZERS for n in loop.model.graph.all_nodes())
    return is_quantized and own_scale.is_wanted(loop.goal.request, loop.goal.options.assume)


def _give_own_scales(loop: PassLoop) -> None:
    """Apply a model that takes any batch to each sample, unless it couples them on purpose."""
    goal, analysis = loop.goal, loop.job.analyse(loop.model, loop.goal.request)
    batch = analysis.reading.binding.batch
    if batch is None or own_scale.first_sharing(analysis) is None:
        return
    if any(
        couples(analysis, batch)
        for couples in (roles.mixing, roles.first_constant_index, roles.first_size_use)
    ):
        return
    axes = {
        value.name or "": axis
        for value in loop.model.graph.outputs
        for axis, size in enumerate(analysis.sizes(value) or ())
        if batch in size.atoms
    }
    single = goal.request.with_axes(traced={batch.name: 1})
    loop.goal = replace(goal, request=single, batch_outputs=axes)
    _check_on_copies(loop, goal.request)
    _apply_to_each_row(loop, single.at_traced_batch())
    loop.goal = goal


def _check_on_copies(loop: PassLoop, request: Request) -> None:
    """In the original, only copies of one sample get the scale that it has alone."""
    if (baseline := loop.baseline) is not None:
        count = request.sizes[request.batch or ""]
        rows = Rows(loop.job.runner, baseline.staged, count, request.batch_axes)
        feed = rows.pick(baseline.feed, count, [0] * count)
        loop.baseline = replace(
            baseline, runs=((feed, loop.job.runner.run(baseline.staged, feed)),)
        )


def _apply_to_each_row(loop: PassLoop, one_group: Request) -> None:
    is_quantized, needs_loop = _wants_own_scales(loop), False
    if is_quantized:
        loop.run(Stage.SCALES, one_group)
        analysis, names = loop.job.analyse(loop.model, one_group), loop.goal.request.batch_axes
        batched = reach(analysis, (v for v in loop.model.graph.inputs if v.name in names))
        needs_loop = bool(own_scale.needing_a_loop(analysis, batched))
    loop.run(Stage.LOOP_NODES if needs_loop else Stage.ROWS, one_group)


def by_rows(loop: PassLoop, survey: Survey) -> Candidate:
    """Apply the model to each row, or to each group of as many rows as were traced."""
    resizing, first_constant_index = _free_others(loop, survey)
    _apply_to_each_row(loop, resizing.request)
    return replace(
        finish(loop, resizing), unbatched=resizing.model, first_constant_index=first_constant_index
    )


def by_checked_strides(loop: PassLoop, survey: Survey) -> Candidate:
    """A batch of 1 has no stride, so this stands only if the original confirms it row by row."""
    return replace(by_strides(loop, survey), needs_rows=True)


def by_bodies(loop: PassLoop, survey: Survey) -> Candidate:
    """Like `by_rows`, once the operators in its way are written out by their definitions."""
    resizing, _ = _free_others(loop, survey)
    one_row, before = resizing.request, None
    while loop.model is not before:  # a definition may use another
        before = loop.model
        loop.run(Stage.BODIES, one_row)
    _apply_to_each_row(loop, one_row)
    return replace(finish(loop, resizing), unbatched=resizing.model)


def by_looped_nodes(loop: PassLoop, survey: Survey) -> Candidate:
    """Run only the nodes that have no batched form in a Loop."""
    return by_loop(loop, survey, Stage.LOOP_NODES)


def by_loop(loop: PassLoop, survey: Survey, stage: Stage = Stage.LOOP) -> Candidate:
    """Run the model in a Loop, once for each row."""
    resizing, first_constant_index = _free_others(loop, survey)
    one_group = resizing.request
    ragged = ragged_outputs(loop.job.analyse(loop.model, one_group))
    if stage is Stage.LOOP_NODES:
        loop.run(Stage.SCALES, one_group)
    elif _wants_own_scales(loop):
        _check_on_copies(loop, loop.goal.request)
    loop.run(stage, one_group)
    return replace(
        finish(loop, resizing),
        unbatched=resizing.model,
        ragged=ragged,
        first_constant_index=first_constant_index,
    )


def _has_bodies(loop: PassLoop) -> bool:
    request = loop.goal.request
    analysis = loop.job.analyse(loop.model, request.at_traced_batch())
    return bool(function_bodies.candidates(analysis, request))


def _has_no_lanes(loop: PassLoop) -> bool:
    """Whether a node keeps rows apart in a way that `by_rows` cannot write."""
    analysis = loop.job.analyse(loop.model, loop.goal.request.at_traced_batch())
    routes = any(node.op_type == "NonZero" for node in analysis.nodes)
    return (routes or bool(analysis.facts(EndsThenStarts))) and not ragged_outputs(analysis)


def _reads_batch(loop: PassLoop) -> bool:
    analysis = loop.job.analyse(loop.model, loop.goal.request)
    batch = analysis.reading.binding.batch
    return batch is not None and roles.first_size_use(analysis, batch) is not None


def _free(loop: PassLoop, survey: Survey, request: Request) -> Resizing:
    """Free the axes of `request`, which has those of the goal or leaves out the batch."""
    attempt = request, loop.goal.request, loop.goal.options.assume
    for earlier, refusal in survey.refusals:
        if earlier == attempt:
            raise refusal
    try:
        loop.run(Stage.PREPARE, request)
        if request.to_free and survey.alternative_sizes:
            _refuse_if_unsure(loop, survey, request)
        before = loop.fork()
        loop.run(Stage.SIZES if request.to_free else Stage.SIZES_WORK, request)
    except RefusalError as error:
        survey.refusals.append((attempt, error))
        raise

    def under(answers: Mapping[str, str]) -> ir.Model:
        options = before.goal.options
        other = before.fork(options=replace(options, assume={**options.assume, **answers}))
        other.baseline = None  # every reading is the same at the traced size
        other.run(Stage.SIZES, request)
        return other.model

    questions = {guess.id or "" for guess in loop.guesses[len(before.guesses) :]}
    return Resizing(request, loop.model, questions, under)


def _refuse_if_unsure(loop: PassLoop, survey: Survey, request: Request) -> None:
    """Refuse where other traced sizes fit the file as well, and lead to another repair."""
    plan = loop.plan(SIZE_PASSES, request, repairing=True)
    if plan.refusals:
        return
    for sizes in survey.alternative_sizes:
        known = {name: size for name, size in sizes.items() if name in request.axes}
        other = loop.plan(SIZE_PASSES, request.with_axes(traced=known), repairing=True)
        if not other.refusals and (differing := set(plan.fixes) ^ set(other.fixes)):
            first = next(f for f in (*plan.fixes, *other.fixes) if f in differing)
            flags = [
                pasteable(traced={name: reading[name] for name in known})
                for reading in (loop.goal.request.sizes, sizes)
            ]
            message = "several traced sizes fit the file, and they lead to different repairs"
            advice = f"say which it was, such as {flags[0]}, or {flags[1]}"
            raise UnknownTraceError(first.node, message, advice)


def _free_others(loop: PassLoop, survey: Survey) -> tuple[Resizing, ir.Node | None]:
    """Free every axis but the batch.

    Return that step, and the first node that picks among the traced rows.
    """
    request, first_constant_index = loop.goal.request, None
    if request.sizes[request.batch or ""] > 1:
        analysis = loop.analyse_for_repair(request)
        axes = independence.output_axes(loop.job, loop.baseline, request, analysis)
        first_constant_index = roles.first_constant_index(
            analysis, analysis.reading.binding.symbols[request.batch or ""]
        )
        loop.goal = replace(loop.goal, batch_outputs=axes)
    resizing = _free(loop, survey, one_group := request.at_traced_batch())
    if request.sizes[request.batch or ""] == 1:
        lost = squeezed.outputs(loop.job.analyse(loop.model, one_group), request.batch_axes)
        names = (value.name or "" for value in lost)
        axes = {name: LIFTED.axis for name in names if name not in request.required}
        axes |= dict(_state_axes(loop, one_group)) | dict(_declared_axes(loop, one_group))
        loop.goal = replace(loop.goal, batch_outputs=axes)
    return resizing, first_constant_index


def _state_axes(loop: PassLoop, one_row: Request) -> Iterator[tuple[str, int]]:
    """Yield each output that returns a recurrent state, with the batch axis of its input."""
    analysis, given = loop.job.analyse(loop.model, one_row), loop.goal.request.batch_axes
    firsts, lasts = roles.state_axes(analysis), roles.last_states(analysis)
    axes = {
        analysis.sizes(value): given[value.name or ""] for value in firsts if value.name in given
    }
    for value in loop.model.graph.outputs:
        is_open = value.name not in loop.goal.request.required
        if value in lasts and is_open and (shape := analysis.sizes(value)) in axes:
            yield value.name or "", axes[shape]


def _declared_axes(loop: PassLoop, one_row: Request) -> Iterator[tuple[str, int]]:
    """The outputs that are said to have the batch on an axis of size 1, and that axis.

    A first axis is often called the batch without looking, so that says nothing.
    """
    request = loop.goal.request
    batch = request.batch or ""

    def is_batch(dim: int | str | None) -> bool:
        """In a static file, another name may be left over from a length that was fixed at 1."""
        is_named = isinstance(dim, str) and not MADE_UP.fullmatch(dim)
        return dim == batch or (is_named and request.axes[batch].declared)

    for value in loop.model.graph.outputs:
        terms = request.outputs.get(name := value.name or "", ())
        dims = loop.goal.declared_outputs.get(name) or ()
        said = [axis for axis, term in enumerate(terms) if term == Multiple(batch)]
        said = said or [axis for axis, dim in enumerate(dims) if is_batch(dim)]
        if any(said):
            row = loop.job.analyse(loop.model, one_row).sizes(value) or ()
            ones = [axis for axis in said if len(row) == len(terms or dims) and row[axis] == 1]
            if len(ones) == 1 and ones[0]:
                yield name, ones[0]


def finish(loop: PassLoop, resizing: Resizing) -> Candidate:
    """Guard and annotate the model."""
    loop.run(Stage.GUARD)
    loop.guards.clear()
    analysis = loop.job.analyse(loop.model, request := loop.goal.request)
    loop.run(Stage.ANNOTATE)
    guesses, passes = tuple(loop.guesses), frozenset(run.name for run in loop.runs)
    return Candidate(
        loop.model,
        request,
        analysis,
        loop.baseline,
        guesses,
        passes,
        resizing,
        loop.edited,
        loop.trusted,
    )
