"""Repair a model from three exports of it, and check the result at other sizes."""

import onnx

import onnxfix
from tests.helpers import assert_answers, feed, run, sizes_of

EXPORTS = (
    {"batch": 1, "seq": 12, "past": 6, "height": 8, "width": 12},
    {"batch": 1, "seq": 21, "past": 11, "height": 20, "width": 8},
    {"batch": 1, "seq": 34, "past": 19, "height": 12, "width": 24},
)
NEW = (
    {"seq": 9, "past": 3, "height": 16, "width": 16},
    {"seq": 51, "past": 40, "height": 28, "width": 8},
)


def at(build, sizes):
    return build(**{name: sizes[name] for name in sizes_of(build) if name in sizes})


def learn(build, exports=EXPORTS, new=NEW, **options):
    """Repair from the exports, and compare with `build` at new sizes."""
    first, *also = (at(build, sizes) for sizes in exports)
    fixed, report = onnxfix.repair_with_report(first, also=also, **{"batch": "none"} | options)
    onnx.checker.check_model(fixed, full_check=True)
    for truth in (at(build, sizes) for sizes in new):
        assert_answers(fixed, feed(truth), run(truth, feed(truth)))
    return fixed, report
