"""JAX: small networks of Flax's layers."""

from collections.abc import Callable
from typing import Any

from benchmarks.sweep.families.keras import IMAGE, SIGNAL
from benchmarks.sweep.family import Family, Input


def _convnet() -> Any:
    from flax import nnx

    rngs = nnx.Rngs(0)
    first, second = nnx.Conv(3, 8, (3, 3), 2, rngs=rngs), nnx.Conv(8, 8, (3, 3), rngs=rngs)
    norm, head = nnx.GroupNorm(8, 2, rngs=rngs), nnx.Linear(8, 5, rngs=rngs)
    return lambda x: head(nnx.relu(second(nnx.relu(norm(first(x))))).mean((1, 2)))


def _unet() -> Any:
    import jax
    from flax import nnx

    rngs = nnx.Rngs(0)
    first, low, last = (nnx.Conv(a, 4, (3, 3), rngs=rngs) for a in (3, 4, 8))

    def forward(x: Any) -> Any:
        skip = nnx.gelu(first(x))
        up = jax.image.resize(
            low(nnx.max_pool(skip, window_shape=(2, 2), strides=(2, 2))), skip.shape, "nearest"
        )
        return last(jax.numpy.concatenate([skip, up], -1))

    return forward


def _decoder() -> Any:
    import jax.numpy as jnp
    from flax import nnx

    rngs = nnx.Rngs(0)
    project, norm = nnx.Linear(4, 12, rngs=rngs), nnx.LayerNorm(4, rngs=rngs)

    def forward(x: Any) -> Any:
        angles = jnp.arange(x.shape[1])[:, None] * jnp.array([1, 0.01])
        x += jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        q, k, v = jnp.split(project(norm(x)).reshape(*x.shape[:2], 2, 6), 3, -1)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        scores = jnp.where(jnp.tril(jnp.ones(scores.shape[2:], bool)), scores, -1e9)
        return x + jnp.einsum("bhqk,bkhd->bqhd", nnx.softmax(scores), v).reshape(x.shape)

    return forward


def _recurrence() -> Any:
    import jax
    from flax import nnx

    cell = nnx.Linear(10, 6, rngs=nnx.Rngs(0))

    def step(state: Any, x: Any) -> Any:
        return (nnx.tanh(cell(jax.numpy.concatenate([state, x], -1))),) * 2

    def forward(x: Any) -> Any:
        return jax.lax.scan(step, jax.numpy.zeros((len(x), 6)), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    return forward


def _family(name: str, make: Callable[[], Any], inputs: dict[str, Input]) -> Family:
    padding = {"same-padding": "same"}
    return Family(
        f"jax/{name}", make, 24, 4, inputs, assume=padding, framework="jax", exporter="jax2onnx"
    )


FAMILIES = [
    _family("convnet", _convnet, IMAGE),
    _family("unet", _unet, IMAGE),
    _family("decoder", _decoder, SIGNAL),
    _family("recurrence", _recurrence, SIGNAL),
]
