"""Complete and check a `dynamic_shapes` specification."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from onnxfix._errors import InputError
from onnxfix._options import unknown
from onnxfix.torch._arguments import Arguments, bind, signature
from onnxfix.torch._rules import DimRule, Place, check_example, is_dim, rule_of

logger = logging.getLogger("onnxfix")


def dynamic_shapes(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    spec: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return `spec` as `torch.export.export` wants it, with an entry for every argument.

    Args:
        module: The module to export.
        args: Its example arguments.
        spec: A `dynamic_shapes` that may leave out whatever is static, at any depth.
        kwargs: Its example keyword arguments.

    Raises:
        InputError: `spec` does not fit the arguments, or the example breaks it.
    """
    arguments = Arguments.of((args,) if isinstance(args, torch.Tensor) else args, kwargs)
    read = Spec.read(module, arguments, spec)
    for leaf, axis in read.rules:
        if arguments.leaves[leaf].shape[axis] == 1:
            message = "axis %d of %s is 1 in the example, which torch.export freezes; make it 2"
            logger.warning(message, axis, read.labels[leaf])
    return read.tree(lambda dim, size: Dim.DYNAMIC if isinstance(dim, str) else usable(dim, size))


def usable(dim: Any, size: int) -> Any:
    """`dim`, or its range alone where the example puts its root at 1, which torch would freeze."""
    rule = rule_of(dim)
    if rule is None or not isinstance(dim, Dim) or size == 1 or rule.root(size) > 1:
        return dim
    high = None if rule.high is None else rule.size(rule.high)
    return Dim.DYNAMIC(min=rule.nearest(1), max=high)


@dataclass(frozen=True)
class _Leaf:
    """Stands for a leaf of the arguments, to learn which parameter it is bound to."""

    position: int


@dataclass(frozen=True)
class Spec:
    """A specification, as one entry for each leaf of the arguments."""

    arguments: Arguments
    outline: dict[str, Any]  # the arguments by name, with a `_Leaf` for each leaf
    entries: dict[int, Any]  # the dims of a tensor by axis, or the dim of an int
    labels: dict[int, str]

    @classmethod
    def read(cls, module: Any, arguments: Arguments, given: Any) -> Spec:
        args, kwargs = _outline(arguments)
        spec = cls(arguments, bind(module, args, kwargs), {}, {})
        if hasattr(given, "dynamic_shapes"):  # ShapesCollection, AdditionalInputs
            given = given.dynamic_shapes(module, *arguments.tree.unflatten(arguments.leaves))
        if isinstance(given, Mapping):
            given = _by_parameter(module, spec.outline, given)
        elif isinstance(given, tuple | list):
            given = _by_position(module, spec.outline, given)
        elif given is not None:
            raise InputError(f"dynamic_shapes must be a dict or a tuple, not {given!r}")
        for name, outline in spec.outline.items():
            spec._walk(outline, (given or {}).get(name), name)
        spec.check()
        return spec

    @property
    def rules(self) -> dict[Place, DimRule]:
        tensors = {leaf: dims for leaf, dims in self.entries.items() if isinstance(dims, dict)}
        found = {(k, a): rule_of(dim) for k, dims in tensors.items() for a, dim in dims.items()}
        return {place: rule for place, rule in found.items() if rule is not None}

    def check(self) -> None:
        shapes = {leaf: tuple(self.arguments.leaves[leaf].shape) for leaf, _ in self.rules}
        check_example(self.rules, shapes, self.labels)

    def tree(self, convert: Callable[[Any, int], Any]) -> dict[str, Any]:
        """The complete specification, with `convert(dim, size)` for each dynamic axis."""

        def entry(leaf: _Leaf) -> Any:
            dims, value = self.entries.get(leaf.position), self.arguments.leaves[leaf.position]
            if not isinstance(dims, dict):
                return dims
            pairs = ((a, convert(d, value.shape[a])) for a, d in dims.items() if rule_of(d))
            return {axis: dim for axis, dim in pairs if dim is not None} or None

        return pytree.tree_map(entry, self.outline)

    def _walk(self, outline: Any, given: Any, label: str) -> None:
        if isinstance(outline, _Leaf):
            self.labels[outline.position] = label
            if given is not None:
                value = self.arguments.leaves[outline.position]
                self.entries[outline.position] = entry_for(value, given, label)
            return
        keys = list(outline) if isinstance(outline, Mapping) else list(range(len(outline)))
        if isinstance(given, tuple | list) and len(given) <= len(keys):
            given = dict(zip(keys, given, strict=False))
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f"{label} holds {len(keys)} items, which {given!r} does not describe")
        for key in given or ():
            if key not in keys:
                raise InputError(f"{label}: {unknown('item', str(key), map(str, keys))}")
        for key in keys:
            self._walk(outline[key], (given or {}).get(key), f"{label}[{key!r}]")


def _outline(arguments: Arguments) -> Any:
    """The arguments with `_Leaf`s. A registered class becomes a list, as torch.export has it."""
    positions = iter(range(len(arguments.leaves)))

    def build(tree: pytree.TreeSpec) -> Any:
        if tree.is_leaf():
            return _Leaf(next(positions))
        specs = tree.children() if hasattr(tree, "children") else tree.children_specs  # torch 2.9
        children = list(map(build, specs))
        if tree.type not in pytree.BUILTIN_TYPES:
            return children
        return pytree.SUPPORTED_NODES[tree.type].unflatten_fn(children, tree.context)

    return build(arguments.tree)


def _starred(module: Any, kind: object) -> str | None:
    parameters = (signature(module) or inspect.Signature()).parameters
    return next((name for name, p in parameters.items() if p.kind is kind), None)


def _by_parameter(module: Any, outline: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Entries for what `**kwargs` takes may be given under their own names."""
    rest = _starred(module, inspect.Parameter.VAR_KEYWORD) or ""
    extra = outline.get(rest, {})
    for name, entry in given.items():
        if name not in outline and name not in extra and entry is not None:
            raise InputError(f"dynamic_shapes: {unknown('argument', name, [*outline, *extra])}")
    return {rest: {name: given[name] for name in extra if name in given}, **given}


def _by_position(module: Any, outline: dict[str, Any], given: Sequence[Any]) -> dict[str, Any]:
    """Entries for what `*args` takes may be given one by one."""
    names, rest = list(outline), _starred(module, inspect.Parameter.VAR_POSITIONAL)
    if len(given) > len(names) and rest in names:
        start, extra = names.index(rest), len(given) - len(names) + 1
        given = [*given[:start], given[start : start + extra], *given[start + extra :]]
    if len(given) > len(names):
        raise InputError(f"dynamic_shapes has {len(given)} entries, for the arguments {names}")
    return dict(zip(names, given, strict=False))


def entry_for(value: Any, given: Any, label: str) -> Any:
    """The dims of a tensor by axis, or the dim of an int."""
    if not isinstance(value, torch.Tensor):
        if type(value) is int and isinstance(given, type(Dim.AUTO)):
            return given
        if isinstance(given, Mapping | tuple | list) and not given:
            return None
        hint = "; only Dim.DYNAMIC or Dim.AUTO frees an int" if type(value) is int else ""
        raise InputError(f"{label} is {value!r}, which has no axes for {given!r}{hint}")
    shape = tuple(value.shape)
    if isinstance(given, tuple | list) and len(given) == len(shape):
        given = dict(enumerate(given))
    if not isinstance(given, Mapping):
        forms = f"a dict by axis, or {len(shape)} dims"
        raise InputError(f"{label} has shape {shape}, so it takes {forms}, not {given!r}")
    for axis, dim in given.items():
        if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
            raise InputError(f"{label} has shape {shape}, so it has no axis {axis!r}")
        if not is_dim(dim):
            raise InputError(f"axis {axis} of {label}: {dim!r} is not a Dim, a name or a size")
        if isinstance(dim, int) and dim != shape[axis]:
            raise InputError(f"axis {axis} of {label} is {shape[axis]} but must be {dim}")
    return {axis % len(shape): dim for axis, dim in given.items()}
