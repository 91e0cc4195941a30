"""Read a model as it stands: make it run, and find what was traced and what is baked."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import onnx_ir as ir

from onnxfix._driver.loop import PassLoop
from onnxfix._driver.request import batch_is_named
from onnxfix._families import LAYERS
from onnxfix._files import mending, opset_imports
from onnxfix._findings import RefusalError
from onnxfix._flags import pasteable
from onnxfix._graphs import label
from onnxfix._passes import PASSES, Stage, caller_rules
from onnxfix._passes.sizes import fixed_size, hidden_trace, stale_annotation
from onnxfix._passes.sizes.signs.sign import Sign
from onnxfix._results import Finding
from onnxfix._shapes import baked_axes, related_axes, traced
from onnxfix._shapes.guesses import Choices, Guess
from onnxfix._shapes.request import Request
from onnxfix._sizes.algebra import Size
from onnxfix._sizes.limits import holds, pinned
from onnxfix._sizes.solver import Condition
from onnxfix._verify import non_finite, observed_shapes
from onnxfix._verify.feeds import STYLES
from onnxfix._verify.job import Job
from onnxfix._verify.runtime import RunError

# Sizes for axes whose traced size is unknown. The first are unlike those that layers have. The
# others suit models with a short table, or a limit that cannot be derived, such as a square image.
SIZE_HINTS = ((67, 71, 79, 83, 89, 97), (11, 13, 17, 19), (64,), (224,), (1024,))
BATCH_HINT = 5
# What was mended in the file by a reading of it, where nothing could be run to compare.
ASSUMING = (mending.LOST_TARGET, mending.REDEFINED, opset_imports.CODE)


@dataclass(frozen=True)
class Survey:
    """What a literal reading of the model shows."""

    request: Request  # with the sizes at which the model runs, and its baked axes marked
    findings: tuple[Finding, ...] = ()
    alternative_sizes: tuple[Mapping[str, int], ...] = ()  # other traced sizes that fit as well
    guesses: tuple[Guess, ...] = ()
    disputed: frozenset[str] = frozenset()  # outputs whose declared shape may outrank the graph
    # The attempts to free axes that were refused. Each further way to batch would repeat them.
    refusals: list[tuple[object, RefusalError]] = field(default_factory=list)


class UnknownTraceError(RefusalError):
    """No traced sizes fit the file, or several do."""

    def __init__(self, node: str | None, message: str, advice: str) -> None:
        super().__init__([Finding("unknown-trace", node, "refused", message, advice=advice)])


def establish(loop: PassLoop) -> Survey:
    """Bring the model of `loop` to where it runs, and start the checks."""
    request = loop.goal.request
    declared = with_size_hints(request, SIZE_HINTS[0]).as_declared()
    loop.run(Stage.OPEN, declared)
    loop.edited = False  # a model that needs nothing else keeps its functions
    loop.findings += (mended := loop.job.runner.document.mended)
    loop.uncompared += [finding.code for finding in mended if finding.code in ASSUMING]
    if caller_passes := caller_rules.passes(loop.goal.options.rules):
        # The rules may be what makes the model run, so they see its operators as the file has them.
        if not loop.plan(PASSES[Stage.SCHEMAS], declared).findings:
            _check_if_it_runs(loop, request, declared)
        for one in caller_passes:
            loop.apply([one], declared)
        loop.run(Stage.OPEN, declared)  # a rule may have made functions
        loop.baseline = None
    loop.run(Stage.SCHEMAS, declared)
    observed_shapes.overrule_rules(loop.job, loop.model, declared)
    loop.run(Stage.VALIDITY, declared)
    loop.run(Stage.RUNTIME, declared)
    found = _start_checks(loop, request)
    _make_it_finite(loop, found.request)
    loop.findings += found.findings
    loop.guesses += found.guesses
    return found


def _check_if_it_runs(loop: PassLoop, request: Request, declared: Request) -> None:
    """Start the checks for a caller's rules, at a second size too, or leave the loop as it is."""
    observed_shapes.overrule_rules(loop.job, loop.model, declared)
    with loop.trial():
        loop.run(Stage.VALIDITY, declared)
        annotated, working = loop.model, _start_checks(loop, request).request.as_declared()
        loop.model = annotated
        if loop.baseline is not None and working.axes:
            sizes = {n: a.size * (1 if a.baked else 2) for n, a in working.independent.items()}
            loop.baseline = loop.baseline.also_at(loop.job, sizes)


def _make_it_finite(loop: PassLoop, request: Request) -> None:
    """Write the stable twins, and hold the later passes to the model that has them."""
    job, before = loop.job, loop.model
    if loop.baseline is None or job.sampler is None:
        return
    loop.run(Stage.NUMBERS, request.as_declared(), partial(non_finite.check_twin, job, request))
    if loop.model is not before:
        job.sampler = replace(job.sampler, style=STYLES[0])  # another may have hidden the NaN
        loop.start_checks(request, "the model with its stable forms")


def _start_checks(loop: PassLoop, request: Request) -> Survey:
    """Survey the model and run it. Where its sizes are guesses, a failure is tried at others."""
    guessed = any(not a.traced for name, a in request.axes.items() if name != request.batch)
    refusals = []
    for size_hints in SIZE_HINTS if guessed else SIZE_HINTS[:1]:
        findings: tuple[Finding, ...] = ()
        try:
            found = _survey(loop, with_size_hints(request, size_hints))
            findings = found.findings
            loop.start_checks(found.request)
            return found
        except RefusalError as refusal:
            refusals.append(RefusalError([*refusal.findings, *findings], refusal.passes))
            failed = isinstance(refusal.__cause__, RunError) and refusal.__cause__.kind == "run"
            if not failed and not isinstance(refusal, UnknownTraceError):
                break
    raise refusals[0]


def with_size_hints(request: Request, size_hints: Sequence[int]) -> Request:
    sizes = dict(zip(request.axes, itertools.cycle(size_hints)))
    return request.with_axes(size_hint=sizes | {n: BATCH_HINT for n in [request.batch] if n})


def _survey(loop: PassLoop, request: Request) -> Survey:
    job, model = loop.job, loop.model
    job.progress("reading the graph")
    request = _tie(job, model, _without_forced_pins(job, model, request))
    found = _recover(job, model, request)
    if fixed_size.mismatches(job.analyse(model, found.request.as_declared())):
        observed_shapes.overrule_rules(job, model, found.request.as_declared())
    found = _with_signs(loop, request, found)
    analysis = job.analyse(model, found.request.as_declared())
    findings = [*found.findings, *stale_annotation.find(analysis, found.disputed)]
    if mismatches := fixed_size.mismatches(analysis, tried=job.options.verify):
        raise RefusalError([*mismatches, *findings])
    # A declared axis that works counts as traced at the size that it is to be pinned to.
    pins = {n: a.pin for n, a in found.request.axes.items() if a.pin and not a.needs_work}
    return replace(found, request=found.request.with_axes(size_hint=pins), findings=tuple(findings))


def _with_signs(loop: PassLoop, request: Request, found: Survey) -> Survey:
    """Survey again if an axis that runs at any size shows a sign of its traced one."""
    job, options, declared = loop.job, loop.goal.options, found.request.as_declared()
    if not declared.independent:
        return found
    choices, named = Choices(options.assume), batch_is_named(request, options)
    taken, suspects = hidden_trace.read(job.analyse(loop.model, declared), declared, choices, named)
    found = _recover(job, loop.model, request, taken) if taken else found
    disputed = frozenset(sign.output for sign in (*taken, *suspects) if sign.output)
    findings, guesses = tuple(choices.findings.values()), tuple(choices.guesses.values())
    return replace(found, findings=findings, guesses=guesses, disputed=disputed)


def _without_forced_pins(job: Job, model: ir.Model, request: Request) -> Request:
    """A declared axis that is pinned to the size which the graph needs anyway is just a number.

    So is a height of 48 for a model that takes 33 to 80, and so are the channels that add up to
    what a layer takes. `h*w == 384` forces neither axis.
    """
    axes = {n: a for n, a in request.axes.items() if a.declared and a.traced in (None, a.pin)}
    if not (pins := {name: axis.pin for name, axis in axes.items() if axis.pin}):
        return request
    analysis = job.analyse(model, request.as_declared())
    at = {s: pins[name] for name, s in analysis.reading.binding.symbols.items() if name in pins}
    own = [c for c in analysis.solver.conditions() if c.equal and set(c.gap.symbols) <= set(at)]
    forced = {
        symbol.name: at[symbol]
        for c in own
        if pinned(c) and (len(c.gap.symbols) == 1 or _adds_channels(c))
        for symbol in c.gap.symbols
    }
    return request.fixing(forced) if holds(own, at) else request


def _adds_channels(condition: Condition) -> bool:
    is_sum = all(len(m) < 2 and {*m} <= {*condition.gap.symbols} for m, _ in condition.gap.terms)
    return is_sum and condition.node.op_type in LAYERS


def _tie(job: Job, model: ir.Model, request: Request) -> Request:
    """Find the declared axes that must follow from others, as a mask's length does."""
    while sum(axis.declared for axis in request.independent.values()) > 1:
        found = next(related_axes.ties(job.analyse(model, request.as_declared())), None)
        if found is None:
            break
        symbol, size = found
        if symbol.name == request.batch and size.symbol:
            symbol, size = size.symbol, Size.of(symbol)
        request = request.with_axes(follows={symbol.name: size})
    return request


def _recover(job: Job, model: ir.Model, request: Request, signs: Sequence[Sign] = ()) -> Survey:
    if not request.as_declared().independent:
        return Survey(request)
    analysis = job.analyse(model, request.as_declared())
    binding = analysis.reading.binding
    equations = [replace(sign, size=binding.rebound(sign.size)).equation for sign in signs]
    pins = baked_axes.pins_of(analysis, equations)
    best, *alternatives = baked_axes.traced_sizes(analysis, equations)
    known = {s: s.traced for s in binding.symbols.values() if s.recorded} | best
    for condition, symbols in pins.items():
        if not set(symbols) <= set(known) or not holds([condition], known):
            message = f"{condition.node.op_type} needs {condition}, and no sizes satisfy every node"
            advice = "if the model does run at some size, give it with --traced NAME=N"
            if given := [s.name for s in symbols if s.name in job.options.traced]:
                message = f"{condition.node.op_type} needs {condition}, which --traced contradicts"
                flag = pasteable(traced={given[0]: job.options.traced[given[0]]})
                advice = f"correct {flag}, or leave it out"
            raise UnknownTraceError(label(condition.node), message, advice)
    ranges = {
        s: job.options.ranges[n] for n, s in binding.symbols.items() if n in job.options.ranges
    }
    required = {
        s: min(max(s.traced, low), high or max(s.traced, low)) for s, (low, high) in ranges.items()
    }
    sizes = traced.size_hints(
        list(binding.symbols.values()), analysis.solver.conditions(), known, required
    )
    request = request.with_axes(
        maybe_traced={s.name: frozenset(row[s] for row in alternatives) for s in best},
        traced={s.name: n for s, n in best.items()},
        size_hint={s.name: n for s, n in sizes.items()},
    )
    baked = {s.name for symbols in pins.values() for s in symbols} | {s.name for s in best}
    baked |= set(job.options.traced) - {request.batch}
    others = tuple(
        {s.name: n for s, n in row.items()}
        for row in baked_axes.distinct(analysis, best, alternatives)
    )
    return Survey(
        request.with_axes(baked={n: True for n in request.axes if n in baked}), (), others
    )
