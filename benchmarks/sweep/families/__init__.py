"""Every family, with its exporter and whether it was kept out of development."""

from benchmarks.sweep.families import diffusers, timm, torchvision, transformers, ultralytics

EXPORTERS = ("torchscript", "onnxslim", "torch.export")
FAMILIES = {
    family.name: family
    for library in (timm, torchvision, transformers, ultralytics, diffusers)
    for family in library.FAMILIES
}


def exporters_of(name: str) -> tuple[str, str]:
    """The exporter whose turn it is, and the one to use if that fails."""
    turn = EXPORTERS[list(FAMILIES).index(name) % len(EXPORTERS)]
    return turn, EXPORTERS[0 if turn == "torch.export" else -1]


def is_set_aside(name: str) -> bool:
    """A third of the families, and as many for each exporter."""
    return list(FAMILIES).index(name) // len(EXPORTERS) % 3 == 2
