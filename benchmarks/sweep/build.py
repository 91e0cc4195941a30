"""Export a family, and store its source's answers at other sizes."""

import contextlib
import io
import json
import logging
import warnings
from pathlib import Path

import numpy as np

from benchmarks._cache import staged
from benchmarks.sweep import judge
from benchmarks.sweep.families import FAMILIES, exporters_of
from benchmarks.sweep.family import Family, Sizes
from benchmarks.sweep.frameworks import Source, source_of


def build(name: str, folder: Path) -> None:
    """Write the exports and probes, and last of all the list of them."""
    family = FAMILIES[name]
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        source = source_of(family)
        batch = _probes(family, source, family.batch_probes(), folder, "batch")
        sized = _probes(family, source, family.probes(), folder, "size")
        others = family.further_exports() if any(probe["required"] for probe in sized) else []
        others = [sizes for sizes in others if source.answer(family.feed(sizes)) is not None]
        exporter, substitute = exporters_of(name)
        try:
            also = _export_all(family, source, exporter, others, folder)
        except Exception:  # each exporter lacks some operators, and fails in its own ways
            also = _export_all(family, source, exporter := substitute, others, folder)
    index = {"exporter": exporter, "batch": batch, "sized": sized, "also": also}
    with staged(folder / judge.INDEX) as path:
        path.write_text(json.dumps(index), "utf-8")


def _export_all(
    family: Family, source: Source, exporter: str, others: list[Sizes], folder: Path
) -> list[str]:
    source.export(exporter, family.feed(family.traced), folder / "model.onnx")
    traced = _probes(family, source, [(family.traced, True)], folder, "traced")
    if (found := judge.answers(family, folder / "model.onnx", traced, folder))[0] != "right":
        raise ValueError(f"the export is unlike its source: {found[1]}")
    files = [f"also{index}.onnx" for index in range(len(others))]
    for file, sizes in zip(files, others, strict=True):
        source.export(exporter, family.feed(sizes), folder / file)
    return files


def _probes(
    family: Family, source: Source, wanted: list[tuple[Sizes, bool]], folder: Path, stem: str
) -> list[judge.Probe]:
    probes: list[judge.Probe] = []
    for index, (sizes, required) in enumerate(wanted):
        if (outputs := source.answer(feed := family.feed(sizes))) is not None:
            np.savez(folder / f"{stem}{index}.npz", *outputs, **feed)
            probes.append({"file": f"{stem}{index}.npz", "sizes": sizes, "required": required})
    return probes
