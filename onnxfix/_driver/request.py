"""Read what is asked for: from the file's declared shapes, and from the options."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxfix._driver.layouts import is_lone_image
from onnxfix._errors import InputError
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._options import DimSpec, Multiple, Options, ShapeSpec, parse_dim, unknown
from onnxfix._results import Dims, listed
from onnxfix._shapes.request import FreeAxis, Request, Term
from onnxfix._sizes.algebra import Kind, Size, Symbol

ANONYMOUS = (None, "", "?", "None", "-1", "*")


def read_request(model: ir.Model, options: Options) -> Request:
    values = {value.name or "": value for value in real_inputs(model)}
    results = {v.name or "": v for v in model.graph.outputs if v.name not in values}
    _check_names(model, options.shapes, [*values, *results])
    axes: dict[str, FreeAxis] = {}
    inputs = {name: _input(axes, value, options.shapes.get(name)) for name, value in values.items()}
    spelt = _meanings(values, inputs, axes)
    outputs = {
        name: _output(name, dims_of(value), options.shapes.get(name), spelt, axes)
        for name, value in results.items()
    }
    request = Request(inputs, axes, None, outputs, frozenset(options.shapes).intersection(results))
    request = _with_sums(_with_traced(request, options), options)
    images = {name for name, value in values.items() if is_lone_image(value)}
    return replace(request, batch=_batch(request, options.batch, images))


def _check_names(model: ir.Model, asked: Collection[str], known: Collection[str]) -> None:
    for name in asked:
        if name not in known and name in model.graph.initializers:
            raise InputError(f"{name!r} has a stored value, so its shape cannot be changed")
        if name not in known:
            raise InputError(unknown("input or output", name, known))


def _input(
    axes: dict[str, FreeAxis], value: ir.Value, spec: ShapeSpec | None
) -> tuple[Term, ...] | None:
    """Return what an input is to take, or None if its rank is unknown. It adds to `axes`."""
    name, have = value.name or "", dims_of(value)
    wanted = dims_by_position(name, have, {} if spec is None else spec)
    if have is None and spec is None:
        return None
    if have is None:
        have = tuple(None if isinstance(t, Multiple) else t for t in wanted.values())
    terms: list[Term] = []
    for position, dim in enumerate(have):
        terms.append(_term(axes, terms, name, dim, wanted.get(position)))
    return tuple(terms)


def _meanings(
    values: Mapping[str, ir.Value],
    inputs: Mapping[str, tuple[Term, ...] | None],
    axes: Collection[str],
) -> dict[str, Multiple]:
    """Return the axis that each name in the file's inputs has become."""
    spelt = {
        dim: term
        for name, value in values.items()
        for dim, term in zip(dims_of(value) or (), inputs[name] or (), strict=False)
        if isinstance(dim, str) and dim not in ANONYMOUS and isinstance(term, Multiple)
    }
    # Where `--shape` took a name for two axes apart, an output means the one that kept it.
    return spelt | {name: Multiple(name) for name in axes if name in spelt}


def _output(
    name: str,
    have: Dims | None,
    spec: ShapeSpec | None,
    spelt: Mapping[str, Multiple],
    axes: Collection[str],
) -> tuple[Term | None, ...]:
    """What an output is said to be. A number in the file counts for nothing, as it may be stale."""
    if spec is None:
        return tuple(spelt.get(dim) if isinstance(dim, str) else None for dim in have or ())
    wanted = dims_by_position(name, have, spec)
    for term in wanted.values():
        if isinstance(term, int) or term.name in axes:
            continue
        if difflib.get_close_matches(term.name, axes, cutoff=0.8):  # any other name is a new one
            raise InputError(f"the shape of {name!r}: {unknown('free axis', term.name, axes)}")
    return tuple(map(wanted.get, range(len(wanted if have is None else have))))


def dims_by_position(name: str, have: Dims | None, spec: ShapeSpec) -> dict[int, Term]:
    return {axis: parse_dim(dim) for axis, dim in specs_by_position(name, have, spec).items()}


def specs_by_position(name: str, have: Dims | None, spec: ShapeSpec) -> dict[int, DimSpec]:
    if isinstance(spec, Mapping):
        rank = len(have or ())
        for position in spec:
            if not isinstance(position, int) or not -rank <= position < rank:
                raise InputError(f"{name!r} has {rank} axes, so it has no axis {position!r}")
        return {position % rank: dim for position, dim in spec.items()}
    if isinstance(spec, str) or not isinstance(spec, Collection):
        raise InputError(f"the shape of {name!r} must be a list of dims, or a dict by axis")
    if have is not None and len(spec) != len(have):
        shown = listed("?" if dim is None else dim for dim in have)
        raise InputError(f"{name!r} is {shown}: it takes {len(have)} dims, not {len(spec)}")
    return dict(enumerate(spec))


def _declared(dim: str | None, fallback: str) -> Multiple:
    if dim is None or dim in ANONYMOUS:
        return Multiple(fallback)
    try:
        parsed = parse_dim(dim)
    except InputError:
        return Multiple(dim)
    return parsed if isinstance(parsed, Multiple) and str(parsed) == dim else Multiple(dim)


def _term(
    axes: dict[str, FreeAxis],
    earlier: list[Term],
    name: str,
    have: int | str | None,
    want: Term | None,
) -> Term:
    """One dim of the request, from what the file says and what was asked. It adds to `axes`."""
    spot, place = f"{name}[{len(earlier)}]", f"{name}_{len(earlier)}"
    if isinstance(have, int):
        if want is None or want == have:
            return have
        if isinstance(want, int):  # inputs that are re-fixed alike share an axis
            new = FreeAxis(False, have, want)
            alike = (n for n, axis in axes.items() if axis == new and Multiple(n) not in earlier)
            term = Multiple(next(alike, spot))
        elif have % want.factor or not have:
            raise InputError(f"{want} cannot stand for a size of {have}, which {spot} has")
        else:
            term, new = want, FreeAxis(False, have // want.factor)
    else:
        term = want if isinstance(want, Multiple) else _declared(have, place)
        if isinstance(want, int) and want % term.factor:
            raise InputError(f"{spot} is declared as {term}, so it cannot be {want}")
        new = FreeAxis(True, pin=want // term.factor if isinstance(want, int) else None)
    old = axes.get(term.name, new)
    for a, b in ((old.traced, new.traced), (old.pin, new.pin)):
        if a and b and a != b:
            raise InputError(f"{term.name!r} stands for two sizes, {a} and {b}; use two names")
    axes[term.name] = FreeAxis(
        old.declared and new.declared, old.traced or new.traced, old.pin or new.pin
    )
    return term


def _with_traced(request: Request, options: Options) -> Request:
    for name in (*options.traced, *options.ranges):
        if name not in request.axes and (name != "batch" or request.axes or name in options.traced):
            raise InputError(unknown("free axis", name, request.axes))
    for name, size in options.traced.items():
        if request.axes[name].traced not in (None, size):
            raise InputError(
                f"the file shows that {name!r} was traced at {request.axes[name].traced}"
            )
    return request.with_axes(traced=options.traced)


def _with_sums(request: Request, options: Options) -> Request:
    """An axis that `--shape` calls `past+1` follows from `past`."""
    specs = (s.values() if isinstance(s, Mapping) else s for s in options.shapes.values())
    asked = {str(parse_dim(dim)) for spec in specs for dim in spec}
    symbols = {n: Symbol(n, Kind.FREE, axis.size) for n, axis in request.axes.items()}
    follows = {}
    sums = {name: name for name in asked if "+" in name} | dict(options.follows)
    for name in (name for name in request.axes if name in sums):
        terms, total = [parse_dim(term) for term in sums[name].split("+")], Size.of(0)
        for term in terms:
            if isinstance(term, Multiple) and term.name not in symbols:
                raise InputError(f"{name}: {unknown('free axis', term.name, request.axes)}")
            total += term if isinstance(term, int) else Size.of(symbols[term.name]) * term.factor
        traced = request.axes[name].traced
        if traced and all(s.traced for s in total.symbols) and traced != total.traced:
            raise InputError(f"{name} is {total.traced} in this file, and that axis has {traced}")
        follows[name] = total
    return request.with_axes(follows=follows)


def _batch(request: Request, given: str | None, images: Collection[str]) -> str | None:
    if given is not None:
        if given != "none" and given not in request.axes and (given != "batch" or request.axes):
            raise InputError(unknown("free axis", given, request.axes))
        return given if given in request.axes else None
    leading = [terms[0] for name, terms in request.inputs.items() if terms and name not in images]
    names = [name for name in request.independent if "batch" in name.lower()]
    names += [term.name for term in leading if isinstance(term, Multiple) and term.factor == 1]
    names += [name for name, axis in request.axes.items() if axis.pin and axis.traced == 1]
    return next((name for name in names if name in request.independent), None)


def batch_is_named(request: Request, options: Options) -> bool:
    """Whether the batch is called so, and was not only taken for it by its position."""
    return bool(options.batch) or "batch" in (request.batch or "").lower()
