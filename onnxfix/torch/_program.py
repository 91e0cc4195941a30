"""Repair an `ONNXProgram`, with its own exported module as the reference."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir as ir
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.onnx import ONNXProgram

from onnxfix._driver import repair_in_memory
from onnxfix._graphs import dims_of, real_inputs
from onnxfix._options import Options
from onnxfix._options import Reference as Oracle
from onnxfix._report import Report
from onnxfix._rewrite.edits import Guard
from onnxfix.torch._arguments import Arguments, split
from onnxfix.torch._assumptions import assumed_by, breaking_values
from onnxfix.torch._reference import Inputs, Reference, feed_of, filled
from onnxfix.torch._state import Snapshot

logger = logging.getLogger("onnxfix")


def repair_program(
    program: ONNXProgram, options: Mapping[str, Any], examples: Sequence[Any] = ()
) -> tuple[ONNXProgram, Report]:
    """A repaired copy of `program`, and the report."""
    keywords: Any = dict(options)
    exported, is_own = program.exported_program, keywords.get("reference") is None
    if is_own and keywords.get("verify", True):
        keywords["reference"] = _own_reference(program)
    if examples and exported and (inputs := inputs_of(exported, program.model)):
        given = (
            Arguments.of(*split(exported.module(), example, None, True)) for example in examples
        )
        keywords["inputs"] = [feed_of(arguments, inputs, program.model) for arguments in given]
    checked = Options.of(keywords)
    if is_own:
        checked = replace(checked, sets_noise=checked.expect is None, guards=_guards(program))
    model, report = repair_in_memory(program.model, checked)
    return ONNXProgram(model, program.exported_program), report


def _guards(program: ONNXProgram) -> list[Guard]:
    """With no module to try, the model stops where the program does, but for its tiniest sizes."""
    exported = program.exported_program
    if exported is None or (inputs := inputs_of(exported, program.model)) is None:
        return []
    names = {value.name or "": dims_of(value) for value in program.model.graph.inputs}
    return [
        guard
        for guard in assumed_by(exported, inputs, names)
        if guard.left.symbol or any(value > s.traced for s, value in breaking_values(guard))
    ]


def inputs_of(exported: ExportedProgram, model: ir.Model) -> Inputs | None:
    """None if the model's inputs are no longer those of the program."""
    arguments = enumerate(_user_inputs(exported))
    leaves = [k for k, argument in arguments if not isinstance(argument, ConstantArgument)]
    names = [value.name or "" for value in real_inputs(model)]
    return dict(zip(names, leaves, strict=True)) if len(names) == len(leaves) else None


def _user_inputs(exported: ExportedProgram) -> list[Any]:
    specs = exported.graph_signature.input_specs
    return [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]


def _own_reference(program: ONNXProgram) -> Oracle | None:
    """The exported module. It raises at the sizes that its guards rule out, and is then skipped."""
    exported = program.exported_program
    inputs = None if exported is None else inputs_of(exported, program.model)
    if exported is None or inputs is None:
        logger.info("the program has no exported module with the model's inputs to compare with")
        return None
    traced = {node.name: node.meta.get("val") for node in exported.graph.nodes}

    def size_hint(argument: Any) -> Any:
        if isinstance(argument, ConstantArgument):
            return argument.value
        value = traced[argument.name]
        is_tensor = isinstance(value, torch.Tensor)
        return torch.empty(0, dtype=value.dtype, device=value.device) if is_tensor else 0

    example = Arguments(tuple(map(size_hint, _user_inputs(exported))), exported.call_spec.in_spec)
    module = exported.module()
    reference = Reference(module, Snapshot(module))
    return lambda feed: reference.run(filled(example, inputs, feed))
