"""Images at a new resolution: learned grids, windows, anchors, SAME padding and layouts."""

import functools

import numpy as np
import pytest

import onnxfix
from tests.helpers import (
    END,
    assert_answers,
    assert_repaired,
    codes,
    dims,
    feed,
    free_shapes,
    graph,
    operators,
    refusal,
    run,
    weights,
)

SIZES = [{"height": 24, "width": 48}, {"height": 64, "width": 16}]


def taken(report, code):
    return {f.after for f in report.findings if f.code == code and f.status == "assumed"}


def stops(model, **sizes):
    with pytest.raises(Exception, match="onnxfix requires"):
        run(model, feed(model, **sizes))


# Learned grids


def vit(height=32, width=32, *, how="bicubic", tokens=1, indexed=False):
    torch = pytest.importorskip("torch")
    mode, _, antialias = how.partition("-")
    h, w = height // 8, width // 8
    grid = torch.nn.functional.interpolate(
        torch.from_numpy(weights(1, 6, 4, 4)), (h, w), mode=mode, antialias=bool(antialias)
    )
    table = np.concatenate([weights(1, tokens, 6, seed=1), grid.flatten(2).mT.numpy()], 1)
    positions = "Gather(rows, ids)" if indexed else "Identity(table)"
    body = f"""c = Conv<strides=[8,8]>(x, k)  f = Reshape(c, flat)  t = Transpose<perm=[0,2,1]>(f)
        j = Concat<axis=1>(cls, t)  p = {positions}  y = Add(j, p)"""
    return graph(
        [1, 3, height, width],
        body,
        k=weights(6, 3, 8, 8),
        flat=[1, 6, h * w],
        cls=weights(1, tokens, 6),
        **{"rows": table[0], "ids": [range(tokens + h * w)]} if indexed else {"table": table},
    )


@pytest.mark.parametrize("how", ["bicubic", "bilinear", "bicubic-antialias", "bilinear-antialias"])
@pytest.mark.parametrize("form", [{}, {"tokens": 5}, {"indexed": True}], ids=str)
def test_a_learned_grid_is_resized_as_torch_would(how, form):
    build = functools.partial(vit, how=how, **form)
    traced = {"height": 32, "width": 32}
    assert_repaired(build, [*SIZES, traced], assume={"position-grid": how})


def test_a_grid_is_resized_along_one_axis_too():
    assert_repaired(vit, SIZES, free=["width"], assume={"position-grid": "bicubic"})


@pytest.mark.parametrize("indexed", [False, True])
def test_a_learned_grid_is_never_resized_unasked(indexed):
    finding, report = refusal(functools.partial(vit, indexed=indexed))
    assert ("position-table" if indexed else "folded-constant") in codes(report, "refused")
    assert finding.code == "position-grid" and "position-grid=bicubic" in finding.message


def test_one_axis_of_a_grid_is_not_cropped_unasked():
    model = graph([1, 6, 7, 7], "y = Add(x, grid)", grid=weights(1, 6, 7, 7))
    assert refusal(model, shapes=[1, 6, 7, -1])[0].code == "position-table"
    assert not refusal(model, shapes=[1, 6, -1, -1])[1].suggestion


def test_tables_beside_an_input_of_fixed_size_are_no_grids():
    def build(seq=12):
        body = "p = Gather(table, ids)  r = Gather(table, one)  a = Sum(f, p, r)  y = MatMul(x, a)"
        stored = {"table": weights(5, 4), "ids": [range(5)], "one": 1}
        return graph(f"float[1,{seq},5] x, float[1,5,4] f", body, **stored)

    assert_repaired(build, [{"seq": 7}])


def test_a_grid_is_folded_again_at_a_new_fixed_size():
    options = {"shapes": {"x": [1, 3, 48, 24]}, "assume": {"position-grid": "bicubic"}}
    fixed, truth = onnxfix.repair(vit(), **options), vit(48, 24)
    assert not {"Resize", "Shape"} & set(operators(fixed))
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


def test_what_the_source_does_may_be_said_where_the_file_needs_no_answer():
    model = graph([1, 3, 8, 8], "y = Relu(x)")
    report = onnxfix.repair_with_report(model, assume={"position-grid": "bicubic"})[1]
    assert "unused-assumption" in codes(report, "note")
    with pytest.raises(onnxfix.InputError):
        onnxfix.repair(model, assume={"position-grid": "cubic"})


# Windows


def attend(name, source, bias="Identity"):
    return f"""{name}k = Transpose<perm=[0,2,1]>({source})  {name}s = MatMul({source}, {name}k)
        {name}b = {bias}({name}s{", bias" * (bias == "Add")})
        {name}p = Softmax({name}b)  {name} = MatMul({name}p, {source})"""


def roll(name, source, count):
    body = ""
    for axis, result in ((1, f"{name}1"), (2, name)):
        body += f"""{result}a = Slice({source}, {count}, end, axis{axis})
            {result}b = Slice({source}, zero, {count}, axis{axis})
            {result} = Concat<axis={axis}>({result}a, {result}b) """
        source = result
    return body


def swin(height=32, width=32, *, window=4, regions=False):
    h, w, shift = height // 2, width // 2, window // 2
    numbers = [np.digitize(np.arange(n), [n - window, n - shift]) for n in (h, w)]
    region = (3 * numbers[0][:, None] + numbers[1]).astype(np.float32)
    cut = [h // window, window, w // window, window]
    cells = region.reshape(cut).transpose(0, 2, 1, 3).reshape(-1, window**2)
    mask = np.where(cells[:, None] == cells[..., None], 0.0, -100.0)
    masking = """g = Reshape(region, cut1)  h = Transpose<perm=[0,2,1,3]>(g)
        column = Reshape(h, tall)  row = Reshape(h, wide)  same = Equal(column, row)
        mask = Where(same, nothing, low)"""
    body = f"""c = Conv<strides=[2,2]>(x, k)  m = Transpose<perm=[0,2,3,1]>(c)
        {roll("r", "m", "shift")}  {masking * regions}
        a = Reshape(r, cut)  b = Transpose<perm=[0,1,3,2,4,5]>(a)  t = Reshape(b, tokens)
        u = Transpose<perm=[0,2,1]>(t)  s = MatMul(t, u)  s1 = Add(s, bias)  s2 = Add(s1, mask)
        p = Softmax(s2)  o = MatMul(p, t)  d = Reshape(o, windows)
        e = Transpose<perm=[0,1,3,2,4,5]>(d)  f = Reshape(e, map)  {roll("n", "f", "back")}
        y = Add(m, n)"""
    count = len(cells)
    stored = {"region": region, "cut1": cut, "nothing": 0.0, "low": -100.0}
    stored |= {"tall": [count, window**2, 1], "wide": [count, 1, window**2]}
    return graph(
        [1, 3, height, width],
        body,
        k=weights(3, 3, 2, 2) / 4,
        bias=weights(window**2, window**2),
        cut=[1, *cut, 3],
        tokens=[count, window**2, 3],
        windows=[1, cut[0], cut[2], window, window, 3],
        map=[1, h, w, 3],
        **{"shift": [shift], "back": [-shift], "zero": [0], "end": [END]},
        **{"axis1": [1], "axis2": [2]},
        **stored if regions else {"mask": mask},
    )


@pytest.mark.parametrize("form", [{}, {"window": 8}, {"regions": True}], ids=str)
def test_shifted_windows_at_every_multiple_and_a_guard_elsewhere(form):
    sizes = [{"height": 48, "width": 80}, {"height": 64, "width": 32}]
    fixed, report = assert_repaired(functools.partial(swin, **form), sizes)
    step = 2 * form.get("window", 4)
    assert [(a.limits.multiple_of, a.limits.min) for a in report.axes] == [(step, 2 * step)] * 2
    stops(fixed, height=33, width=32)
    stops(fixed, height=step, width=32)


def test_a_roll_by_half_the_map_follows_it():
    def build(height=22, width=22):
        stored = {"half": [-(height // 2)], "zero": [0], "end": [END], "axis1": [1], "axis2": [1]}
        return graph(
            [1, height, width],
            f"{roll('r', 'x', 'half').partition('ra =')[0]} y = Neg(r1)",
            **stored,
        )

    assert_repaired(build, ODD)


def test_a_mask_whose_last_window_differs_with_no_shift_is_refused():
    def build(height=16, width=16):
        count = (height // 4, width // 4)
        mask = np.zeros((*count, 16, 16))
        mask[-1, :, :, 12:] = mask[:, -1, :, 3::4] = -100
        body = f"""a = Reshape(x, cut)  b = Transpose<perm=[0,1,3,2,4,5]>(a)  t = Reshape(b, tokens)
            {attend("y", "t", "Add")}"""
        cut = [1, count[0], 4, count[1], 4, 2]
        shape = [1, height, width, 2]
        return graph(shape, body, cut=cut, tokens=[-1, 16, 2], bias=mask.reshape(-1, 16, 16))

    assert refusal(build)[0].code == "folded-constant"


def patches(height=16, width=16, *, stages=2):
    """Attention across the patches of 2 by 2, for each place within one."""
    body, shapes, source = "", {}, "x"
    for k in range(stages):
        h, w = height >> k + 1, width >> k + 1
        body += f"""a{k} = Reshape({source}, cut{k})  b{k} = Transpose<perm=[0,3,5,2,4,1]>(a{k})
            t{k} = Reshape(b{k}, tokens{k})  {attend(f"o{k}", f"t{k}")}
            c{k} = Reshape(o{k}, apart{k})  d{k} = Transpose<perm=[0,5,3,1,4,2]>(c{k})
            e{k} = Reshape(d{k}, map{k})  m{k} = MaxPool<kernel_shape=[2,2], strides=[2,2]>(e{k})"""
        shapes |= {f"cut{k}": [1, 3, h, 2, w, 2], f"tokens{k}": [4, h * w, 3]}
        shapes |= {f"apart{k}": [1, 2, 2, h, w, 3], f"map{k}": [1, 3, 2 * h, 2 * w]}
        source = f"m{k}"
    return graph([1, 3, height, width], f"{body}  y = Relu({source})", **shapes)


@pytest.mark.parametrize("stages", [2, 3])
def test_the_piece_that_is_the_same_in_two_stages_stays(stages):
    report = assert_repaired(functools.partial(patches, stages=stages), SIZES)[1]
    assert taken(report, "ambiguous-split") == {"piece0"}


def test_attention_across_patches_with_no_other_evidence_is_a_question():
    assert refusal(functools.partial(patches, stages=1))[0].code == "ambiguous-split"


def areas(height=16, width=16, *, rows=None):
    count = height // rows if rows else 4
    body = f"""f = Reshape(x, flat)  t = Reshape(f, areas)  {attend("o", "t")}
        m = Reshape(o, map)  y = Add(x, m)"""
    shape = [1, height, width, 3]
    cells = height * width
    return graph(shape, body, flat=[1, cells, 3], areas=[count, cells // count, 3], map=shape)


@pytest.mark.parametrize("traced", [16, 10])
def test_a_flattened_map_keeps_its_number_of_areas(traced):
    build = functools.partial(areas, height=traced, width=traced)
    model, shapes = build(), {"x": [1, "height", "width", 3]}
    fixed, truth = onnxfix.repair(model, shapes=shapes), areas(6, 22)
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


def test_areas_may_be_said_to_be_a_number_of_rows():
    assert_repaired(functools.partial(areas, rows=4), SIZES, assume={"ambiguous-split": "piece0"})


def last_stage(height=16, width=16, *, stride=4):
    body = f"""a = Reshape(x, cut)  b = Transpose<perm=[0,2,4,3,5,1]>(a)  t = Reshape(b, tokens)
        {attend("y", "t", "Add")}
        m = AveragePool<kernel_shape=[{stride},{stride}], strides=[{stride},{stride}]>(x)
        f = Reshape(m, flat)  g = Transpose<perm=[0,2,1]>(f)  {attend("z", "g")}"""
    return graph(
        [1, 3, height, width],
        body,
        "float y, float z",
        cut=[1, 3, height // 4, 4, width // 4, 4],
        tokens=[-1, 16, 3],
        flat=[1, 3, -1],
        bias=weights(16, 16),
    )


def test_attention_over_a_map_as_large_as_a_window_is_a_question():
    assert refusal(last_stage)[0].code == "lone-window"
    assert_repaired(last_stage, SIZES, assume={"lone-window": "as-written"})
    assert_repaired(functools.partial(last_stage, stride=2), SIZES)


def unshifted_stage(height=32, width=32):
    """A shifted stage, and then one whose map is a single window at the traced size."""
    body = f"""q = MaxPool<kernel_shape=[8,8], strides=[8,8]>(x)
        qh = Shape<start=2, end=3>(q)  qw = Shape<start=3>(q)
        nh = Div(qh, four)  nw = Div(qw, four)  cut2 = Concat<axis=0>(front, nh, four, nw, four)
        q1 = Reshape(q, cut2)  q2 = Transpose<perm=[0,2,4,3,5,1]>(q1)  q3 = Reshape(q2, tokens2)
        {attend("z", "q3", "Add")}"""
    stored = {"front": [1, 3], "four": [4], "tokens2": [-1, 16, 3]}
    model = swin(height, width)
    stage = graph([1, 3, height, width], body, "float z", bias=weights(16, 16), **stored).graph
    model.graph.node.extend(stage.node)
    model.graph.initializer.extend(tensor for tensor in stage.initializer if tensor.name in stored)
    model.graph.output.extend(stage.output)
    return model


def test_a_lone_window_that_is_not_shifted_is_a_question_along_each_axis():
    asked = [f.id for f in refusal(unshifted_stage)[1].findings if f.code == "lone-window"]
    assert asked == ["Reshape->q1:height", "Reshape->q1:width"]
    sizes = [{"height": 64, "width": 96}]
    assert_repaired(unshifted_stage, sizes, assume={"lone-window": "as-written"})


def test_a_lone_window_that_the_graph_counts_itself_is_followed():
    def build(height=8, width=8):
        body = f"""m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
            h = Shape<start=2, end=3>(m)  w = Shape<start=3>(m)
            nh = Div(h, four)  nw = Div(w, four)
            cut = Concat<axis=0>(lead, nh, four, nw, four)  a = Reshape(m, cut)
            b = Transpose<perm=[0,2,4,3,5,1]>(a)  t = Reshape(b, tokens)
            {attend("y", "t", "Add")}"""
        stored = {"lead": [1, 3], "four": [4], "tokens": [-1, 16, 3], "bias": weights(16, 16)}
        return graph([1, 3, height, width], body, **stored)

    assert_repaired(build, SIZES)


# Anchors


def detector(height=64, width=64):
    levels = []
    for k, stride in enumerate((1, 2)):
        counts = np.float32([height // stride, width // stride])
        centres = (np.indices(counts.astype(int)).reshape(2, -1).T.astype("f") + 0.5) / counts
        levels.append(np.hstack([centres[:, ::-1], np.full_like(centres, 0.05 * (k + 1))]))
    shares = np.concatenate(levels)[None]
    valid = ((shares > np.float32(0.01)) & (shares < np.float32(0.99))).all(-1, keepdims=True)
    anchors = np.where(valid, np.log(shares / (1 - shares)), np.finfo("f").max)
    body = """m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  a = Reshape(x, flat)
        b = Reshape(m, flat)  c = Concat<axis=2>(a, b)  t = Transpose<perm=[0,2,1]>(c)
        v = Mul(t, valid)  s = Add(v, anchors)  z = Sigmoid(s)  y = Add(z, v)"""
    stored = {"flat": [1, 4, -1], "valid": valid.astype("f"), "anchors": anchors}
    return graph([1, 4, height, width], body, **stored)


def test_anchors_and_their_mask_keep_their_margin():
    report = assert_repaired(detector, [*SIZES, {"height": 160, "width": 104}])[1]
    assert taken(report, "anchor-margin") == {"0.01"}


def test_anchors_with_no_blank_stop_where_there_would_be_one():
    model = detector(24, 24)
    fixed = onnxfix.repair(model, shapes={"x": [1, 4, "height", "width"]})
    truth = detector(48, 12)
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))
    stops(fixed, height=64, width=24)


def quantized_grid(height=20, width=20, *, normalised=False):
    cells = np.indices((height, width))[::-1].reshape(1, 2, -1) + 0.5
    scale = np.float32(0.004 if normalised else 0.0765)
    stored = np.round((cells / 20 if normalised else cells) / scale).clip(0, 255).astype(np.uint8)
    body = "f = Reshape(x, flat)  g = DequantizeLinear(grid, scale)  y = Add(f, g)"
    return graph([1, 2, height, width], body, flat=[1, 2, -1], grid=stored, scale=scale)


def test_a_quantized_grid_serves_smaller_images():
    fixed, _ = assert_repaired(quantized_grid, [{"height": 7, "width": 18}])
    stops(fixed, height=21, width=20)


def test_a_quantized_grid_of_shares_is_not_cropped():
    assert refusal(functools.partial(quantized_grid, normalised=True))[0].code == "position-grid"


# SAME padding


def same(height=16, width=16, *, half_folded=False):
    """Two strided layers, each behind a Pad."""
    body, stored, source, sizes = "", {}, "x", np.array([height, width])
    for k in range(2):
        total = -sizes % 2 + 1
        stored[f"pads{k}"] = [0, 0, *total // 2, 0, 0, *total - total // 2]
        if half_folded:
            stored |= {f"halves{k}": sizes / 2, f"sizes{k}": sizes * 1.0, "two": 2.0, "one": 1.0}
            stored |= {"zero": 0.0, "none": [0, 0]}
            body += f"""u{k} = Ceil(halves{k})  v{k} = Mul(u{k}, two)  w{k} = Add(v{k}, one)
                t{k} = Sub(w{k}, sizes{k})  c{k} = Clip(t{k}, zero)  h{k} = Div(c{k}, two)
                before{k} = Cast<to=7>(h{k})  all{k} = Cast<to=7>(c{k})
                after{k} = Sub(all{k}, before{k})
                made{k} = Concat<axis=0>(none, before{k}, none, after{k})"""
        body += f""" p{k} = Pad({source}, {"made" if half_folded else "pads"}{k})
            y{k} = Conv<strides=[2,2]>(p{k}, k)"""
        source, sizes = f"y{k}", (sizes + 1) // 2
    return graph([1, 2, height, width], f"{body}  y = Relu(y1)", k=weights(2, 2, 3, 3), **stored)


ODD = [{"height": 21, "width": 18}, {"height": 7, "width": 12}]


def test_half_folded_pads_show_that_they_are_same():
    assert_repaired(functools.partial(same, half_folded=True), ODD)
    report = onnxfix.repair_with_report(same(half_folded=True))[1]
    assert report.axes[0].evidence == "verified"


@pytest.mark.parametrize("traced", [16, 18, 17])
def test_a_pad_in_front_gets_the_formula_also_where_it_came_out_even(traced):
    shapes, truth = {"x": [1, 2, "height", "width"]}, same(**ODD[0])
    fixed = onnxfix.repair(same(traced, traced), shapes=shapes, assume={"same-padding": "same"})
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


def test_the_limit_covers_the_pads_that_came_out_even():
    fixed = onnxfix.repair(same(18, 18), shapes={"x": [1, 2, "height", "width"]})
    stops(fixed, height=20, width=18)
    truth = same(22, 14)
    assert_answers(fixed, feed(truth), run(truth, feed(truth)))


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"),
    [(3, 8, 1), (3, 2, 2), (2, 2, 1)],
    ids=["gaps", "dilated", "tiles"],
)
def test_same_is_restored_where_auto_pad_would_not_do_and_where_the_pads_were_0(
    kernel, stride, dilation
):
    def build(height=32, width=32):
        sizes = np.array([height, width])
        total = ((-(-sizes // stride) - 1) * stride + (kernel - 1) * dilation + 1 - sizes).clip(0)
        pads = [*(total // 2).tolist(), *(total - total // 2).tolist()]
        body = f"y = Conv<strides={[stride] * 2}, dilations={[dilation] * 2}, pads={pads}>(x, k)"
        return graph([1, 2, height, width], body, k=weights(2, 2, kernel, kernel))

    assert_repaired(build, [*ODD, {"height": 33, "width": 40}], assume={"same-padding": "same"})


def test_pads_that_may_be_same_with_the_odd_cell_in_front_limit_the_size():
    model = graph(
        [1, 2, 8, 8], "y = Conv<strides=[2,2], pads=[1,1,0,0]>(x, k)", k=weights(2, 2, 3, 3)
    )
    stops(onnxfix.repair(model, shapes=[1, 2, -1, -1]), height=9, width=8)


def test_a_refusal_that_same_padding_would_lift_says_so():
    report = refusal(same(), shapes={"x": [1, 2, 21, 21]})[1]
    assert report.suggestion == ("--shape", "x:1,2,21,21", "--assume", "same-padding=same")


def test_pads_that_the_graph_works_out_in_floats_are_followed():
    def build(height=16, width=16):
        body = """s = Shape<start=2>(x)  f = Cast<to=1>(s)  q = Div(f, two)  c = Ceil(q)
            m = Mul(c, two)  d = Sub(m, f)  after = Cast<to=7>(d)
            pads = Concat<axis=0>(none, after)  p = Pad(x, pads)
            o = MaxPool<kernel_shape=[2,2], strides=[2,2]>(p)  y = Reshape(o, flat)"""
        cells = -(-height // 2) * -(-width // 2)
        return graph([1, 2, height, width], body, two=2.0, none=[0] * 6, flat=[1, 2, cells])

    assert dims(assert_repaired(build, ODD)[0].graph.output[0])[2].startswith("((height+1)//2)")


# Numbers that follow the map


def rotary(height=8, width=8, *, stretched=False, op_type="Mul"):
    steps = (np.arange(n) * (8 / n if stretched else 1) for n in (height, width))
    angles = np.stack(np.meshgrid(*steps, indexing="ij"), -1)[..., None] * [1, 0.1]
    table = np.concatenate(
        [wave(angles).reshape(1, height, width, 4) for wave in (np.sin, np.cos)], 3
    )
    return graph([1, height, width, 8], f"y = {op_type}(x, table)", table=table)


def test_waves_over_a_map_may_be_stretched_with_it():
    stretched = functools.partial(rotary, stretched=True)
    assert refusal(stretched)[0].code == "ambiguous-step"
    assert_repaired(stretched, SIZES, assume={"ambiguous-step": "cells"})
    assert_repaired(stretched, SIZES, also=[stretched(10, 12), stretched(14, 9)])
    assert_repaired(rotary, SIZES, also=[rotary(10, 12)])
    report = assert_repaired(functools.partial(rotary, op_type="Add"), SIZES)[1]
    assert taken(report, "ambiguous-step") == {"step"}


def test_the_smallest_level_of_a_pyramid_is_sampled_like_the_others():
    def build(height=16, width=16):
        body = """m = AveragePool<kernel_shape=[8,8], strides=[8,8]>(x)
            u, v = Split<axis=3, num_outputs=2>(at)"""
        stored = {"at": weights(1, 3, 3, 2), "one": 1.0}
        for level, stride in (("x", 1), ("m", 8)):
            stored |= {f"w{level}": width // stride - 1.0, f"h{level}": height // stride - 1.0}
            body += f""" a{level} = Div(u, w{level})  b{level} = Div(v, h{level})
                g{level} = Concat<axis=3>(a{level}, b{level})
                s{level} = GridSample<align_corners=1>({level}, g{level})"""
        return graph([1, 2, height, width], f"{body}  y = Add(sx, sm)", **stored)

    assert_repaired(build, SIZES)


def test_a_gain_that_serves_every_level_is_not_the_size_of_the_smallest():
    def pyramid(large, height=20, width=20):
        body = f"""m = AveragePool<kernel_shape=[4,4], strides=[4,4]>(x)  k = ReduceMax(x)
            o = Mul(at, k)  g = Div(o, points)  a = GridSample(m, g)  b = {large}  y = Add(a, b)"""
        return graph([1, 2, height, width], body, at=weights(1, 3, 3, 2) / 4, points=4.0)

    assert_repaired(lambda height=20, width=20: pyramid("GridSample(x, g)", height, width), SIZES)
    with pytest.raises(onnxfix.RepairError, match="the scalar 4 equals"):
        onnxfix.repair(pyramid("Neg(a)"), shapes={"x": [1, 2, "height", "width"]})


def test_a_model_that_takes_the_least_of_its_traced_sizes_is_asked_about_each_number():
    def build(height=24, width=32):
        body = "least = ReduceMin(shape)  a = Div(x, least)  y = Mul(a, gain)"
        return graph([1, 3, height, width], body, shape=[height, width * 1.0], gain=24.0)

    finding, _ = refusal(build)
    assert finding.node == "Mul->y"
    assert_repaired(build, SIZES, assume={finding.id: "fixed"})


# Pools and resizes


def test_the_pools_of_a_pyramid_are_all_adaptive():
    def build(height=6, width=6):
        body = "g = GlobalAveragePool(x)  r = Resize(g, , , full)"
        for cells in (2, 3, 6):
            kernel = [height // cells, width // cells]
            body += f""" p{cells} = AveragePool<kernel_shape={kernel}, strides={kernel}>(x)
                r{cells} = Resize(p{cells}, , , full)"""
        shape = [1, 2, height, width]
        return graph(shape, f"{body}  y = Concat<axis=1>(x, r, r2, r3, r6)", full=shape)

    assert_repaired(build, [{"height": 12, "width": 18}])


def depth(height=28, width=28):
    body = "c = Conv<strides=[7,7]>(x, k)  u = Resize(c, , double)  y = Resize(u, , , full)"
    full = [1, 1, height // 7 * 7, width // 7 * 7]
    stored = {"k": weights(1, 3, 7, 7), "double": [1.0, 1, 2, 2], "full": full}
    return graph([1, 3, height, width], body, **stored)


@pytest.mark.parametrize("also", [[], [depth(35, 49), depth(56, 42)]], ids=len)
def test_a_resize_that_may_end_with_the_last_patch_is_limited_to_whole_patches(also):
    fixed, _ = assert_repaired(depth, [{"height": 21, "width": 42}], also=also)
    stops(fixed, height=30, width=28)


# Layouts


def channels_last(height=16, width=16, *, lead=()):
    body = "u = Identity(x)" if lead else "u = Unsqueeze(x, zero)"
    body += "  t = Transpose<perm=[0,3,1,2]>(u)  c = Conv(t, k)  y = Reshape(c, flat)"
    stored = {"zero": [0], "k": weights(4, 3, 1, 1), "flat": [4, height * width]}
    return graph([*lead, height, width, 3], body, **stored)


def test_the_height_of_a_lone_image_is_no_batch():
    assert not onnxfix.repair_with_report(channels_last())[1].axes
    report = onnxfix.repair_with_report(channels_last(), shapes=free_shapes(channels_last))[1]
    assert [axis.batch for axis in report.axes] == [False, False]


def test_rows_of_three_coordinates_still_get_a_batch():
    model = graph([2, 16, 3], "t = Transpose<perm=[0,2,1]>(x)  y = Conv(t, k)", k=weights(4, 3, 1))
    assert onnxfix.repair_with_report(model)[1].axes[0].batch


def test_channels_at_the_wrong_end_are_recognised():
    report = refusal(channels_last(lead=[1]), shapes={"x": ["batch", 3, "height", "width"]})[1]
    assert "other-layout" in codes(report, "note")
    assert report.suggestion == ("--shape", "x:batch,height,width,3")


def test_another_layout_that_is_no_valid_request_leaves_the_refusal_as_it_is():
    model = graph(
        "float[3,2,1] x, float[1] z",
        """flat = Flatten <axis = 0> (x)
        dense = MatMul(flat, w)
        y = Add(dense, z)""",
        w=weights(6, 4),
    )
    report = refusal(model, shapes={"x": [1, 2, "n"], "z": ["n"]})[1]
    assert "other-layout" not in codes(report, "note")
