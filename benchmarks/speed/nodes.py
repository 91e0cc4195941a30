"""Repair narrow transformers of 125, 2,000 and 20,000 nodes, and check 20 of the smallest."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks._cache import staged
from benchmarks._process import ONNXFIX, Command, shape_options
from benchmarks.speed import floor
from benchmarks.speed.figures import Figure, alternating, require_right
from benchmarks.speed.graphs import Chain

BLOCK, TINY, SMALL, LARGE = 25, 125, 2_000, 20_000
FILES = 20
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
    for nodes in (BLOCK, TINY, SMALL, LARGE):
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
    def repair(nodes: int) -> tuple[int, Command]:
        model, shapes = _files(cache, nodes)[0], shape_options({"x": ["batch", TOKENS, WIDTH]})
        return 0, [*ONNXFIX, model, scratch / model.name, *shapes]

    tiny = _files(cache, TINY)[0]
    times = alternating([repair(TINY), (0, [*floor.COMMAND, tiny, scratch / "copy.onnx"])], 9)
    yield Figure(f"{TINY} nodes, against the floor", *times, "s", 1.8)
    copies = [shutil.copy(tiny, scratch / f"copy{k}.onnx") for k in range(FILES)]
    times = alternating([(0, [*ONNXFIX, "--check", *some]) for some in (copies, copies[:1])], 5)
    yield Figure(f"`--check` on {FILES} of those, against one", *times, "s", 6)
    fixed, small, large = alternating([repair(nodes) for nodes in (BLOCK, SMALL, LARGE)])
    for nodes in (TINY, SMALL, LARGE):
        model, *arrays = _files(cache, nodes)
        require_right(scratch / model.name, *arrays)
    what = f"{LARGE:,} nodes against {SMALL:,}, each less the time for {BLOCK}"
    yield Figure(what, large - fixed, small - fixed, "s", 11)
