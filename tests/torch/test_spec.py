"""Specifications that are partial, nested, derived or wrong."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim, ShapesCollection

import onnxfix
from onnxfix.torch import dynamic_shapes


class Mixed(nn.Module):
    def forward(self, x, unused, factor, extras, negate=False, *, bias=None, rows=None):
        total = x * factor + extras["pair"][1] + bias + rows.sum(1, keepdim=True)
        return {"total": -total if negate else total, "means": [x.sum(1) / len(x[0])]}


def mixed(batch, width):
    extras = {"other": torch.ones(4), "pair": [torch.ones(1), torch.randn(batch, width)]}
    args = (torch.randn(batch, width), torch.ones(2, 3), 3, extras)
    return args, {"rows": torch.randn(batch, 5), "bias": torch.randn(1), "negate": True}


BATCH, WIDTH = Dim("batch"), Dim("width")
PARTIAL = {"rows": {0: BATCH}, "x": (BATCH, WIDTH), "extras": {"pair": {1: {0: BATCH, -1: WIDTH}}}}


def test_a_partial_spec_is_completed():
    args, kwargs = mixed(2, 3)
    assert dynamic_shapes(Mixed(), args, PARTIAL, kwargs=kwargs) == {
        "x": {0: BATCH, 1: WIDTH},
        "unused": None,
        "factor": None,
        "extras": {"other": None, "pair": [None, {0: BATCH, 1: WIDTH}]},
        "negate": None,
        "bias": None,
        "rows": {0: BATCH},
    }


def test_scalar_keyword_and_nested_arguments(export, agrees, input_dims):
    args, kwargs = mixed(2, 3)
    export(Mixed(), args, kwargs=kwargs, dynamic_shapes=PARTIAL)
    dims = input_dims()
    assert dims["x"] == dims["extras_pair_1"] == ["batch", "width"]
    assert (dims["rows"], dims["unused"]) == (["batch", 5], [2, 3])
    args, kwargs = mixed(5, 11)
    agrees(Mixed(), *args, **kwargs)


class Sparse(nn.Module):
    def forward(self, unused, x, factor, extras, shift=0.5):
        return x.reshape(len(x), -1) * factor + extras["used"] + shift


@pytest.mark.parametrize("names", [["unused", "x"], ["unused", "x", "k", "a", "b", "shift"]])
def test_inputs_that_the_script_exporter_drops_or_adds(names, export, agrees, input_dims):
    extras = {"idle": torch.randn(6), "used": torch.randn(6)}
    args = (torch.ones(2, 2, 3), torch.randn(2, 2, 3), {"extras": extras, "factor": 3})
    export(Sparse(), args, dynamo=False, input_names=names, dynamic_axes={"x": {0: "batch"}})
    x = torch.randn(5, 2, 3)
    feed = dict(zip(input_dims(), (x, 3, extras["used"], 0.5), strict=True))
    agrees(Sparse(), None, x, 3, extras, feed=feed)


class Scaled(nn.Module):
    def forward(self, x, factor):
        return x * factor


def test_a_dynamic_int(export, agrees):
    shapes = {"x": {0: "batch"}, "factor": Dim.DYNAMIC}
    assert not export(Scaled(), (torch.randn(2, 3), 4), dynamic_shapes=shapes).findings
    x = torch.randn(5, 3)
    agrees(Scaled(), x, 9, feed={"x": x, "factor": 9})


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


torch.export.register_dataclass(Pair, serialized_type_name="tests.Pair")


class Starred(nn.Module):
    def forward(self, pair, *more, z):
        return pair.left * pair.right + more[0] + z * more[1]


def test_torch_export_takes_the_completed_spec():
    def example(n):
        return (Pair(torch.randn(n, 3), torch.randn(3)), torch.randn(n, 1), 2), torch.randn(n, 3)

    args, z = example(2)
    spec = {"pair": [{0: "n"}], "more": [{0: "n"}], "z": {0: "n"}}
    spec = dynamic_shapes(Starred(), args, spec, kwargs={"z": z})
    exported = torch.export.export(Starred(), args, {"z": z}, dynamic_shapes=spec)
    args, z = example(7)
    torch.testing.assert_close(exported.module()(*args, z=z), Starred()(*args, z=z))


class Keywords(nn.Module):
    def forward(self, **named):
        return named["x"].flatten(1) + named["shift"]


def test_a_forward_that_takes_any_keywords(export, agrees):
    kwargs = {"x": torch.randn(2, 3, 2), "shift": torch.randn(6)}
    export(Keywords(), (), kwargs=kwargs, dynamic_shapes={"x": {0: "batch"}})
    agrees(Keywords(), x=torch.randn(5, 3, 2), shift=torch.randn(6))


def test_a_tuple_and_a_collection():
    args, collection = (torch.ones(2, 3), 4), ShapesCollection()
    collection[args[0]] = {0: BATCH}
    for spec in ([{0: BATCH}], ((BATCH, 3),), collection):
        assert dynamic_shapes(Scaled(), args, spec) == {"x": {0: BATCH}, "factor": None}


H, W = Dim("h", min=1, max=8), Dim("w", min=125, max=4000)
DERIVED = {"x": {0: 16 * H, 1: 4 * W}}


def tiles(x):
    return x.reshape(x.shape[0] // 16, 16, -1, 4).mean((1, 3))


@pytest.mark.parametrize("h", [1, 2])
def test_derived_dims(h, module_of, export, agrees, input_dims):
    module = module_of(tiles)
    report = export(module, (torch.randn(16 * h, 500),), dynamic_shapes=DERIVED)
    assert input_dims() == {"x": ["16*h", "4*w"]}
    assert [(axis.name, axis.traced) for axis in report.axes] == [("h", h), ("w", 125)]
    assert max(report.axes[0].tried) <= 8
    agrees(module, torch.randn(16, 604))
    agrees(module, torch.randn(112, 520))


def test_torch_export_takes_a_derived_dim_at_one(module_of):
    module, args = module_of(lambda x: x.softmax(0)), (torch.randn(16, 500),)
    exported = torch.export.export(
        module, args, dynamic_shapes=dynamic_shapes(module, args, DERIVED)
    )
    x = torch.randn(48, 600)
    torch.testing.assert_close(exported.module()(x), module(x))


def test_a_dim_with_an_offset(module_of, export, agrees, input_dims):
    module = module_of(lambda x: x[:, 1:].reshape(2, -1, 2).sum(2))
    export(module, (torch.randn(2, 9),), dynamic_shapes={"x": {1: 2 * Dim("d", min=2) + 1}})
    assert input_dims() == {"x": [2, "2*d + 1"]}
    agrees(module, torch.randn(2, 31))


def test_an_example_that_contradicts_its_spec(module_of, export, path):
    module, args = module_of(tiles), (torch.ones(4, 10),)
    with pytest.raises(onnxfix.InputError) as caught:
        export(module, args, dynamic_shapes=DERIVED)
    assert str(caught.value) == (
        "the example x has shape (4, 10): axis 0 is 4 but must be 16*h with 1 <= h <= 8; "
        "axis 1 is 10 but must be 4*w with 125 <= w <= 4000; the nearest valid shape is (16, 500)"
    )
    assert not path.exists()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"x": {0: 16 * H}}, r"nearest valid shape is \(48, 6\)"),
        ({"x": {0: Dim("n", max=30)}}, r"n <= 30; the nearest valid shape is \(30, 6\)"),
        ({"x": ("n", "n")}, "axis 1 is 6 but must be n, and axis 0 of x makes n 43"),
        ({"xs": {0: BATCH}}, "no argument 'xs' .did you mean 'x'"),
        ({"x": {2: BATCH}}, "no axis 2"),
        ({"x": [BATCH]}, "a dict by axis, or 2 dims"),
        ({"x": {1: 7}}, "axis 1 of x is 6 but must be 7"),
        ({"x": {1: 0.5}}, "0.5 is not a Dim"),
        ({"factor": {0: BATCH}}, "factor is 4, which has no axes"),
        ([None, None, None], "3 entries"),
        ("batch", "must be a dict or a tuple"),
    ],
)
def test_a_wrong_spec(spec, message):
    with pytest.raises(onnxfix.InputError, match=message):
        dynamic_shapes(Scaled(), (torch.ones(43, 6), 4), spec)


def test_a_size_of_one_gets_a_warning(caplog):
    dynamic_shapes(Scaled(), (torch.ones(1, 6), 4), {"x": {0: BATCH}})
    assert "axis 0 of x is 1 in the example" in caplog.text


def test_the_private_module_of_torch_that_arguments_are_flattened_with():
    """torch has no public way to walk its arguments as the exporter does."""
    from torch.utils import _pytree

    used = "BUILTIN_TYPES SUPPORTED_NODES TreeSpec tree_flatten tree_leaves tree_map tree_map_only"
    assert [name for name in [*used.split(), "tree_unflatten"] if not hasattr(_pytree, name)] == []
