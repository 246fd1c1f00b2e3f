"""Graphs on random sizes and strides. cuDNN may refuse one, but must not compute it wrongly."""

import math
import os
import re

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from dnnbind._core.dtypes import as_dtype, convert
from tests.helpers.graphs import Trial, assert_near, download
from tests.helpers.support import torch_conv

pytestmark = pytest.mark.gpu


class RandomTrial(Trial):
    #: The share of tensors whose axes lie in a random order.
    shuffled = 0.15

    def __init__(self, seed):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self, count):
        return tuple(self.pick(1, 2, 3, 8, 16, 24, 33) for _ in range(count))

    def strides(self, shape, order=None):
        """Mostly those of `order`; else with gaps, or in another order."""
        order, kind = list(range(len(shape)) if order is None else order), self.rng.random()
        strides, step = [0] * len(shape), 1
        for axis in reversed(self.rng.permutation(order) if kind < self.shuffled else order):
            strides[axis] = step
            step *= shape[axis] + (self.pick(0, 8) if 0.15 <= kind < 0.3 else 0)
        return strides

    def memory(self, tensor, values):
        """The gaps hold NaN."""
        flat = np.full(tensor.nbytes // tensor.dtype.itemsize, np.nan, tensor.dtype)
        self.view(tensor, flat)[...] = values
        return db.asarray(flat, device="cuda")

    def view(self, tensor, flat):
        steps = [step * flat.itemsize for step in tensor.strides]
        return np.ndarray(tensor.shape, flat.dtype, flat, strides=steps)

    def input(self, shape, dtype="float16", order=None, values=None):
        values = self.rng.normal(0, 1, shape) if values is None else values.detach().numpy()
        values = convert(np.asarray(values), as_dtype(dtype))
        tensor = self.graph.tensor(shape, dtype, strides=self.strides(shape, order))
        self.buffers[tensor] = self.memory(tensor, values).reshape(-1)
        return tensor, torch.from_numpy(values.astype(np.float64))

    def output(self, tensor, dtype="float16"):
        order = sorted(range(len(tensor.shape)), key=lambda axis: -tensor.strides[axis])
        return self.graph.output(tensor, dtype, strides=self.strides(tensor.shape, order))

    def compare(self, expected):
        listed = self.graph.engines()
        if not listed:
            pytest.skip("cuDNN has no engine")
        engine = self.pick(listed[0], self.pick(*listed))
        try:
            plan = self.graph.build(engine=engine)
        except db.NotSupportedError:
            pytest.skip("cuDNN cannot build it")
        written = {each: self.memory(each, np.nan) for each in expected}
        plan.execute({key: each.ptr for key, each in (self.buffers | written).items()})
        note = engine, [*self.graph._declared], [each.name for each in self.graph._operands()]
        for tensor, exact in expected.items():
            assert_near(self.view(tensor, download(written[tensor])), exact, 6e-3, note)


def broadcast(t, shape):
    return tuple(t.pick(n, 1) for n in shape)


def elementwise(t):
    shape = t.sizes(t.pick(1, 2, 3, 4, 5))
    order = t.pick(None, t.rng.permutation(len(shape)))
    (x, xv), (b, bv) = (
        t.input(s, t.pick("float16", "float32"), order) for s in (shape, broadcast(t, shape))
    )
    if t.pick(True, False):
        (x, xv), (b, bv) = (b, bv), (x, xv)
    return {t.output(t.graph.pointwise("SUB", x, b), "float32"): xv - bv}


def reduction(t):
    shape = t.sizes(t.pick(2, 3, 4))
    (x, xv), last = t.input(shape), len(shape) - 1
    cut = int(t.rng.integers(last + 1))
    axes = t.pick(tuple(range(cut + 1)), tuple(range(cut, last + 1)))
    name, function = t.pick(("ADD", torch.sum), ("MAX", torch.amax), ("MIN", torch.amin))
    # The padding of a tile must not count, although the node before gives it a value.
    y = t.graph.reduction(name, t.graph.pointwise("ADD", t.graph.pointwise("ABS", x), 1), axes)
    return {t.output(y, t.pick("float32", "float16")): function(xv.abs() + 1, axes, True)}


def product(t):
    batch, (m, k, n) = t.pick((), (1,), (3,), (2, 2)), t.sizes(3)
    (a, av), (b, bv) = t.input((*batch, m, k)), t.input((*broadcast(t, batch), k, n))
    y, yv = t.graph.matmul(a, b), av @ bv
    if t.pick(True, True, False):
        c, cv = t.input(broadcast(t, y.shape))
        y, yv = t.graph.pointwise("ADD", y, c), yv + cv
    if axis := t.pick(0, 0, -1, -2):
        y = t.graph.reduction("ADD", t.graph.pointwise("SIGMOID_FWD", y), axis)
        return {t.output(y, "float32"): yv.sigmoid().sum(axis, True)}
    return {t.output(y): yv}


def convolution(t):
    (n, c, k), order, taps = t.sizes(3), (0, 2, 3, 1), t.pick(1, 3)
    groups, size = t.pick(1, 1, 2), (t.pick(3, 8), t.pick(5, 14))
    x, xv = t.input((n, c * groups, *size), order=order)
    w, wv = t.input((k * groups, c, taps, taps), order=order)
    window = {"stride": t.pick(1, 2), "padding": t.pick(0, 1), "groups": groups}
    y, yv = t.graph.convolution(x, w, **window), functional.conv2d(xv, wv, **window)
    b, bv = t.input(t.pick(y.shape, (1, k * groups, 1, 1), broadcast(t, y.shape)), order=order)
    name, function = t.pick(("RELU_FWD", torch.relu), ("ABS", torch.abs))
    y = t.graph.pointwise(name, t.graph.pointwise("ADD", y, b))
    return {t.output(y): function(yv + bv)}


def plain_convolution(t):
    """Each of the three tensors has its own layout."""
    (n, c, k), rank, groups, g = t.sizes(3), t.pick(1, 2, 2, 3), t.pick(1, 1, 2), t.graph
    size, taps = ([t.pick(*each) for _ in range(rank)] for each in ((3, 4, 9), (1, 3)))
    orders = [t.pick(None, (0, *range(2, rank + 2), 1)) for _ in range(3)]
    x, xv = t.input((n, c * groups, *size), order=orders[0])
    w, wv = t.input((k * groups, c, *taps), order=orders[1])
    window = {"stride": t.pick(1, 2), "padding": t.pick(0, 1), "groups": groups}
    yv = torch_conv(xv.requires_grad_(), wv.requires_grad_(), **window)
    dy, dyv = t.input(yv.shape, order=orders[2])
    dxv, dwv = torch.autograd.grad(yv, (xv, wv), dyv)
    result, like, exact = t.pick(
        lambda: (g.convolution(x, w, **window), dy, yv),
        lambda: (g.convolution_backward_data(dy, w, x.shape, **window), x, dxv),
        lambda: (g.convolution_backward_filter(x, dy, w.shape, **window), w, dwv),
    )()
    return {g.output(result, "float16", strides=like.strides): exact}


def pooling(t):
    x, xv = t.input((*t.sizes(2), 9, 6), order=t.pick(None, (0, 2, 3, 1)))
    window, stride, padding = t.pick(2, 3), t.pick(1, 2, 4), t.pick(0, 1)
    name, function = t.pick(("MAXPOOL", functional.max_pool2d), ("AVGPOOL", functional.avg_pool2d))
    y = t.graph.resample(name, x, window, stride=stride, padding=padding)
    return {t.output(y): function(xv, window, stride, padding)}


def norm(t):
    name = t.pick("LAYER_NORM", "LAYER_NORM", "RMS_NORM", "BATCH_NORM", "INSTANCE_NORM")
    shape = (t.pick(1, 2, 5), t.pick(8, 16, 33), *(t.pick(4, 8, 9) for _ in range(t.pick(1, 2))))
    rank, order = len(shape), t.pick(None, (0, *range(2, len(shape)), 1))
    if name in ("LAYER_NORM", "RMS_NORM"):
        axes = spanned = t.pick((1,), (rank - 1,), tuple(range(1, rank)), tuple(range(2, rank)))
    else:
        axes, spanned = (*[0] * (name == "BATCH_NORM"), *range(2, rank)), (1,)
    small = tuple(n if axis in spanned else 1 for axis, n in enumerate(shape))
    (x, xv), (scale, sv) = t.input(shape, order=order), t.input(small, "float32", order)
    mean = xv.requires_grad_().mean(axes, True) * (name != "RMS_NORM")
    inv_std = ((xv - mean).square().mean(axes, True) + 1e-5).rsqrt()
    yv = (xv - mean) * inv_std * sv.requires_grad_()
    if t.pick(True, False):
        bias, bv = t.input(small, "float32", order)
        return {t.output(t.graph.norm_forward(name, x, scale, bias)): yv + bv}
    dy, dyv = t.input(shape, order=order)
    mean, inv_std = (t.input(each.shape, "float32", order, each)[0] for each in (mean, inv_std))
    mean = None if name == "RMS_NORM" else mean
    dx, dscale, _ = t.graph.norm_backward(name, dy, x, scale, mean, inv_std)
    dxv, dsv = torch.autograd.grad(yv, (xv, sv), dyv)
    return {t.output(dx): dxv, t.output(dscale, "float32"): dsv}


def attention(t):
    t.shuffled = 0.03
    batch, heads, width = t.pick(1, 2), t.pick(1, 3), t.pick(8, 40, 64, 128, 256)
    lengths, order = [t.pick(1, 5, 64, 131) for _ in range(2)], t.pick(None, (0, 2, 1, 3))
    shapes = [
        (batch, heads, lengths[0], width),
        *[(batch, t.pick(1, heads), lengths[1], width)] * 2,
    ]
    tensors, values = zip(*(t.input(shape, order=order) for shape in shapes), strict=True)
    q, k, v = (each.requires_grad_() for each in values)
    scores, keywords = q @ k.mT * width**-0.5, {"causal": t.pick(True, False)}
    if t.pick(True, False):
        shape = t.pick(scores.shape, (*broadcast(t, scores.shape[:3]), lengths[1]))
        keywords["mask"], added = t.input(shape, t.pick("float16", "float32"))
        scores = scores + added
    if keywords["causal"]:
        scores = scores.masked_fill(torch.ones(lengths).triu(1).bool(), -math.inf)
    yv = scores.softmax(3) @ v
    if t.pick(True, False) or lengths[1] == 1 or (keywords["causal"] and lengths[0] == 1):
        return {t.output(t.graph.attention(*tensors, **keywords)): yv}
    (y, _), (dy, dyv) = t.input(yv.shape, order=order, values=yv), t.input(yv.shape, order=order)
    stats, _ = t.given(scores.logsumexp(3, True).detach(), "float32")
    gradients = t.graph.attention_backward(dy, *tensors, y, stats, **keywords)
    return dict(zip(map(t.output, gradients), torch.autograd.grad(yv, values, dyv), strict=True))


def main_node(t):
    """Return the result of a node that can have an epilogue, its value, and its layout."""
    kind, g = t.pick("fprop", "fprop", "dgrad", "wgrad", "matmul", "pool", "none"), t.graph
    n, c, k, rank = t.pick(1, 3), t.pick(16, 40), t.pick(24, 136), t.pick(1, 2, 2, 3)
    if kind == "matmul":
        (a, av), (b, bv) = t.normal((n, t.pick(8, 200), c)), t.normal((t.pick(1, n), c, k), std=0.2)
        return g.matmul(a, b), av @ bv, None
    x, xv = t.normal((n, c, *(t.pick(2, 6, 11) for _ in range(rank))), layout="NHWC")
    if kind == "none":
        return g.pointwise("NEG", x), -xv, "NHWC"
    if kind == "pool":
        return g.resample("MAXPOOL", x, 2), getattr(functional, f"max_pool{rank}d")(xv, 2), "NHWC"
    w, wv = t.normal((k, c, *[t.pick(1, 3)] * rank), layout="NHWC", std=0.1)
    window = {"stride": t.pick(1, 2), "padding": w.shape[2] // 2}
    yv = torch_conv(xv.requires_grad_(), wv.requires_grad_(), **window)
    if kind == "fprop":
        return g.convolution(x, w, **window), yv, "NHWC"
    dy, dyv = t.normal(yv.shape, layout="NHWC", std=0.1)
    dxv, dwv = torch.autograd.grad(yv, (xv, wv), dyv)
    if kind == "dgrad":
        return g.convolution_backward_data(dy, w, x.shape, **window), dxv, "NHWC"
    return g.convolution_backward_filter(x, dy, w.shape, **window), dwv, "NHWC"


def epilogue(t):
    """A chain of pointwise nodes with broadcast operands, some of whose results are outputs."""
    (y, yv, layout), g, op, expected = main_node(t), t.graph, t.graph.pointwise, {}
    for _ in range(t.pick(1, 2, 3)):
        if t.rng.random() < 0.15:
            expected[g.output(y)] = yv
        axis, rank = int(t.rng.integers(len(y.shape))), len(y.shape)
        vector = tuple(n if each == 1 else 1 for each, n in enumerate(y.shape))
        others = tuple(1 if each == 1 else n for each, n in enumerate(y.shape))
        shape = t.pick(y.shape, vector, vector, others, (1,) * rank, broadcast(t, y.shape))
        b, bv = t.normal(shape, t.pick("float16", "float32"), layout)
        if t.rng.random() < 0.2:
            b, bv = (op("ABS", b), bv.abs()) if t.pick(True, False) else (op("MUL", b, 3), bv * 3)
        name = t.pick("ADD", *["SUB", "MUL"] * 2, "RELU_BWD", "BINARY_SELECT", "GEN_INDEX")
        if name == "RELU_BWD":
            y, yv = op(name, y, b), yv * (bv > 0)
        elif name == "BINARY_SELECT":
            y, yv = op(name, y, 2, op("CMP_GT", b, 0)), torch.where(bv > 0, yv, 2)
        elif name == "GEN_INDEX":
            index = torch.arange(y.shape[axis]).reshape(-1, *[1] * (rank - axis - 1))
            y, yv = op("ADD", op("MUL", y, b), op(name, y, axis=axis)), yv * bv + index
        else:
            tensors, values = t.pick(((y, b), (yv, bv)), ((b, y), (bv, yv)))
            y, yv = op(name, *tensors), getattr(torch, name.lower())(*values)
    return expected | {g.output(y, t.pick("float16", "float32")): yv}


@pytest.mark.parametrize("seed", range(int(os.environ.get("GRAPH_SEEDS", "12"))))
@pytest.mark.parametrize(
    "make",
    [
        elementwise,
        reduction,
        product,
        convolution,
        plain_convolution,
        pooling,
        norm,
        attention,
        epilogue,
    ],
)
def test_what_cudnn_builds_is_right(make, seed):
    t = RandomTrial(seed)
    try:
        t.compare(make(t))
    except ValueError as error:
        if not re.search("attention needs the stride 1|row-major input|the fastest", str(error)):
            raise
        pytest.skip("cuDNN cannot take these strides")
