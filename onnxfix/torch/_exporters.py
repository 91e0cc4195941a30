"""Call either of torch's exporters, as often as needed, without touching the destination."""

from __future__ import annotations

import contextlib
import copy
import itertools
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.export import Dim
from torch.onnx import ONNXProgram
from torch.utils import _pytree as pytree

from onnxfix._errors import InputError
from onnxfix._graphs import real_inputs
from onnxfix._options import unknown
from onnxfix._passes.validity import opset
from onnxfix._results import Finding
from onnxfix.torch._arguments import Arguments, positional, split
from onnxfix.torch._istft import RealInverse
from onnxfix.torch._program import inputs_of
from onnxfix.torch._reference import Inputs, Reference
from onnxfix.torch._rules import DimRule, Place, check_example, rule_of
from onnxfix.torch._spec import Spec, entry_for, usable
from onnxfix.torch._spectrum import RealSpectra, Watch
from onnxfix.torch._state import Snapshot
from onnxfix.torch._terminal import held_back

logger = logging.getLogger("onnxfix")
# Options that print or write files. They apply to the first export only.
SILENT = dict.fromkeys(("verbose", "report", "verify", "profile", "dump_exported_program"), False)
# What torch.export is told of a dynamic axis. Each is tried if the one before fails.
DEMANDS = {"as asked": usable, "with Dim.AUTO": lambda *_: Dim.AUTO, "statically": lambda *_: None}
_serial = itertools.count()
# The function that the hook stands in for. Others may have wrapped the stand-in since.
replaced: ContextVar[Callable[..., Any] | None] = ContextVar("replaced", default=None)


def torch_export(*args: Any, **options: Any) -> Any:
    return (replaced.get() or torch.onnx.export)(*args, **options)


@dataclass(frozen=True)
class Draft:
    """What an exporter made of one example."""

    model: ir.Model
    arguments: Arguments
    inputs: Inputs
    program: ONNXProgram | None = None
    notes: tuple[Finding, ...] = ()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter has given its warnings once."""
    with warnings.catch_warnings(), held_back(shown=False):
        warnings.simplefilter("ignore")
        yield


def first_line(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    line = re.sub(r":\s*\n[-\s]*", ": ", str(error).strip()).partition("\n")[0].partition("  [")[0]
    return line[:200] or type(error).__name__


@dataclass
class ScriptExporter:
    """`dynamo=False`."""

    module: Any
    example: Arguments
    options: Mapping[str, Any]
    snapshot: Snapshot
    folder: Path
    has_spectrum: bool = False

    def first(self) -> Draft:
        with Watch() as watch:
            Reference(self.module, self.snapshot, training=False).answer(self.example)
        self.has_spectrum = watch.seen
        with held_back(shown=True):
            return self._draft(self.example, self.options)

    def again(self, arguments: Arguments, unfolded: bool = False) -> Draft:
        """With `unfolded`, a slice of a weight stays a Slice, whose bounds can be read."""
        folding = {"do_constant_folding": False} if unfolded else {}
        with quietly():
            return self._draft(arguments, {**self.options, **SILENT, **folding})

    def read(self, example: Any) -> Arguments:
        return Arguments.of(
            positional(self.module, *split(self.module, example, None, False)), None
        )

    def rules(self, draft: Draft) -> dict[Place, DimRule]:
        rules: dict[Place, DimRule] = {}
        for name, axes in (self.options.get("dynamic_axes") or {}).items():
            leaf = draft.inputs.get(name)
            if leaf is not None and isinstance(value := self.example.leaves[leaf], torch.Tensor):
                dims = entry_for(value, _by_axis(axes), name)
                rules |= {(leaf, a): rule for a, dim in dims.items() if (rule := rule_of(dim))}
        shapes = {leaf: tuple(self.example.leaves[leaf].shape) for leaf, _ in rules}
        check_example(rules, shapes, {leaf: name for name, leaf in draft.inputs.items()})
        return rules

    def _draft(self, arguments: Arguments, options: Mapping[str, Any]) -> Draft:
        model = self._export(arguments, options)
        traced = torch.Tensor | int | float
        leaves = [k for k, leaf in enumerate(arguments.leaves) if isinstance(leaf, traced)]
        names = [value.name or "" for value in real_inputs(model)]
        labels, kept = list(options.get("input_names") or ())[: len(leaves)], names
        if len(names) == len(leaves):
            labels = names
        elif not set(names) <= set(labels):  # unused inputs are gone, and names tell which
            labels += [f"onnxfix_input_{k}" for k in range(len(labels), len(leaves))]
            with quietly():
                named = self._export(arguments, {**options, **SILENT, "input_names": labels})
            kept = [value.name or "" for value in real_inputs(named)]
        if len(kept) != len(names) or not set(kept) <= set(labels):
            raise InputError(f"the model's inputs {names} cannot be matched with the example")
        inputs = {name: leaves[labels.index(k)] for name, k in zip(names, kept, strict=True)}
        return Draft(model, arguments, inputs)

    def _export(self, arguments: Arguments, options: Mapping[str, Any]) -> ir.Model:
        # A model above 2 GiB leaves a file for each weight beside it.
        path = self.folder / str(next(_serial)) / "model.onnx"
        path.parent.mkdir()
        options = {**options, "dynamic_axes": copy.deepcopy(options.get("dynamic_axes"))}
        if not options.get("export_params", True):  # the checks need them; saving drops them
            options |= {"export_params": True, "keep_initializers_as_inputs": True}
        with self.snapshot.kept(), RealSpectra() if self.has_spectrum else contextlib.nullcontext():
            torch_export(self.module, arguments.unpack()[0], str(path), kwargs={}, **options)
        return ir.load(path)


@dataclass
class DynamoExporter:
    """`dynamo=True`. An export that dies on its guards is made with fewer demands."""

    module: Any
    example: Arguments
    options: Mapping[str, Any]
    snapshot: Snapshot
    spec: Spec = field(init=False)
    _inverts: bool = False  # whether the module calls `torch.istft`
    _demands: list[str] = field(default_factory=lambda: list(DEMANDS))

    def __post_init__(self) -> None:
        self.spec = Spec.read(self.module, self.example, self.options.get("dynamic_shapes"))
        if self.options.get("dynamic_shapes") is None:
            self._read_axes(self.options.get("dynamic_axes") or {})
        if not self.spec.rules:
            del self._demands[1:]

    def first(self) -> Draft:
        if not isinstance(self.module, torch.jit.ScriptModule):
            with Watch() as watch:
                Reference(self.module, self.snapshot).answer(self.example)
            self._inverts = watch.inverted
        return self._draft(self.example, self.options)

    def again(self, arguments: Arguments, unfolded: bool = False) -> Draft:
        with quietly():
            folding = {"optimize": False} if unfolded else {}
            return self._draft(arguments, {**self.options, **SILENT, **folding})

    def read(self, example: Any) -> Arguments:
        return Arguments.of(*split(self.module, example, None, True))

    def rules(self, draft: Draft) -> dict[Place, DimRule]:
        return self.spec.rules

    def _read_axes(self, axes: Mapping[str, Any]) -> None:
        leaves = self.example.leaves
        tensors = [k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        known = {self.spec.labels[leaf]: leaf for leaf in tensors}
        known |= dict(zip(self.options.get("input_names") or (), tensors, strict=False))
        for name, dims in axes.items():
            if name in known:
                self.spec.entries[known[name]] = entry_for(
                    leaves[known[name]], _by_axis(dims), name
                )
            elif name not in (self.options.get("output_names") or ()):
                logger.warning("dynamic_axes: %s", unknown("input", name, known))
        self.spec.check()

    def _draft(self, arguments: Arguments, options: Mapping[str, Any]) -> Draft:
        errors: list[Exception] = []
        for demand in self._demands:
            try:
                with (
                    held_back(shown=True),
                    RealInverse() if self._inverts else contextlib.nullcontext(),
                ):
                    program = self._export(arguments, demand, options)
                break
            except torch.onnx.OnnxExporterError as error:
                errors.append(error)
                options = {**options, **SILENT}
        else:
            raise errors[0]
        del self._demands[: len(errors)]
        notes = []
        if errors:
            message = f"exported {demand}, as the dynamic export failed: {first_line(errors[0])}"
            notes.append(Finding("export-relaxed", None, "note", message))
        asked, got = options.get("opset_version"), program.model.opset_imports.get("")
        if asked not in (None, got):
            message = f"the exporter cannot write this model in opset {asked}, and can in {got}"
            logger.warning("%s", message)
            notes.append(opset.note(message, asked, got))
        assert program.exported_program is not None
        inputs = inputs_of(program.exported_program, program.model)
        if inputs is None:
            raise InputError("the model's inputs cannot be matched with the example")
        return Draft(program.model, arguments, inputs, program, tuple(notes))

    def _export(self, arguments: Arguments, demand: str, options: Mapping[str, Any]) -> ONNXProgram:
        spec = replace(self.spec, arguments=arguments)
        shapes: Any = spec.tree(DEMANDS[demand])
        if all(dim is None for dim in pytree.tree_leaves(shapes)):
            shapes = None  # torch.export takes no spec at all for a forward with **kwargs
        if not all(isinstance(entry, dict | None) for entry in spec.entries.values()):
            # Beside a dynamic int, the exporter does not read names.
            shapes = pytree.tree_map_only(str, lambda name: Dim.DYNAMIC, shapes)
        args, kwargs = arguments.unpack()
        args += () if kwargs else ({},)  # or a dict at the end would be taken for keywords
        options = {**options, "kwargs": kwargs, "dynamic_shapes": shapes, "dynamic_axes": None}
        with self.snapshot.kept(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(will not be renamed|axis name.*will not be used)")
            program = torch_export(self.module, args, None, **options)
        assert program is not None
        return program


Exporter = ScriptExporter | DynamoExporter


def _by_axis(axes: Any) -> Any:
    """An entry of `dynamic_axes` may list axes without naming them."""
    return dict.fromkeys(axes, Dim.DYNAMIC) if isinstance(axes, list | tuple) else axes or {}
