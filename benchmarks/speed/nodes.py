"""Repair a narrow transformer of 2,000 nodes, and one of 20,000."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks._cache import staged
from benchmarks._process import ONNXFIX, shape_options
from benchmarks.speed.figures import Figure, require_right, succeed
from benchmarks.speed.graphs import Chain

BLOCK, SMALL, LARGE = 25, 2_000, 20_000
TOKENS, HEADS, WIDTH = 12, 4, 32


def _files(cache: Path, nodes: int) -> list[Path]:
    return [cache / "speed" / "nodes" / f"{nodes}.{end}" for end in ("onnx", "in.npz", "out.npz")]


def block(chain: Chain, x: str, rng: np.random.Generator) -> str:
    def weight(*shape: int, mean: float = 0) -> str:
        return chain.constant(rng.normal(mean, 0.03, shape).astype(np.float32))

    def norm(value: str) -> str:
        return chain.add("LayerNormalization", value, weight(WIDTH, mean=1), weight(WIDTH))

    def linear(value: str, rows: int, columns: int) -> str:
        return chain.add("Add", chain.add("MatMul", value, weight(rows, columns)), weight(columns))

    def heads(value: str, *perm: int) -> str:
        split = chain.reshape(value, 1, TOKENS, HEADS, WIDTH // HEADS)
        return chain.add("Transpose", split, perm=perm)

    q, k, v = chain.many("Split", 3, linear(norm(x), WIDTH, 3 * WIDTH), axis=-1, num_outputs=3)
    scores = chain.add("MatMul", heads(q, 0, 2, 1, 3), heads(k, 0, 2, 3, 1))
    mixed = chain.add("MatMul", chain.add("Softmax", scores), heads(v, 0, 2, 1, 3))
    merged = chain.reshape(chain.add("Transpose", mixed, perm=(0, 2, 1, 3)), 1, TOKENS, WIDTH)
    x = chain.add("Add", x, linear(merged, WIDTH, WIDTH))
    hidden = chain.add("Gelu", linear(norm(x), WIDTH, 2 * WIDTH))
    return chain.add("Add", x, linear(hidden, 2 * WIDTH, WIDTH))


def prepare(cache: Path) -> None:
    for nodes in (BLOCK, SMALL, LARGE):
        model, inputs, outputs = _files(cache, nodes)
        if model.exists():
            continue
        rng = np.random.default_rng(0)
        chain, value = Chain(), "x"
        while len(chain.nodes) < nodes:
            value = block(chain, value, rng)
        with staged(model) as path:
            onnx.save(chain.model([1, TOKENS, WIDTH]), path)
            options = ort.SessionOptions()
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            x = rng.standard_normal((3, TOKENS, WIDTH), np.float32)
            np.savez(inputs, x=x)
            np.savez(outputs, np.concatenate([session.run(None, {"x": [row]})[0] for row in x]))


def measure(cache: Path, scratch: Path) -> Iterator[Figure]:
    def seconds(nodes: int, runs: int) -> float:
        model, inputs, outputs = _files(cache, nodes)
        out = scratch / model.name
        command = [*ONNXFIX, model, out, *shape_options({"x": ["batch", TOKENS, WIDTH]})]
        best = min(succeed(command).seconds for _ in range(runs))
        require_right(out, inputs, outputs)
        return best

    fixed, small, large = seconds(BLOCK, 2), seconds(SMALL, 2), seconds(LARGE, 1)
    yield Figure(f"wall time at {LARGE:,} nodes, against {SMALL:,}", large, small, "s", 12)
    # Start-up is much of the smaller time, and can hide growth that is worse than linear.
    if small > fixed:
        what = f"the same, each less the time at {BLOCK} nodes"
        yield Figure(what, large - fixed, small - fixed, "s")
