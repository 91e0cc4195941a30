"""What a user gives onnxfix with a traced program, and the sizes that they then expect to work."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from . import runtime
from .dims import BATCH, Sizes
from .export import build, trace
from .graph import largest
from .program import Program


@dataclass(frozen=True)
class Ask:
    model: onnx.ModelProto
    options: dict[str, Any]
    sizes: list[Sizes]
    # Whether a size is among those asked for. Others are not judged.
    covers: Callable[[Sizes], bool] = lambda sizes: True


def name_of(program: Program, mode: str) -> str:
    return program.ask if mode == "all" else "nothing"


def make(program: Program, model: onnx.ModelProto, mode: str) -> Ask:
    traced, ask = program.traced, name_of(program, mode)
    free = [BATCH] if mode == "batch" else list(traced)
    lengths = [name for name in free if name != BATCH]
    others = program.other_sizes(free)
    moved = [sizes for sizes in others if all(sizes[n] != traced[n] for n in lengths)]
    new = random.Random(len(program.graph.nodes)).choice(moved or [traced])
    options: dict[str, Any] = {"shapes": _shapes(program, {n: n for n in free}), "batch": BATCH}
    sizes = [traced, *others]
    if mode == "exports":
        options["also"] = [trace(program, at)[0] for at in _further_exports(program)]
    if ask.startswith("reference"):
        options["reference"] = lambda feed: _answer(program, feed)
    if ask == "reference and range":
        options["ranges"] = {n: (min(s[n] for s in sizes), largest(n, traced[n])) for n in lengths}
    elif ask == "range up to the trace":
        options["ranges"] = {name: (min(s[name] for s in sizes), traced[name]) for name in lengths}
        return Ask(model, options, sizes, lambda s: all(s[n] <= traced[n] for n in lengths))
    elif ask == "fixed size":
        options["shapes"] = _shapes(program, {**new, BATCH: BATCH})
        fixed = [{**new, BATCH: rows} for rows in dict.fromkeys((traced[BATCH], 5, 1))]
        return Ask(model, options, fixed, lambda s: all(s[n] == new[n] for n in lengths))
    elif ask.startswith("answer"):
        feed = program.feed(traced if ask == "answer at the traced size" else new, seed=1)
        options |= {"inputs": feed, "expect": _answer(program, feed)}
    if ask == "answer at the traced size":  # in a file that does not say what that size was
        model = _relabelled(model, options.pop("shapes"))
    return Ask(model, options, sizes)


def _further_exports(program: Program) -> list[Sizes]:
    """Two more sizes, drawn with no regard to those that judge. Each length is new in each.

    The batch stays as traced in half of the programs, as it does in a model zoo.
    """
    rng, found = random.Random(len(program.graph.nodes) + 1), [program.traced]
    names = [name for name in program.traced if name != BATCH or rng.random() < 0.5]
    for _ in range(2):
        sizes = dict(program.traced)
        for name in names:
            every = range(2, largest(name, program.traced[name]) + 1)
            taken = [n for n in every if program.runs_at({**sizes, name: n})]
            new = [n for n in taken if all(n != other[name] for other in found)]
            sizes[name] = rng.choice(new or [sizes[name]])
        found += [sizes] * (sizes not in found)
    return found[1:]


def _shapes(program: Program, dims: dict[str, Any]) -> dict[str, list[int | str]]:
    return {
        x.tensor.name: [dims.get(str(d), d.at(program.traced)) for d in x.tensor.dims]
        for x in program.graph.inputs
    }


def _answer(program: Program, feed: dict[str, np.ndarray]) -> runtime.Arrays:
    """What the program itself gives. Like a module, it raises at sizes that it does not take."""
    sizes = dict(program.traced)
    for x in program.graph.inputs:
        named = zip(map(str, x.tensor.dims), feed[x.tensor.name].shape, strict=True)
        sizes |= {name: size for name, size in named if name in sizes}
    if not program.runs_at(sizes):
        raise ValueError(f"the program does not take {sizes}")
    return runtime.run(build(program, sizes), feed)


def _relabelled(model: onnx.ModelProto, shapes: dict[str, list[int | str]]) -> onnx.ModelProto:
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    del copy.graph.value_info[:]
    for value in copy.graph.input:
        for dim, name in zip(
            value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False
        ):
            if isinstance(name, str):
                dim.dim_param = name
    for dim in (dim for value in copy.graph.output for dim in value.type.tensor_type.shape.dim):
        dim.Clear()
    return copy
