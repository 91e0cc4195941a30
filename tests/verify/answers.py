"""True outputs for the tests of the evidence."""

import onnxfix
from tests.helpers import feed, run

SEQ = {"shapes": {"x": {1: "seq"}}, "batch": "none"}
BATCH = {"shapes": {"x": {0: "batch"}}}


def axis_of(model, **options):
    return onnxfix.repair_with_report(model, **options)[1].axes[0]


def source(build):
    """A reference that builds the model anew at the length of each input."""
    return lambda arrays: run(build(arrays["x"].shape[1]), arrays)


def example(model):
    return {"inputs": feed(model), "expect": {"y": run(model, feed(model))[0]}}
