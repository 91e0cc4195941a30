"""The model's metadata: the entry of onnxfix, and other entries that hold a size."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnxfix._deploy import ultralytics
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._results import Finding, Results
from onnxfix._shapes.request import Request

KEY, VERSION = "onnxfix", 1
LEAST = 8  # smaller numbers are in any text


def record(model: ir.Model, original: ir.Model, report: Results, is_new: bool) -> None:
    """Leave the limits in the model, for whoever gets it without the report.

    What an earlier repair recorded stays where it still holds: the better grade of an axis in a
    model that did not change, and a size that was fixed without being verified.
    """
    axes = report.axes
    tops, old = _recorded_axes(original), _entries(original)
    entries = {
        axis.name: {"name": axis.name, "evidence": axis.evidence}
        | {"verified_up_to": axis.verified_up_to, "limits": dataclasses.asdict(axis.limits)}
        | ({"range": axis.range} if axis.range else {})
        for axis in axes
    }
    for axis in (axis for axis in axes if axis.name in tops and not is_new):
        top = tops[axis.name]
        is_newly_verified = top == 0 and axis.evidence == "verified"
        reaches_further = top is not None and top < (axis.verified_up_to or 0)
        if not (is_newly_verified or reaches_further):
            entries[axis.name] = old[axis.name]
    if all(axis.batch for axis in axes):
        spelt = _dim_names(original)
        fixed = (n for n, top in tops.items() if n not in spelt and (top == 0 or not is_new))
        entries = {name: old[name] for name in fixed} | entries
    joint = {"joint_limits": report.joint_limits} if report.joint_limits else {}
    record = {"version": VERSION, "axes": list(entries.values()), **joint}
    model.metadata_props[KEY] = json.dumps(record)


def _entries(model: ir.Model) -> dict[str, dict[str, Any]]:
    try:
        return {str(a["name"]): a for a in json.loads(model.metadata_props[KEY])["axes"]}
    except (KeyError, TypeError, ValueError):
        return {}


def _dim_names(model: ir.Model) -> set[str]:
    dims = (dim for value in real_inputs(model) for dim in dims_of(value) or ())
    return {str(dim).rpartition("*")[2] for dim in dims}


def _recorded_axes(model: ir.Model) -> dict[str, int | None]:
    """Return how far an earlier repair verified each axis: 0 if not at all, None for no bound."""
    try:
        tops = {
            name: a.get("verified_up_to") if a["evidence"] == "verified" else 0
            for name, a in _entries(model).items()
        }
        return {name: None if top is None else int(top) for name, top in tops.items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def first_unverified(model: ir.Model) -> str | None:
    return next((name for name, top in _recorded_axes(model).items() if top == 0), None)


def vouched(model: ir.Model, request: Request) -> dict[str, int]:
    """Return the axes of `request` for which a model that onnxfix wrote is right only so far."""
    if not (recorded := _recorded_axes(model)):
        return {}
    found = {}
    dims = {value.name: dims_of(value) or () for value in real_inputs(model)}
    spelt = _dim_names(model)
    fixed = [top for name, top in recorded.items() if name not in spelt]
    for name in request.axes:
        places = (dims[value][axis : axis + 1] for value, axis, _ in request.places(name))
        for dim in itertools.chain(*places):
            tops = fixed if isinstance(dim, int) else [recorded.get(str(dim).rpartition("*")[2])]
            if 0 in tops or (tops and tops[0] and not isinstance(dim, int)):
                found[name] = 0 if 0 in tops else tops[0] or 0
    return found


def refresh(original: ir.Model, model: ir.Model) -> Iterator[Finding]:
    """Bring the entries that Ultralytics reads up to date, and note others with an old size."""
    pairs = zip(real_inputs(original), real_inputs(model), strict=False)
    shapes = [(dims_of(old) or (), dims_of(new) or ()) for old, new in pairs]
    entries = model.metadata_props
    known = ultralytics.entries_for(entries, *shapes[0]) if shapes else {}
    for name, text in known.items():
        if text != entries[name]:
            message = f"the entry {name!r} follows the input"
            yield Finding("metadata", None, "note", message, entries[name], text)
            entries[name] = text
    kept = {dim for _, new in shapes for dim in new}
    changes = (pair for old, new in shapes for pair in zip(old, new, strict=False))
    gone = {a for a, b in changes if isinstance(a, int) and isinstance(b, int) and a not in kept}
    for name, text in entries.items():
        numbers = {int(word) for word in re.findall(r"(?<![\w.])\d{1,9}(?![\w.:])", text)}
        stale = [size for size in gone & numbers if size >= LEAST or "batch" in name.lower()]
        if stale and name not in known and not name.startswith(KEY):
            message = f"the entry {name!r} holds {stale[0]}, which was a size of an input"
            yield Finding(
                "metadata", None, "note", message, advice="correct it, if it is that size"
            )
