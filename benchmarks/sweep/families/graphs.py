"""PyTorch Geometric: networks over one graph, whose nodes and edges are both freed."""

import functools
from typing import Any

from benchmarks.sweep.family import Family, Input

INPUTS = {"x": Input(("nodes", 6)), "edge_index": Input((2, "edges"), "edges")}


def _make(name: str) -> Any:
    from torch_geometric.nn import models

    return getattr(models, name)(6, 8, 2, 3)


FAMILIES = [
    Family(f"pyg/{name}", functools.partial(_make, name), 23, 5, INPUTS, stretch=3)
    for name in ("GCN", "GraphSAGE", "GAT", "GIN")
]
