"""An independent comparison of a saved model with its module."""

import functools
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.onnx._internal.exporter import _registration
from torch.utils import _pytree as pytree

import onnxfix.torch


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True, scope="package")
def _operators_read_once():
    """Each export would parse the source of the whole operator library again."""
    library = _registration.onnxscript_apis
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "get_torchlib_ops", functools.cache(library.get_torchlib_ops))
        yield


@pytest.fixture(autouse=True, scope="package")
def _one_thread():
    """The modules are tiny, and torch's idle threads would spin on the other core."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def module_of():
    return lambda function: Function(function).eval()


@pytest.fixture
def export(path):
    """Exports to `path`, and returns the report, in which every axis must be verified."""

    def run(module, args, **options):
        with onnxfix.torch.reports() as reports:
            onnxfix.torch.export(module, args, path, verbose=False, **options)
        (report,) = reports
        assert all(axis.evidence == "verified" for axis in report.axes), str(report)
        return report

    return run


@pytest.fixture
def agrees(path):
    """Asserts that the file answers as the module does. `feed` defaults to all the tensors."""

    def check(module, *args, feed=None, file=path, **kwargs):
        onnx.checker.check_model(file, full_check=True)
        session = onnxruntime.InferenceSession(file)
        if feed is None:
            tensors = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
            feed = dict(zip([i.name for i in session.get_inputs()], tensors, strict=True))
        got = session.run(None, {name: np.array(value) for name, value in feed.items()})
        with torch.no_grad():
            want = pytree.tree_leaves(module(*args, **kwargs))
        for a, b in zip(got, want, strict=True):
            assert (a.shape, a.dtype) == (b.numpy().shape, b.numpy().dtype)
            np.testing.assert_allclose(a, b.numpy(), rtol=1e-4, atol=1e-4)

    return check


@pytest.fixture
def input_dims(path):
    def read(file=path):
        inputs = onnx.load(file).graph.input
        return {
            i.name: [d.dim_param or d.dim_value for d in i.type.tensor_type.shape.dim]
            for i in inputs
        }

    return read
