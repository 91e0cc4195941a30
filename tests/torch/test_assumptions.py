"""Beyond what torch.export assumed, a model agrees with its module or stops."""

import numpy as np
import pytest
import torch
from torch.export import Dim

import onnxfix
from tests.helpers import run

SEQ = {"x": {1: "seq"}}


class WithNumber(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, k):
        return self.function(x, k)


def stops(model, shape, **numbers):
    feed = {"x": np.zeros(shape, np.float32), **{name: np.array(n) for name, n in numbers.items()}}
    with pytest.raises(Exception, match="onnxfix requires"):
        run(model, feed, optimize=True)
    return True


def assert_agrees(model, function, shape, **numbers):
    x = torch.randn(shape)
    got = run(model, {"x": x.numpy(), **{name: np.array(n) for name, n in numbers.items()}})[0]
    np.testing.assert_allclose(got, function(x, *numbers.values()), atol=1e-4)


@pytest.mark.parametrize(
    ("function", "spec", "last"),
    [
        (lambda x: (x if x.size(1) <= 4096 else x[:, :4096]).mean(1), SEQ, 4096),
        (lambda x: (x if x.size(1) <= 1500 else x[:, :1500]).mean(1), SEQ, 1500),
        (lambda x: x * 2 if x.size(1) ** 0.5 > 70 else x + 1, SEQ, 4900),
        (lambda x: x + (1 if x.size(1) > 64 else 2), {"x": {1: Dim("seq", max=64)}}, 64),
    ],
)
def test_a_bound_on_a_size_is_enforced(module_of, export, path, function, spec, last):
    report = export(module_of(function), (torch.randn(1, 12, 6),), dynamic_shapes=spec)
    assert report.axes[0].limits.max == last
    assert_agrees(path, function, (1, last, 6))
    assert stops(path, (1, last + 1, 6))


@pytest.mark.parametrize(
    ("test", "within", "beyond"),
    [
        (lambda rows, seq: rows * seq <= 100_000, (100, 1000), (101, 1000)),
        (lambda rows, seq: (rows * seq) ** 0.5 <= 300, (100, 900), (101, 900)),
        (lambda rows, seq: seq < 1500.5 * rows, (2, 3000), (2, 3001)),
    ],
)
def test_a_bound_on_two_sizes_is_enforced(module_of, export, path, test, within, beyond):
    def function(x):
        return x + 1 if test(*x.shape) else x

    spec = {"x": {0: "batch", 1: "seq"}}
    export(module_of(function), (torch.randn(3, 12),), dynamic_shapes=spec)
    assert_agrees(path, function, within)
    assert stops(path, beyond)


@pytest.mark.parametrize(("test", "beyond"), [(lambda k: k <= 3, 4), (lambda k: k != 6, 6)])
def test_what_was_assumed_of_an_int_is_enforced(export, path, test, beyond):
    def function(x, k):
        return x * (1.5 if test(k) else 2.0) + k

    export(WithNumber(function), (torch.randn(1, 12), 3), dynamic_shapes=SEQ | {"k": Dim.DYNAMIC})
    assert_agrees(path, function, (1, 5), k=2)
    assert stops(path, (1, 5), k=beyond)


def test_a_branch_on_an_int_that_torchscript_drops_is_refused(export):
    module = WithNumber(lambda x, k: x * (1.5 if k <= 3 else 2.0) + k)
    with pytest.raises(onnxfix.RepairError, match="differs from the module"):
        export(module, (torch.randn(1, 12), 3), dynamo=False)


def test_an_assumption_that_changes_nothing_gets_no_guard(export, path):
    def function(x, k):
        return x * (2.0 if x.size(1) < 20 and k < 5 else 4 / 2) + k

    export(WithNumber(function), (torch.randn(1, 12), 3), dynamic_shapes=SEQ | {"k": Dim.DYNAMIC})
    assert_agrees(path, function, (1, 50), k=9)


def test_a_program_keeps_its_bounds(module_of):
    module = module_of(lambda x: (x if x.size(1) <= 100 else x[:, :100]).mean(1))
    program = torch.onnx.export(module, (torch.randn(1, 12, 6),), dynamic_shapes=SEQ, verbose=False)
    assert stops(onnxfix.repair(program).model_proto, (1, 101, 6))


@pytest.mark.parametrize(
    "draw", [torch.randn_like, torch.rand_like, lambda x: torch.normal(x * 0, torch.ones_like(x))]
)
def test_a_number_that_only_scales_noise_is_found(module_of, export, path, draw):
    module = module_of(lambda x: x + draw(x) / (len(x[0]) + 3))
    export(module, (torch.randn(1, 12, 8),), dynamo=False, input_names=["x"], dynamic_axes=SEQ)
    assert np.abs(run(path, {"x": np.zeros((1, 297, 8), np.float32)})[0]).max() < 6 / 300


def test_an_export_overwrites_no_file_of_another_model(export, path):
    first, x = torch.nn.Linear(32, 32), torch.randn(2, 32)
    export(first, (x,), input_names=["x"])
    kept = path.rename(path.with_name("kept.onnx"))
    export(torch.nn.Linear(32, 32), (x,), input_names=["x"])
    np.testing.assert_allclose(run(kept, {"x": x.numpy()})[0], first(x).detach(), atol=1e-5)
