"""Seeded nodes of each opset, against ONNX Runtime. ONNX's own cases have only the newest."""

import os

import numpy as np
import pytest
from onnx import helper

import dnnbind as db
from tests.onnx.models import assert_agree, assert_like_peer, floats, one_node

_SEEDS = int(os.environ.get("ONNX_SEEDS", "12"))
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def ints(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def any_floats(rng, low=1, high=4):
    return floats(rng, *ints(rng, 1, 5, rng.integers(low, high + 1)))


def some_axes(rng, rank, opset):
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)]
    return (axes - rank * rng.integers(0, 2, len(axes)) * (opset >= 11)).tolist()


def window(rng, rank, dilates=True):
    """Return the attributes of a window. ONNX Runtime takes no dilation with `auto_pad`."""
    taps = ints(rng, 1, 3, rank)
    fields = {"kernel_shape": taps, "strides": ints(rng, 1, 3, rank)}
    if rng.random() < 0.35:
        fields["strides"] = np.minimum(fields["strides"], taps).tolist()
        return fields | {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}
    fields["pads"] = [int(rng.integers(n)) for n in taps * 2]
    return fields | ({"dilations": ints(rng, 1, 2, rank)} if dilates else {})


def softmax(rng, opset):
    x = any_floats(rng, 2)
    name = pick(rng, "Softmax", "LogSoftmax", "Hardmax")
    return one_node(name, opset, x, axis=pick(rng, None, int(rng.integers(x.ndim))))


def clip(rng, opset):
    bounds = pick(rng, None, -0.5), pick(rng, None, 0.25)
    if opset < 11:
        return one_node("Clip", opset, any_floats(rng), min=bounds[0], max=bounds[1])
    arrays = (each and np.float32(each) for each in bounds)
    return one_node("Clip", opset, any_floats(rng), *arrays, given=pick(rng, 1, 3))


def pad(rng, opset):
    x = floats(rng, *ints(rng, 5, 7, rng.integers(1, 4)))
    mode = pick(rng, "constant", "edge", "reflect")
    pads = ints(rng, -1, 2, 2 * x.ndim)
    if opset < 11:
        return one_node("Pad", opset, x, pads=pads, mode=mode, value=1.5)
    if opset < 18:
        return one_node("Pad", opset, x, pads, np.float32(2), mode=mode, given=pick(rng, 1, 3))
    axes = some_axes(rng, x.ndim, opset)
    return one_node("Pad", opset, x, pads[: 2 * len(axes)], None, axes, mode=mode)


def split(rng, opset):
    x, sizes = floats(rng, 6, 6), pick(rng, None, [1, 0, 5])
    fields = {"axis": pick(rng, 0, 1, -1 if opset >= 11 else 1), "outputs": 3}
    if opset < 13:
        return one_node("Split", opset, x, split=sizes, **fields)
    if opset >= 18 and not sizes:
        return one_node("Split", opset, floats(rng, 7, 8), num_outputs=3, **fields)
    return one_node("Split", opset, x, sizes, **fields)


def squeeze(rng, opset):
    name, x = pick(rng, "Squeeze", "Unsqueeze"), floats(rng, 1, 3, 1, 2)
    axes = pick(rng, [0], [2, 0], [-2] if opset >= 11 else [2], None if name == "Squeeze" else [4])
    is_input = opset >= 13 and axes
    return one_node(name, opset, x, axes) if is_input else one_node(name, opset, x, axes=axes)


def slices(rng, opset):
    x = any_floats(rng)
    axes = some_axes(rng, x.ndim, opset)
    starts, ends = ([pick(rng, *range(-7, 8), 2**62, -(2**62)) for _ in axes] for _ in range(2))
    if opset < 10:
        return one_node("Slice", opset, x, starts=starts, ends=ends, axes=axes)
    steps = [pick(rng, 1, 2, -1, -3) for _ in axes]
    return one_node("Slice", opset, x, starts, ends, axes, steps, given=pick(rng, 1, 3))


def reduction(rng, opset):
    kinds = "Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare"
    name, x = f"Reduce{pick(rng, *kinds)}", abs(any_floats(rng)) + 1
    x = (3 * x).astype("int32") if name[6:] in ("Sum", "Max", "L1") and rng.random() < 0.5 else x
    axes, keepdims = pick(rng, None, some_axes(rng, x.ndim, opset)), pick(rng, None, 0, 1)
    if opset < (13 if name == "ReduceSum" else 18):
        return one_node(name, opset, x, axes=axes, keepdims=keepdims)
    return one_node(name, opset, x, axes, keepdims=keepdims)


def top_k(rng, opset):
    x = rng.integers(0, 9, (4, 7)).astype("float32")
    if opset < 10:
        return one_node("TopK", opset, x, k=3, axis=pick(rng, 0, 1), outputs=2)
    largest = pick(rng, 0, 1) if opset >= 11 else None
    return one_node("TopK", opset, x, [3], largest=largest, outputs=2, given=pick(rng, 1, 2))


def resize(rng, opset):
    x = floats(rng, 1, 2, *ints(rng, 3, 9, 2))
    scales = np.float32([1, 1, *(pick(rng, 1, 2, 3, 0.5, 0.75, 1.5, 2.4) for _ in range(2))])
    if opset < 11:
        name, scales = ("Resize", scales) if opset == 10 else ("Upsample", np.maximum(scales, 1))
        return one_node(name, opset, x, scales, mode=pick(rng, "nearest", "linear"))
    rules = "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
    fields = {
        "mode": pick(rng, "nearest", "linear", "cubic"),
        "coordinate_transformation_mode": pick(
            rng, *rules, *["half_pixel_symmetric"] * (opset > 18)
        ),
        "nearest_mode": pick(rng, None, "round_prefer_ceil", "floor", "ceil"),
    }
    if fields["mode"] == "cubic":
        fields |= {"cubic_coeff_a": pick(rng, None, -0.5), "exclude_outside": pick(rng, 0, 1)}
    nothing = np.float32([])
    if rng.random() < 0.5:
        return one_node("Resize", opset, x, nothing, scales, **fields)
    return one_node("Resize", opset, x, nothing, nothing, [1, 2, *ints(rng, 2, 14, 2)], **fields)


def convolution(rng, opset):
    rank, groups = pick(rng, 1, 2, 2, 3), pick(rng, 1, 2)
    fields, x = window(rng, rank), floats(rng, 2, 4, *ints(rng, 5, 8, rank))
    w, bias = floats(rng, 6, 4 // groups, *fields["kernel_shape"]), pick(rng, None, floats(rng, 6))
    return one_node("Conv", opset, x, w, bias, group=groups, **fields)


def transposed_convolution(rng, opset):
    rank, groups = pick(rng, 1, 2), pick(rng, 1, 2)
    fields, x = window(rng, rank), floats(rng, 2, 4, *ints(rng, 5, 8, rank))
    if "pads" in fields and rng.random() < 0.4:
        del fields["pads"]
        whole = (np.array(x.shape[2:]) - 1) * fields["strides"] + 1
        whole += (np.array(fields["kernel_shape"]) - 1) * fields["dilations"]
        fields["output_shape"] = (whole - ints(rng, 0, 1, rank)).tolist()
    elif "pads" in fields:
        fields["output_padding"] = [int(rng.integers(n)) for n in fields["strides"]]
    w, bias = floats(rng, 4, 6 // groups, *fields["kernel_shape"]), pick(rng, None, floats(rng, 6))
    return one_node("ConvTranspose", opset, x, w, bias, group=groups, **fields)


def pool(rng, opset):
    rank, name = pick(rng, 1, 2, 3), pick(rng, "MaxPool", "AveragePool")
    fields = window(rng, rank, opset >= (10 if name == "MaxPool" else 19))
    if opset >= 10 and "pads" in fields:
        fields["ceil_mode"] = pick(rng, 0, 1)
    if name == "MaxPool":
        fields |= {"outputs": pick(rng, 1, 2), "storage_order": pick(rng, 0, 1)}
    elif not fields.get("ceil_mode"):
        fields["count_include_pad"] = pick(rng, 0, 1)
    return one_node(name, opset, floats(rng, 2, 3, *ints(rng, 6, 9, rank)), **fields)


def einsum(rng, opset):
    equations = (
        "bhqd,bhkd->bhqk; ij,jk,kl->li; ...ij,...jk; iij,j->i; bij,b->ji; i,j; ij,ij->; ba,ac; "
        "b...c,cd->bd...; iji->j; abc->; bqc,bchw->bqhw"
    )
    equation, sizes = pick(rng, *equations.split("; ")), {".": 2}
    terms = equation.partition("->")[0].replace("...", "..").split(",")
    shapes = [[sizes.setdefault(n, int(rng.integers(1, 5))) for n in term] for term in terms]
    arrays = [floats(rng, *shape) for shape in shapes]
    if rng.random() < 0.3:
        arrays = [(4 * each).astype("int64") for each in arrays]
    return one_node("Einsum", max(opset, 12), *arrays, equation=equation, given=len(arrays))


def recurrence(rng, opset):
    name, gates = pick(rng, ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    direction = pick(rng, "forward", "reverse", "bidirectional")
    passes, is_lstm = 1 + (direction == "bidirectional"), name == "LSTM"
    shapes = (5, 3, 4), (passes, 6 * gates, 4), (passes, 6 * gates, 6), (passes, 12 * gates)
    arrays = [*(floats(rng, *shape) / 2 for shape in shapes), pick(rng, None, np.int32([5, 2, 4]))]
    arrays += [floats(rng, passes, 3, 6) for _ in range(1 + is_lstm)]
    arrays += [floats(rng, passes, 18)] * (is_lstm and rng.random() < 0.5)
    fields = {"direction": direction, "hidden_size": 6, "outputs": 2 + is_lstm}
    if name == "GRU":
        fields["linear_before_reset"] = pick(rng, 0, 1)
    if name == "RNN":
        fields["activations"] = [pick(rng, "Tanh", "Relu")] * passes
    return one_node(name, opset, *arrays, **fields)


def suppression(rng, opset):
    boxes, scores = rng.random((2, 40, 4), "float32"), rng.random((2, 3, 40), "float32")
    limits = [pick(rng, 0, 3, 2**62)], np.float32([0.4]), pick(rng, None, np.float32([0.5]))
    fields = {"center_point_box": pick(rng, 0, 1), "given": 2}
    return one_node("NonMaxSuppression", max(opset, 10), boxes, scores, *limits, **fields)


def roi_align(rng, opset):
    starts = 20 * rng.random((5, 2), "float32") - 3
    rois = np.hstack([starts, starts + 14 * rng.random((5, 2), "float32")])
    arrays = floats(rng, 2, 3, 9, 11), rois, rng.integers(0, 2, 5)
    fields = {"output_height": 2, "output_width": 3, "sampling_ratio": pick(rng, 0, 2)}
    return one_node(
        "RoiAlign", min(max(opset, 10), 21), *arrays, spatial_scale=0.5, **fields, given=3
    )


def gather(rng, opset):
    x, opset = floats(rng, 4, 5, 4), max(opset, 12)
    name, shape = pick(rng, ("Gather", ()), ("Gather", (2, 3)), ("GatherElements", (3, 2, 4)))
    if rng.random() < 0.3:
        indices = rng.integers(-4, 4, (4, 3, 2))
        return one_node("GatherND", opset, x, indices, batch_dims=pick(rng, 0, 1), given=2)
    indices, fields = rng.integers(-4, 4, shape), {"given": pick(rng, 1, 2)}
    return one_node(name, opset, x, indices, axis=pick(rng, 0, 1, -1), **fields)


def scatter(rng, opset):
    x, reduction = floats(rng, 4, 5, 4), pick(rng, "add", "mul", "max", "min")
    if rng.random() < 0.5:
        arrays = x, rng.integers(-4, 4, (3, 3, 2)), floats(rng, 3, 3, 4)
        return one_node("ScatterND", 18, *arrays, reduction=reduction, given=3)
    arrays = x, rng.integers(-4, 4, (3, 4, 2)), floats(rng, 3, 4, 2)
    return one_node("ScatterElements", 18, *arrays, reduction=reduction, axis=-2, given=3)


def norm(rng, opset):
    x, vectors = floats(rng, 2, 4, 3, 5), [abs(floats(rng, 4)) + 0.5 for _ in range(4)]
    return pick(
        rng,
        one_node("BatchNormalization", opset, pick(rng, x, x[..., 0, 0]), *vectors),
        one_node("InstanceNormalization", opset, x, *vectors[:2], epsilon=0.1),
        one_node("LayerNormalization", 17, x, floats(rng, 3, 5), axis=2),
        one_node("LayerNormalization", 17, x, x[0, 0, 0], x[0, 0, 1], outputs=3),
        one_node("LpNormalization", min(opset, 21), x, axis=1, p=pick(rng, 1, 2)),
        one_node("LRN", opset, x, size=3, alpha=0.5),
        one_node("MeanVarianceNormalization", opset, x),
    )


def function(rng, opset):
    """ONNX's definitions of these are for a newer opset than the model's."""
    name = pick(rng, "Selu", "Softsign", "Shrink", "ThresholdedRelu", "Celu")
    return one_node(name, min(max(opset, 12), 21), any_floats(rng))


FAMILIES = (
    *(softmax, clip, pad, split, squeeze, slices, reduction, top_k, resize, convolution),
    *(transposed_convolution, pool, einsum, recurrence, suppression, roi_align, gather, scatter),
    *(norm, function),
)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_family_agrees_in_each_opset(family, device):
    opsets = 9, 10, 11, 13, 18, 19, 22
    for seed in range(_SEEDS * (4 if device == "cpu" else 1)):
        model, feed = family(np.random.default_rng(seed), opsets[seed % len(opsets)])
        assert_like_peer(model, feed, tolerance=2e-5)


@pytest.mark.parametrize("source", [*INTEGERS[::3], "int64", "uint64", "float32"])
def test_a_cast_to_an_integer_truncates_and_wraps(source, device):
    rng = np.random.default_rng(0)
    if source == "float32":
        x = np.float32([0.5, 1.5, 2.99, 126.7, -0.9])
    else:
        x = rng.integers(0, 2**64, 64, "uint64").astype(source)
    for target in ("int8", "uint16", "int32", "int64", "uint64"):
        model, feed = one_node("Cast", 13, x, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))
        assert_agree(db.onnx.load(model)(**feed), [x.astype(target)])


@pytest.mark.parametrize(
    ("name", "opset", "arrays", "attributes"),
    [
        ("Shrink", 9, [np.uint8([7, 2, 1])], {"lambd": 2.5, "bias": 1.5}),
        ("Trilu", 14, [np.ones((2, 3), bool)], {"upper": 0}),
        ("Hardmax", 13, [np.zeros((2, 0), "float32")], {}),
        (
            "RNN",
            14,
            [*np.ones((3, 1, 1, 1), "float32"), None, np.int32([0]), np.ones((1, 1, 1), "float32")],
            {"hidden_size": 1, "outputs": 2},
        ),
    ],
)
def test_an_unusual_node_agrees(name, opset, arrays, attributes, device):
    assert_like_peer(*one_node(name, opset, *arrays, **attributes))


def test_a_blank_output_still_takes_its_part():
    model, feed = one_node("Split", 13, np.arange(6), outputs=2)
    model.graph.node[0].output.append("")
    assert [each.tolist() for each in db.onnx.load(model)(**feed)] == [[0, 1], [2, 3]]


def test_integer_division_and_powers_are_exact(device):
    a, b = np.int64([7, -7, 7, -7, 2**62 + 1]), np.int64([2, 2, -2, -2, 3])
    model, feed = one_node("Div", 14, a, b, given=2)
    assert db.onnx.load(model)(**feed)[0].tolist() == [3, -3, -3, 3, (2**62 + 1) // 3]
    model, feed = one_node("Pow", 15, np.int64([3, -5]), np.int32([39, 27]), given=2)
    assert db.onnx.load(model)(**feed)[0].tolist() == [3**39, (-5) ** 27]


@pytest.mark.parametrize(
    ("name", "indices", "updates"),
    [
        ("Gather", [3], None),
        ("GatherElements", [[0, -4]], None),
        ("GatherND", [[0, 2]], None),
        ("ScatterElements", [[3, 0]], [[1, 1]]),
        ("ScatterND", [[0, -3]], [1]),
    ],
)
@pytest.mark.parametrize("given", [1, 2])
def test_an_index_out_of_range_is_an_error(name, indices, updates, given, device):
    rest = [] if updates is None else [np.float32(updates)]
    model, feed = one_node(name, 18, np.zeros((3, 2), "float32"), indices, *rest, given=given)
    with pytest.raises(IndexError, match=r"out of (range|bounds)"):
        db.onnx.load(model)(**feed)
