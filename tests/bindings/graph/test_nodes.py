"""Each kind of node against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from dnnbind.bindings import cudnn
from tests.helpers.graphs import Trial, assert_near
from tests.helpers.support import torch_conv

pytestmark = pytest.mark.gpu


@pytest.fixture
def t():
    return Trial()


# ---- Convolutions


def conv_inputs(t, dtype="float16", layout="NHWC", size=(12, 10), taps=(3, 3), groups=1, std=1):
    x = t.normal((2, 32, *size), dtype, layout, std)
    return x, t.normal((48, 32 // groups, *taps), dtype, layout, std / 8)


def test_a_convolution_with_its_bias_and_activation(t):
    (x, xv), (w, wv), g = *conv_inputs(t), t.graph
    b, bv = t.normal((1, 48, 1, 1), layout="NHWC")
    y = g.pointwise("SWISH_FWD", g.pointwise("ADD", g.convolution(x, w, padding=1), b))
    assert g.output(y, "float16") is y
    assert (y.shape, y.strides, y.layout) == ((2, 48, 12, 10), (5760, 1, 480, 48), "NHWC")
    t.check({y: functional.silu(functional.conv2d(xv, wv, padding=1) + bv)})


@pytest.mark.parametrize(
    ("dtype", "layout", "size", "taps", "window"),
    [
        ("float16", "NHWC", (12, 10), (3, 2), {"stride": (2, 1), "padding": (1, 0), "flip": True}),
        ("bfloat16", "NHWC", (40,), (5,), {"stride": 2, "padding": 2, "dilation": 2}),
        ("float32", "NCHW", (9, 9), (3, 3), {"padding": ((0, 2), (1, 0)), "groups": 4}),
        ("float16", "NHWC", (9, 9), (3, 3), {"padding": ((0, 2), (1, 0))}),
        ("float64", None, (5, 6, 4), (2, 3, 1), {}),
    ],
)
@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
def test_the_three_convolutions(kind, dtype, layout, size, taps, window):
    t = Trial("float64" if dtype == "float64" else "float32")
    (x, xv), (w, wv) = conv_inputs(t, dtype, layout, size, taps, window.get("groups", 1))
    yv = torch_conv(xv.requires_grad_(), wv.requires_grad_(), **window)
    (dy, dyv), g = t.normal(yv.shape, dtype, layout), t.graph
    dxv, dwv = torch.autograd.grad(yv, (xv, wv), dyv)
    if kind == "fprop":
        t.check({g.output(g.convolution(x, w, **window), dtype): yv})
    elif kind == "dgrad":
        t.check({g.output(g.convolution_backward_data(dy, w, x.shape, **window), dtype): dxv})
    else:
        t.check({g.output(g.convolution_backward_filter(x, dy, w.shape, **window), dtype): dwv})


def test_an_epilogue_on_a_1d_convolution(t):
    (x, xv), (w, wv), g = *conv_inputs(t, size=(40,), taps=(3,)), t.graph
    b, bv = t.normal((48, 1), "float32")
    y = g.pointwise("TANH_FWD", g.pointwise("ADD", b, g.convolution(x, w)))
    t.check({g.output(y, "float16"): (functional.conv1d(xv, wv) + bv).tanh()})


@pytest.mark.parametrize("compute_dtype", ["float32", "int32"])
def test_an_int8_convolution_is_exact_and_its_scaled_result_saturates(compute_dtype):
    t = Trial(compute_dtype)
    (x, xv), (w, wv), g = *conv_inputs(t, "int8", std=40), t.graph
    # Powers of two keep the products exact, and the offset keeps them from ties.
    scale, sv = t.given(2.0 ** t.rng.integers(-7, -3, (1, 48, 1, 1)), "float32")
    y = g.pointwise("ADD", g.pointwise("MUL", g.convolution(x, w, padding=1), scale), 2**-9)
    exact = functional.conv2d(xv, wv, padding=1) * sv + 2**-9
    assert exact.max() > 127
    t.check({g.output(y, "int8"): exact.round().clamp(-128, 127)})


def test_int8_sums_stay_int32(t):
    (x, xv), (w, wv), g = *conv_inputs(t, "int8", std=60), t.graph
    y = g.output(g.convolution(x, w))
    assert y.dtype == "int32"
    t.check({y: functional.conv2d(xv, wv)})


def test_an_int32_graph_keeps_integers_exact():
    t = Trial("int32")
    (x, xv), (w, wv), g = *conv_inputs(t, "int8", std=60), t.graph
    y = g.output(g.pointwise("ADD", g.convolution(x, w), 2**25 + 1))
    t.check({y: functional.conv2d(xv, wv) + 2**25 + 1})


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_a_float8_convolution_with_its_amax(t, dtype):
    (x, xv), (w, wv), g = *conv_inputs(t, dtype), t.graph
    y, yv = g.pointwise("MUL", g.convolution(x, w), 0.75), functional.conv2d(xv, wv) * 0.75
    amax, stored = g.output(g.reduction("AMAX", y)), g.output(g.pointwise("MUL", y, 8), dtype)
    largest, result = t.results(amax, stored)
    assert_near(largest, yv.abs().amax().reshape(1, 1, 1, 1), 2e-3)
    assert_near(result, yv * 8, 2**-4 if dtype == "float8_e4m3fn" else 2**-3)


# ---- Matrices


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "float8_e4m3fn"])
def test_a_product_with_a_transpose_and_a_bias(t, dtype):
    std, g = 20 if dtype == "int8" else 1, t.graph
    a, av = t.normal((3, 48, 32), dtype, std=std)
    b, bv = t.normal((32, 64), dtype, std=std, strides=(1, 32))
    bias, biasv = t.normal((64,), "float32")
    y = g.output(g.pointwise("ADD", g.matmul(a, b), bias))
    t.check({y: av @ bv + biasv}, 1e-3 if "float8" in dtype else None)


@pytest.mark.parametrize("batch", [(2, 3), (1, 1), ()])
def test_a_product_with_two_batch_axes(t, batch):
    (a, av), (b, bv), g = t.normal((2, 3, 48, 32)), t.normal((*batch, 32, 64)), t.graph
    t.check({g.output(g.pointwise("RELU_FWD", g.matmul(a, b)), "float16"): (av @ bv).relu()})


def test_a_prologue_and_two_outputs(t):
    (a, av), (b, bv), g = t.normal((64, 32)), t.normal((32, 128)), t.graph
    y, yv = g.matmul(g.pointwise("ABS", a, dtype="float16"), b), av.abs() @ bv
    gelu = g.pointwise("GELU_FWD", y)
    t.check({g.output(y, "float16"): yv, g.output(gelu, "float16"): functional.gelu(yv)})


@pytest.mark.parametrize("axis", [-1, -2])
def test_sums_of_a_product(t, axis):
    (a, av), (b, bv), g = t.normal((2, 64, 32)), t.normal((2, 32, 128)), t.graph
    y = g.reduction("ADD", g.pointwise("RELU_FWD", g.matmul(a, b)), axis)
    t.check({g.output(y): (av @ bv).relu().sum(axis, keepdim=True)})


def test_float32_is_exact_unless_the_options_allow_tf32(t):
    (x, xv), (w, wv), g = *conv_inputs(t, "float32"), t.graph
    y = g.output(g.pointwise("SIGMOID_FWD", g.convolution(x, w)))
    assert not any(cudnn.NumericalNote.TENSOR_CORE in each.notes for each in g.engines())
    t.check({y: functional.conv2d(xv, wv).sigmoid()})
    with db.options(tf32=True):
        assert any(cudnn.NumericalNote.TENSOR_CORE in each.notes for each in g.engines())


def test_reshapes_of_an_input_and_of_a_result(t):
    (a, av), (b, bv), g = t.normal((4, 16, 2, 16)), t.normal((32, 128)), t.graph
    y = g.reshape(g.matmul(g.reshape(a, (-1, 32)), b), (4, 16, 8, 16))
    t.check({g.output(y, "float16"): (av.reshape(-1, 32) @ bv).reshape(4, 16, 8, 16)})


# ---- Pointwise nodes and reductions

ACTIVATIONS = {
    "RELU": torch.relu,
    "TANH": torch.tanh,
    "SIGMOID": torch.sigmoid,
    "ELU": functional.elu,
    "GELU": functional.gelu,
    "SOFTPLUS": functional.softplus,
    "SWISH": functional.silu,
    "GELU_APPROX_TANH": lambda x: functional.gelu(x, approximate="tanh"),
}
POSITIVE = {"LOG": torch.log, "RSQRT": torch.rsqrt, "SQRT": torch.sqrt, "POW": torch.pow}
POSITIVE |= {"RECIPROCAL": torch.reciprocal, "DIV": torch.div, "TAN": torch.tan}
BINARY = {
    "ADD": torch.add,
    "ADD_SQUARE": lambda a, b: a + b * b,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "MOD": torch.fmod,
    "MUL": torch.mul,
    "SUB": torch.sub,
    "ATAN2": torch.atan2,
    "CMP_NEQ": torch.ne,
}
UNARY = {"IDENTITY": torch.clone} | {f"{name}_FWD": each for name, each in ACTIVATIONS.items()}


def gradient_of(function):
    return lambda dy, x: torch.autograd.grad(function(x.requires_grad_()), x, dy)[0]


@pytest.mark.parametrize("name", cudnn.PointwiseMode.__members__)
def test_every_pointwise_mode(t, name):
    shape, keywords = (3, 5, 7, 16), {}
    function = (POSITIVE | BINARY | UNARY).get(name)
    function = function or getattr(torch, name.removeprefix("CMP_").lower(), None)
    two = name in (*BINARY, "POW", "DIV") or name.startswith("CMP") or name.endswith("_BWD")
    if name.startswith("LOGICAL"):
        inputs = [t.given(t.rng.random(shape) < 0.5, "bool") for _ in range(2 - ("NOT" in name))]
    elif name in POSITIVE:
        inputs = [t.given(t.rng.uniform(0.2, 1.4, shape), "float32") for _ in range(1 + two)]
    else:  # with ties, and no zero
        count = 2 if name == "BINARY_SELECT" else 1 + two
        inputs = [
            t.given(t.rng.integers(-12, 12, shape) / 4 + 0.125, "float32") for _ in range(count)
        ]
    if name.endswith("_BWD"):
        function = gradient_of(ACTIVATIONS[name.removesuffix("_BWD")])
    elif name == "BINARY_SELECT":
        inputs.append(t.given(t.rng.random(shape) < 0.5, "bool"))
        function = lambda a, b, condition: torch.where(condition > 0, a, b)  # noqa: E731
    elif name == "GEN_INDEX":
        keywords = {"axis": -2}
        function = lambda x: torch.arange(7).reshape(7, 1).expand(shape)  # noqa: E731
    tensors, values = zip(*inputs, strict=True)
    y = t.graph.output(t.graph.pointwise(name, *tensors, **keywords))
    # The GPU's own tanh has 11 bits.
    t.check({y: function(*values)}, 1e-3 if "TANH" in name else None)


@pytest.mark.parametrize(
    ("name", "parameters", "function"),
    [
        ("RELU", {"upper_clip": 1.5}, lambda x: x.clamp(0, 1.5)),
        ("RELU", {"lower_clip": -0.5, "upper_clip": 1}, lambda x: x.clamp(-0.5, 1)),
        ("RELU", {"slope": 0.2}, lambda x: functional.leaky_relu(x, 0.2)),
        ("ELU", {"alpha": 0.3}, lambda x: functional.elu(x, 0.3)),
        ("SOFTPLUS", {"beta": 2}, lambda x: functional.softplus(x, 2)),
        ("SWISH", {"beta": 1.7}, lambda x: x * torch.sigmoid(1.7 * x)),
    ],
)
@pytest.mark.parametrize("direction", ["FWD", "BWD"])
def test_the_parameters_of_activations(t, name, parameters, function, direction):
    inputs = [t.normal((9, 32), "float32") for _ in range(1 + (direction == "BWD"))]
    tensors, values = zip(*inputs, strict=True)
    y = t.graph.output(t.graph.pointwise(f"{name}_{direction}", *tensors, **parameters))
    t.check({y: (function if direction == "FWD" else gradient_of(function))(*values)})


@pytest.mark.parametrize(
    ("shape", "layout", "other"),
    [
        ((33, 7), None, (33, 1)),
        ((4, 6, 24), None, (24,)),
        ((2, 16, 5, 3), "NHWC", (16, 1, 1)),
        ((2, 3, 5, 4, 8), None, ()),
    ],
)
def test_broadcasting_on_either_side(t, shape, layout, other):
    (x, xv), (b, bv), g = t.normal(shape, layout=layout), t.normal(other, "float32"), t.graph
    y = g.pointwise("SUB", 2, g.pointwise("MUL", b, g.pointwise("SUB", b, x)))
    t.check({g.output(y): 2 - bv * (bv - xv)})


@pytest.mark.parametrize(
    ("name", "function", "shape", "layout", "axes"),
    [
        ("ADD", torch.sum, (300, 77), None, 0),
        ("ADD", torch.sum, (5, 9, 640), None, -1),
        ("MIN", torch.amin, (4, 32, 9, 9), "NHWC", (0, 2, 3)),
        ("MAX", torch.amax, (4, 32, 9, 9), "NHWC", 1),
        ("AMAX", lambda x, *a: x.abs().amax(*a), (1000,), None, None),
        ("AVG", torch.mean, (40, 48), None, 1),
        ("AVG", torch.mean, (4, 6, 7, 8), "NCHW", (2, 3)),
        ("MAX", torch.amax, (9, 5, 16), None, 0),
        ("NORM1", lambda x, *a: x.abs().sum(*a), (6, 8, 16), None, (0, 1)),
    ],
)
@pytest.mark.parametrize("mean", [-6, 6])
def test_reductions(t, name, function, shape, layout, axes, mean):
    x, xv = t.normal(shape, "float16", layout, mean=mean)
    y = t.graph.output(t.graph.reduction(name, x, axes))
    t.check({y: function(xv, 0 if axes is None else axes, True)})


# ---- Resampling


@pytest.mark.parametrize(("layout", "size"), [("NHWC", (9, 8)), ("NCHW", (9, 8)), ("NHWC", (21,))])
@pytest.mark.parametrize("name", ["MAXPOOL", "AVGPOOL_INCLUDE_PADDING", "AVGPOOL_EXCLUDE_PADDING"])
def test_pooling(t, name, layout, size):
    x, xv = t.normal((2, 16, *size), "float16", layout, mean=-2)
    y = t.graph.output(t.graph.resample(name, x, 3, stride=2, padding=1), "float16")
    pool = getattr(functional, f"{name[:3].lower()}_pool{len(size)}d")
    keywords = {} if name == "MAXPOOL" else {"count_include_pad": "INCLUDE" in name}
    t.check({y: pool(xv, 3, 2, 1, **keywords)})


def test_bilinear_doubling(t):
    x, xv = t.normal((2, 16, 7, 9), "float32", "NHWC")
    y = t.graph.output(t.graph.resample("BILINEAR", x, scale=2))
    # Samples at 0, 0.5, 1 and so on are those of align_corners, over one more row and column.
    wider = functional.pad(xv, (0, 1, 0, 1), "replicate")
    doubled = functional.interpolate(wider, (15, 19), mode="bilinear", align_corners=True)
    t.check({y: doubled[..., :-1, :-1]})


# ---- Norms

NORMS = [
    ("LAYER_NORM", (3, 5, 77), None, (77,), (2,)),
    ("LAYER_NORM", (6, 4, 32), None, (4, 32), (1, 2)),
    ("LAYER_NORM", (2, 64, 5, 3), "NHWC", (1, 64, 1, 1), (1,)),
    ("RMS_NORM", (10, 128), None, (128,), (1,)),
    ("BATCH_NORM", (4, 32, 6, 5), "NHWC", (1, 32, 1, 1), (0, 2, 3)),
    ("BATCH_NORM", (4, 32, 6, 5), "NCHW", (1, 32, 1, 1), (0, 2, 3)),
    ("INSTANCE_NORM", (3, 32, 6, 5), "NHWC", (1, 32, 1, 1), (2, 3)),
    ("INSTANCE_NORM", (3, 16, 40), "NCHW", (1, 16, 1), (2,)),
]


def normalized(name, x, scale, bias, axes):
    mean = x.mean(axes, keepdim=True) * (name != "RMS_NORM")
    inv_std = ((x - mean).square().mean(axes, keepdim=True) + 0.01).rsqrt()
    return (x - mean) * inv_std * scale + bias, mean, inv_std


@pytest.mark.parametrize(("name", "shape", "layout", "spanned", "axes"), NORMS)
@pytest.mark.parametrize("return_stats", [False, True])
def test_norms(t, name, shape, layout, spanned, axes, return_stats):
    (x, xv), g = t.normal(shape, "float16", layout, mean=1), t.graph
    (scale, sv), (bias, bv) = t.normal(spanned, "float32"), t.normal(spanned, "float32")
    results = g.norm_forward(name, x, scale, bias, eps=0.01, return_stats=return_stats)
    y, *statistics = results if return_stats else [results]
    yv, *exact = normalized(name, xv, sv, bv, axes)
    wanted = {g.output(a): b for a, b in zip(statistics, exact, strict=False) if a}
    t.check({g.output(y, "float16"): yv} | wanted)


@pytest.mark.parametrize(("name", "shape", "layout", "spanned", "axes"), NORMS)
def test_gradients_of_norms(t, name, shape, layout, spanned, axes):
    (x, xv), (dy, dyv) = (t.normal(shape, "float16", layout, mean=m) for m in (1, 0))
    (scale, sv), bv, g = t.normal(spanned, "float32"), torch.zeros(spanned).double(), t.graph
    leaves = [each.requires_grad_() for each in (xv, sv, bv)]
    yv, *exact = normalized(name, *leaves, axes)
    mean, inv_std = (t.given(each.detach(), "float32")[0] for each in exact)
    dx, *others = g.norm_backward(name, dy, x, scale, None if "RMS" in name else mean, inv_std)
    dxv, *exact = torch.autograd.grad(yv, leaves, dyv)
    wanted = {g.output(a): b for a, b in zip(others, exact, strict=True) if a}
    t.check({g.output(dx, "float16"): dxv} | wanted)


# ---- Attention

ATTENTIONS = [
    pytest.param({}, id="plain"),
    pytest.param({"causal": True, "dtype": "bfloat16", "lengths": (77, 77)}, id="causal"),
    pytest.param({"shared": 2, "scale": 0.3, "causal": True, "lengths": (40, 130)}, id="grouped"),
    pytest.param({"mask": (1, 4, 64, 96), "width": 64}, id="bias"),
    pytest.param({"mask": (2, 1, 1, 96), "heads_last": True}, id="BSHD"),
    pytest.param({"mask": (96,), "causal": True}, id="one row of mask"),
    pytest.param({"lengths": (1, 200)}, id="one query"),
]


def attention_inputs(t, dtype="float16", lengths=(64, 96), shared=1, width=32, **keywords):
    """Return the graph's tensors and keywords, then PyTorch's leaves and its scores."""
    heads_last, mask = keywords.pop("heads_last", False), keywords.pop("mask", None)

    def declare(heads, length, size):
        strides = (length * heads * size, size, heads * size, 1) if heads_last else None
        return t.normal((2, heads, length, size), dtype, strides=strides)

    sizes = (4, lengths[0], 32), (4 // shared, lengths[1], 32), (4 // shared, lengths[1], width)
    tensors, values = zip(*(declare(*each) for each in sizes), strict=True)
    q, k, _ = (each.requires_grad_() for each in values)
    scores = q @ k.repeat_interleave(shared, 1).mT * keywords.get("scale", 32**-0.5)
    if mask:
        keywords["mask"], added = t.normal(mask, dtype)
        scores = scores + added
    if keywords.get("causal"):
        scores = scores.masked_fill(torch.ones(lengths).triu(1).bool(), -math.inf)
    return tensors, keywords, values, scores


def attended(weights, v):
    return weights @ v.repeat_interleave(4 // v.shape[1], 1)


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(t, case):
    tensors, keywords, values, scores = attention_inputs(t, **case)
    y, stats = map(t.graph.output, t.graph.attention(*tensors, **keywords, return_stats=True))
    assert (y.dtype, y.strides[2] > y.strides[1]) == (tensors[0].dtype, "heads_last" in case)
    t.check({y: attended(scores.softmax(3), values[2]), stats: scores.logsumexp(3, True)})


def test_attention_without_its_stats_is_pytorchs(t):
    tensors, keywords, values, _ = attention_inputs(t, causal=True)
    y = t.graph.output(t.graph.attention(*tensors, **keywords))
    t.check({y: functional.scaled_dot_product_attention(*values, is_causal=True)})


def check_attention_gradients(t, inputs, weights=1, **more):
    tensors, keywords, values, scores = inputs
    yv, dtype = attended(scores.softmax(3) * weights, values[2]), tensors[0].dtype.name
    (y, _), (dy, dyv) = t.given(yv.detach(), dtype), t.normal(yv.shape, dtype)
    stats, _ = t.given(scores.logsumexp(3, True).detach(), "float32")
    gradients = t.graph.attention_backward(dy, *tensors, y, stats, **keywords, **more)
    exact = torch.autograd.grad(yv, values, dyv)
    expected = dict(zip(map(t.graph.output, gradients), exact, strict=True))
    t.check(expected, 3e-2 if dtype == "bfloat16" else 4e-3)


@pytest.mark.parametrize("case", ATTENTIONS)
def test_gradients_of_attention(t, case):
    check_attention_gradients(t, attention_inputs(t, **case))


@pytest.mark.parametrize("on_device", [True, False])
def test_dropout_keeps_its_share_and_its_gradient_drops_the_same(t, on_device):
    def kept(t):
        counters = [t.given([n], "int64")[0] if on_device else n for n in (5, 8)]
        return t.graph.rng("BERNOULLI", (2, 4, 64, 96), *counters, probability=0.75)

    tensors, _, values, scores = attention_inputs(t)
    mask = t.graph.output(kept(t))
    y = t.graph.output(t.graph.attention(*tensors, dropout=mask))
    drawn, result = t.results(mask, y)
    weights = torch.from_numpy(np.nan_to_num(drawn)) / 0.75
    assert_near(np.unique(drawn, equal_nan=False)[[0, -1]], torch.tensor([0, 1]), 0)
    assert_near(drawn.mean(), torch.tensor(0.75), 0.02)
    assert_near(result, attended(scores.softmax(3) * weights, values[2]), 2e-3)
    backward = Trial()
    check_attention_gradients(backward, attention_inputs(backward), weights, dropout=kept(backward))
