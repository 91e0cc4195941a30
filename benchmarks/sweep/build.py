"""Export a family, and store its module's answers at other sizes."""

import contextlib
import copy
import io
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxslim
import torch

from benchmarks._cache import staged
from benchmarks.sweep import judge, modules
from benchmarks.sweep.families import FAMILIES, exporters_of
from benchmarks.sweep.family import Family, Sizes


def build(name: str, folder: Path) -> None:
    """Write the exports and probes, and last of all the list of them."""
    family = FAMILIES[name]
    torch.set_num_threads(1)
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        module = modules.make(family)
        batch = _probes(family, module, family.batch_probes(), folder, "batch")
        sized = _probes(family, module, family.probes(), folder, "size")
        others = family.further_exports() if any(probe["required"] for probe in sized) else []
        others = [sizes for sizes in others if _answer(family, module, sizes) is not None]
        exporter, substitute = exporters_of(name)
        try:
            also = _export_all(family, module, exporter, others, folder)
        except Exception:  # each exporter lacks some operators, and fails in its own ways
            also = _export_all(family, module, exporter := substitute, others, folder)
    index = {"exporter": exporter, "batch": batch, "sized": sized, "also": also}
    with staged(folder / judge.INDEX) as path:
        path.write_text(json.dumps(index), "utf-8")


def _export_all(
    family: Family, module: torch.nn.Module, exporter: str, others: list[Sizes], folder: Path
) -> list[str]:
    _export(family, module, exporter, family.traced, folder / "model.onnx")
    traced = _probes(family, module, [(family.traced, True)], folder, "traced")
    if (found := judge.answers(family, folder / "model.onnx", traced, folder))[0] != "right":
        raise ValueError(f"the export is unlike its module: {found[1]}")
    files = [f"also{index}.onnx" for index in range(len(others))]
    for file, sizes in zip(files, others, strict=True):
        _export(family, module, exporter, sizes, folder / file)
    return files


def _export(
    family: Family, module: torch.nn.Module, exporter: str, sizes: Sizes, path: Path
) -> None:
    dynamo = exporter == "torch.export"
    torch.onnx.export(
        copy.deepcopy(module),
        modules.feed(family, sizes),
        path,
        input_names=list(family.inputs),
        dynamo=dynamo,
        opset_version=20 if dynamo else 17,
        external_data=False,
    )
    if exporter == "onnxslim":
        onnx.save(onnxslim.slim(onnx.load(path)), path)


def _answer(family: Family, module: torch.nn.Module, sizes: Sizes) -> list[np.ndarray] | None:
    """None where the source rejects the sizes. Some modules remember sizes, so each gets a copy."""
    try:
        with torch.no_grad():
            return [out.numpy() for out in copy.deepcopy(module)(*modules.feed(family, sizes))]
    except (AssertionError, IndexError, RuntimeError, ValueError):
        return None


def _probes(
    family: Family,
    module: torch.nn.Module,
    wanted: list[tuple[Sizes, bool]],
    folder: Path,
    stem: str,
) -> list[judge.Probe]:
    probes: list[judge.Probe] = []
    for index, (sizes, required) in enumerate(wanted):
        if (outputs := _answer(family, module, sizes)) is not None:
            inputs = dict(zip(family.inputs, modules.feed(family, sizes), strict=True))
            np.savez(folder / f"{stem}{index}.npz", *outputs, **inputs)
            probes.append({"file": f"{stem}{index}.npz", "sizes": sizes, "required": required})
    return probes
