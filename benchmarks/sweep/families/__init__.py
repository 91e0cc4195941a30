"""Every family, with its exporter and whether it was kept out of development."""

from benchmarks.sweep.families import (
    diffusers,
    flax,
    graphs,
    keras,
    segmentation,
    timm,
    torchvision,
    transformers,
    ultralytics,
)

EXPORTERS = ("torchscript", "onnxslim", "torch.export")
GROUPS = {
    "image and text": (timm, torchvision, transformers, ultralytics, diffusers),
    "other sources": (keras, flax, segmentation, graphs),
}
FAMILIES = {f.name: f for group in GROUPS.values() for library in group for f in library.FAMILIES}
GROUP_OF = {
    f.name: title for title, group in GROUPS.items() for library in group for f in library.FAMILIES
}


def exporters_of(name: str) -> tuple[str, str]:
    """The exporter whose turn it is, and the one to use if that fails."""
    if own := FAMILIES[name].exporter:
        return own, own
    turn = EXPORTERS[list(FAMILIES).index(name) % len(EXPORTERS)]
    return turn, EXPORTERS[0 if turn == "torch.export" else -1]


def is_set_aside(name: str) -> bool:
    """A third of the families, and as many for each exporter."""
    return list(FAMILIES).index(name) // len(EXPORTERS) % 3 == 2
