"""Graphs that cuDNN plans and then computes wrongly: each is refused, or right on every engine."""

import contextlib

import pytest
import torch
from torch.nn import functional

import dnnbind as db
from tests.helpers.graphs import Trial

pytestmark = pytest.mark.gpu


@pytest.fixture
def t():
    return Trial()


def check_every_engine(t, expected, tolerance=None):
    configs = {each.index: each for each in reversed(t.graph.engines())}
    assert configs
    for each in configs.values():
        print(each)  # for a failure's report
        t.check(expected, tolerance, t.graph.build(engine=each))


def convolved(t, kind="fprop", dtype="float16", std=1):
    """Return a result of the shape (8, 32, 4, 4), and its value."""
    if kind == "wgrad":
        (x, xv), (dy, dyv) = (t.normal((8, c, m, m), dtype, "NHWC") for c, m in ((32, 9), (8, 6)))
        shape = 8, 32, 4, 4
        dwv = torch.nn.grad.conv2d_weight(xv, shape, dyv)
        return t.graph.convolution_backward_filter(x, dy, shape), dwv
    (x, xv), (w, wv) = (t.normal((n, 32, m, m), dtype, "NHWC", std) for n, m in ((8, 4), (32, 1)))
    if kind == "dgrad":
        return t.graph.convolution_backward_data(x, w, x.shape), functional.conv_transpose2d(xv, wv)
    return t.graph.convolution(x, w), functional.conv2d(xv, wv)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("fprop", (8, 1, 4, 4)), ("dgrad", (1, 32, 1, 1)), ("wgrad", (8, 1, 1, 1))],
)
def test_an_epilogue_broadcasts_rows_and_columns(t, kind, shape):
    (y, yv), (b, bv) = convolved(t, kind), t.normal(shape, layout="NHWC")
    t.check({t.graph.output(t.graph.pointwise("SUB", y, b), "float16"): yv - bv})


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("fprop", (8, 32, 1, 1)),
        ("fprop", (8, 1, 1, 1)),
        ("fprop", (1, 32, 4, 4)),
        ("dgrad", (1, 1, 1, 4)),
        ("wgrad", (1, 32, 1, 1)),
    ],
)
def test_an_epilogue_broadcasts_nothing_else(t, kind, shape):
    (y, _), (b, _) = convolved(t, kind), t.normal(shape, layout="NHWC", name="bad")
    t.graph.output(t.graph.pointwise("SUB", y, t.graph.pointwise("EXP", b)), "float16")
    with pytest.raises(db.NotSupportedError, match=r"'bad'.* all axes"):
        t.graph.build()


def test_a_wgrad_is_not_summed_over_its_taps_alone(t):
    t.graph.output(t.graph.reduction("ADD", convolved(t, "wgrad")[0], (2, 3)))
    with pytest.raises(db.NotSupportedError, match="all axes"):
        t.graph.build()


def test_an_epilogue_does_not_enlarge_a_product(t):
    (a, _), (b, _) = t.normal((32, 32)), t.normal((3, 32, 32))
    t.graph.output(t.graph.pointwise("ADD", t.graph.matmul(a, a), b))
    with pytest.raises(db.NotSupportedError, match="cannot enlarge"):
        t.graph.build()


def test_a_resample_has_no_prologue(t):
    x, _ = t.normal((2, 32, 8, 8), layout="NHWC")
    t.graph.output(t.graph.resample("AVGPOOL", t.graph.pointwise("ABS", x, dtype="float16"), 2))
    with pytest.raises(db.NotSupportedError, match="reads an input"):
        t.graph.build()


def per_pixel(t):
    return t.normal((8, 1, 4, 4), layout="NHWC")[0]


def two_outputs(t, first):
    t.graph.output(first)
    return t.graph.pointwise("ABS", t.normal(first.shape, layout=first.layout)[0])


def batched_product(t, a=None):
    return t.graph.matmul(a or t.normal((3, 32, 32))[0], t.normal((3, 32, 32))[0])


def scaled_by_a_computed_vector(t):
    scale = t.graph.pointwise("ABS", t.normal((32,))[0])
    return t.graph.pointwise("MUL", t.normal((3, 32, 32))[0], scale, dtype="float16")


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda t, op: op("RELU_BWD", convolved(t)[0], per_pixel(t)), "each row"),
        (lambda t, op: op("ADD", convolved(t)[0], op("ABS", per_pixel(t))), "each row"),
        (
            lambda t, op: op("ADD", t.normal((32, 8))[0], op("ABS", t.normal((32, 1))[0])),
            "each row",
        ),
        (lambda t, op: op("GEN_INDEX", convolved(t)[0], axis=1), "the indices"),
        (lambda t, op: op("GEN_INDEX", batched_product(t), axis=1), "the indices"),
        (lambda t, op: op("RELU_BWD", batched_product(t), t.normal((3, 32, 1))[0]), "each row"),
        (lambda t, op: batched_product(t, scaled_by_a_computed_vector(t)), "a prologue"),
        (lambda t, op: two_outputs(t, convolved(t)[0]), "computed from"),
        (lambda t, op: two_outputs(t, batched_product(t)), "computed from"),
        (lambda t, op: t.graph.resample("MAXPOOL", convolved(t)[0], 2), "one convolution"),
    ],
)
def test_other_fusions_that_are_refused(t, declare, words):
    t.graph.output(declare(t, t.graph.pointwise))
    assert not t.graph.engines()
    with pytest.raises(db.NotSupportedError, match=words):
        t.graph.build()


def test_a_strided_dgrad_with_a_value_for_each_pixel_is_right_or_refused(t):
    shapes, g = ((3, 64, 4, 4), (64, 32, 3, 3), (3, 1, 7, 7)), t.graph
    (dy, dyv), (w, wv), (b, bv) = (t.normal(shape, layout="NHWC") for shape in shapes)
    dx = g.convolution_backward_data(dy, w, (3, 32, 7, 7), stride=2, padding=1)
    y, exact = g.output(g.pointwise("MUL", dx, b)), functional.conv_transpose2d(dyv, wv, None, 2, 1)
    assert 1 not in [each.index for each in g.engines()]
    with contextlib.suppress(db.NotSupportedError):
        t.check({y: exact * bv})


def test_a_select_broadcasts_a_value(t):
    (y, yv), (b, bv), g = convolved(t), t.normal((1, 32, 1, 1), layout="NHWC"), t.graph
    mask, kept = t.given(t.rng.random(y.shape) < 0.5, "bool", "NHWC")
    y = g.output(g.pointwise("BINARY_SELECT", y, b, mask))
    check_every_engine(t, {y: torch.where(kept > 0, yv, bv)})


def test_a_scaled_residual(t):
    (y, yv), g = convolved(t), t.graph
    (z, zv), (b, bv) = (t.normal(shape, layout="NHWC") for shape in (y.shape, (1, 32, 1, 1)))
    y = g.pointwise("ADD", g.pointwise("ADD", y, g.pointwise("MUL", z, 3)), b)
    y = g.output(g.pointwise("RELU_FWD", y), "float16")
    check_every_engine(t, {y: (yv + 3 * zv + bv).relu()})


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "int32"])
def test_pooling_in_each_dtype(t, dtype):
    x, xv = t.normal((2, 32, 8, 8), dtype, "NHWC", std=20)
    y = t.graph.output(t.graph.resample("MAXPOOL", x, 2), dtype)
    check_every_engine(t, {y: functional.max_pool2d(xv, 2)})


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_the_sums_of_an_int8_convolution(t, dtype):
    y, yv = convolved(t, dtype="int8", std=30)
    check_every_engine(t, {t.graph.output(y, dtype): yv})


@pytest.mark.parametrize(("factors", "result"), [("float32", "float16"), ("float16", "float32")])
def test_a_product_into_another_dtype(t, factors, result):
    (a, av), (b, bv) = t.normal((64, 32), factors), t.normal((32, 64), factors, strides=(1, 32))
    with db.options(tf32=True):
        check_every_engine(t, {t.graph.output(t.graph.matmul(a, b), result): av @ bv}, 3e-3)


@pytest.mark.parametrize("name", ["LAYER_NORM", "BATCH_NORM", "INSTANCE_NORM"])
def test_a_norm_keeps_the_dtype_of_its_input(t, name):
    x, xv = t.normal((4, 32, 6, 8), "bfloat16", "NHWC")
    (scale, sv), (bias, bv) = (t.normal((1, 32, 1, 1), "float32") for _ in range(2))
    y = t.graph.output(t.graph.norm_forward(name, x, scale, bias))
    assert y.dtype == x.dtype
    axes = {"LAYER_NORM": 1, "BATCH_NORM": (0, 2, 3), "INSTANCE_NORM": (2, 3)}[name]
    variance, mean = torch.var_mean(xv, axes, correction=0, keepdim=True)
    t.check({y: (xv - mean) / (variance + 1e-5).sqrt() * sv + bv})
