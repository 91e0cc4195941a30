"""Dilated convolutions in TensorFlow's form take any length."""

import onnxfix
from tests.helpers import assert_repaired, graph


def dilated(seq=12, *, cropped=True):
    spare = -seq % 3
    crop = (
        "end = Sub(whole, spare)  y = Slice(joined, zero, end, one)"
        if cropped
        else "y = Neg(joined)"
    )
    body = f"""p = Pad(x, pads)  s = Shape(p)  n = Slice(s, one, two)  cells = Div(n, three)
        to = Concat<axis=0>(one, cells, three, two)  r = Reshape(p, to)
        t = Transpose<perm=[2,0,1,3]>(r)  c = CumSum(t, axis)  u = Transpose<perm=[1,2,0,3]>(c)
        whole = Mul(cells, three)  back = Concat<axis=0>(one, whole, two)
        joined = Reshape(u, back)  {crop}"""
    numbers = {"zero": [0], "one": [1], "two": [2], "three": [3], "axis": 2, "spare": [spare]}
    return graph([1, seq, 2], body, pads=[0, 0, 0, 0, spare, 0], **numbers)


def test_the_padding_and_the_crop_follow_the_length():
    assert_repaired(dilated, [{"seq": 7}, {"seq": 20}, {"seq": 21}])


def test_with_no_crop_the_length_must_stay_a_multiple():
    _, report = onnxfix.repair_with_report(
        dilated(cropped=False), shapes={"x": {1: "seq"}}, batch="none"
    )
    assert report.axes[0].limits.multiple_of == 3
