"""Steps that move or repeat values."""

from benchmarks.generated import ops
from benchmarks.generated.choices import Unfit
from benchmarks.generated.dims import ONE, Dim
from benchmarks.generated.graph import Graph, Tensor

from .registry import step


def _cuts(dim: Dim) -> list[tuple[Dim, Dim]]:
    """The ways to write an axis as outer times inner, at every size."""
    f = dim.factors
    cuts = [(Dim.of(*f[:i]), Dim.of(*f[i:])) for i in range(1, len(f))]
    for i, n in enumerate(f):
        if isinstance(n, int):
            divisors = [k for k in range(2, n) if n % k == 0]
            cuts += [(Dim.of(*f[:i], k), Dim.of(n // k, *f[i + 1 :])) for k in divisors]
    return cuts


@step(6)
def transpose(g: Graph, x: Tensor) -> Tensor:
    return ops.permute(g, x, g.choose.shuffled(range(x.rank)))


@step(6)
def merge(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.pick(range(x.rank - 1))
    return ops.view(g, x, [*x.dims[:axis], Dim.of(*x.dims[axis : axis + 2]), *x.dims[axis + 2 :]])


@step(4)
def merge_batch(g: Graph, x: Tensor) -> Tensor:
    pair = g.choose.shuffled([x.batch_axis, ops.inner_axis(g, x)])
    return ops.regroup(g, x, [pair, *([a] for a in range(x.rank) if a not in pair)])


@step(10)
def unmerge(g: Graph, x: Tensor) -> Tensor:
    axis, parts = g.choose.pick([(a, cut) for a, dim in enumerate(x.dims) for cut in _cuts(dim)])
    return ops.view(g, x, x.resized(axis, *parts))


@step(4)
def reshape(g: Graph, x: Tensor) -> Tensor:
    """Merges, splits and new size-1 axes, all in one view."""
    dims = [Dim.of(*x.dims)]
    for _ in range(1 + g.choose.below(3)):
        axis = g.choose.below(len(dims))
        whole = dims[axis]
        dims[axis : axis + 1] = g.choose.pick([*_cuts(whole) * 3, (ONE, whole), (whole, ONE)])
    return ops.view(g, x, dims)


@step()
def flatten(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.pick(range(1, x.rank))
    return g.op("Flatten", [x], [Dim.of(*x.dims[:axis]), Dim.of(*x.dims[axis:])], axis=axis)


@step()
def windows(g: Graph, x: Tensor) -> Tensor:
    axis, k = g.choose.pick(x.free_axes), g.choose.pick([2, 4, 3])
    g.require(x.dims[axis], lambda n: n % k == 0)
    return ops.view(g, x, x.resized(axis, x.dims[axis].map(f"({{}}//{k})", lambda n: n // k), k))


@step(3)
def unsqueeze(g: Graph, x: Tensor) -> Tensor:
    return ops.unsqueeze(g, x, g.choose.below(x.rank + 1))


@step(4)
def squeeze(g: Graph, x: Tensor) -> Tensor:
    return ops.squeeze(g, x, g.choose.pick([a for a, dim in enumerate(x.dims) if dim == ONE]))


@step(1)
def squeeze_all(g: Graph, x: Tensor) -> Tensor:
    """`x.squeeze().tanh().view(...)`: the rank in between depends on the sizes."""
    if all(dim.at(g.traced) > 1 for dim in x.dims):
        raise Unfit
    dims = [dim for dim in x.dims if dim != ONE]
    return ops.view(g, ops.unary(g, "Tanh", g.op("Squeeze", [x], dims)), dims)


@step()
def tile(g: Graph, x: Tensor) -> Tensor:
    axis, k = g.choose.below(x.rank), g.choose.pick([2, 3])
    repeats = [k if a == axis else 1 for a in range(x.rank)]
    return g.op("Tile", [x, repeats], x.resized(axis, Dim.of(k, x.dims[axis])))


@step()
def expand(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.below(x.rank + 1)
    x = ops.unsqueeze(g, x, axis)
    dims = x.resized(axis, g.size())
    if g.choose.one_in(2):
        return g.op("Expand", [x, [d if a == axis else 1 for a, d in enumerate(dims)]], dims)
    return ops.expand(g, x, dims)


@step()
def expand_to_length(g: Graph, x: Tensor) -> Tensor:
    """A summary of an axis, repeated along that axis and joined to the original."""
    axis = g.choose.pick(x.free_axes)
    summary = ops.reduce(g, "ReduceMax", x, [axis], keep=True)
    if g.choose.one_in(2):
        repeats = [dim if a == axis else 1 for a, dim in enumerate(x.dims)]
        summary = g.op("Tile", [summary, repeats], x.dims)
    else:
        summary = ops.expand(g, summary, x.dims)
    return ops.concat(g, x, summary, g.choose.pick([a for a in range(x.rank) if a != axis]))


@step()
def concat_self(g: Graph, x: Tensor) -> Tensor:
    return ops.concat(g, x, ops.unary(g, "Sin", x), g.choose.below(x.rank))


@step(1)
def stack(g: Graph, x: Tensor) -> Tensor:
    axis = g.choose.below(x.rank + 1)
    a, b = (ops.unsqueeze(g, t, axis) for t in (x, ops.unary(g, "Cos", x)))
    return ops.concat(g, a, b, axis)


@step(3)
def concat_skip(g: Graph, x: Tensor) -> Tensor:
    options = [
        (earlier, axis)
        for earlier in g.history[:-1]
        for axis in x.inner_axes
        if earlier.rank == x.rank and earlier.resized(axis) == x.resized(axis)
    ]
    earlier, axis = g.choose.pick(options)
    return ops.concat(g, x, earlier, axis)


@step()
def concat_past(g: Graph, x: Tensor) -> Tensor:
    axis = ops.inner_axis(g, x)
    return ops.concat(g, g.new_input(x.resized(axis, g.new_axis("past"))), x, axis)


@step(3)
def chunk(g: Graph, x: Tensor) -> Tensor:
    halves = [(a, cut[1]) for a, d in enumerate(x.dims) for cut in _cuts(d) if cut[0] == Dim.of(2)]
    axis, half = g.choose.pick(halves)
    a, b = ops.split(g, x, axis, [half, half])
    return ops.apply(g, "Mul", a, ops.unary(g, "Sigmoid", b))


@step()
def split_and_swap(g: Graph, x: Tensor) -> Tensor:
    axis, k = ops.inner_axis(g, x), g.choose.pick([1, 2])
    a, b = ops.split(g, x, axis, g.choose.shuffled([Dim.of(k), x.dims[axis] - k]))
    return ops.concat(g, b, ops.unary(g, "Tanh", a), axis)
