"""Seeded random convolutions."""

from typing import NamedTuple

import numpy as np

import dnnbind as db
from tests.helpers.support import (
    ACTIVATIONS,
    CONVOLUTIONS,
    FLOATS,
    as_float64,
    assert_sums,
    padding_pairs,
    random_array,
    reference_conv,
    reference_gradients,
    torch_transpose,
)

KINDS = ("forward", "data", "filter", "transpose")


class Sizes(NamedTuple):
    """The choices for the groups, and for a group's channels."""

    groups: tuple
    inputs: tuple
    outputs: tuple
    #: By how much each axis may exceed the window, for one to three axes.
    room: tuple


SMALL = Sizes((1, 1, 1, 2, 3, 8), (1, 1, 3, 4, 8, 16, 32), (1, 1, 2, 5, 8, 16), (40, 10, 4))
#: Enough work for the engines that only a network's layers get.
LAYERS = (
    Sizes((1, 1, 1, 2), (24, 32, 64, 100, 128), (16, 32, 64, 128), (600, 40, 8)),
    Sizes((1,), (1, 3, 3, 4), (8, 24, 32, 64), (4000, 120, 16)),
    Sizes((32, 48, 96), (1, 1, 1, 4), (1, 1, 1, 2, 4), (600, 50, 10)),
)


def random_problem(seed, sizes=SMALL):
    """Return (rng, x, w, keywords), with NumPy operands."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, dtype, groups = pick(1, 2, 2, 2, 3), pick(*FLOATS), pick(*sizes.groups)
    inputs, outputs = pick(*sizes.inputs), pick(*sizes.outputs)
    taps, stride, dilation = ([pick(*c) for _ in range(rank)] for c in _PER_AXIS)
    if rng.random() < 0.3:
        taps, dilation = [3] * rank, [1] * rank
    padding = [pick(0, 1, 1, 3, (pick(0, 1, 2), pick(0, 1, 4))) for _ in range(rank)]
    pads = [2 * pad if isinstance(pad, int) else sum(pad) for pad in padding]
    windows = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    size = [
        max(1, k - p) + int(rng.integers(sizes.room[rank - 1] + 1))
        for k, p in zip(windows, pads, strict=True)
    ]
    out = [(n + p - k) // s + 1 for n, p, k, s in zip(size, pads, windows, stride, strict=True)]
    x = random_array(rng, (pick(1, 2, 3), inputs * groups, *size), dtype)
    w = random_array(rng, (outputs * groups, inputs, *taps), dtype)
    keywords = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "flip": pick(False, False, True),
        "activation": pick(None, None, "relu", "relu", pick(*ACTIVATIONS)),
    }
    if rng.random() < 0.5:
        keywords["bias"] = random_array(rng, len(w), pick(dtype, _WIDE_BIAS.get(dtype, dtype)))
    if rng.random() < 0.3:
        keywords["residual"] = random_array(rng, (len(x), len(w), *out), dtype)
    return rng, x, w, keywords


class Call(NamedTuple):
    """A call of a convolution or a gradient on NumPy operands, and PyTorch's answer."""

    rng: np.random.Generator
    operation: object
    arrays: dict
    keywords: dict
    #: What `out` holds beforehand.
    start: np.ndarray
    expected: np.ndarray
    scale: float

    def check(self, result, note=""):
        assert_sums(result, self.expected, self.start.dtype, self.scale, note)


def random_call(kind, seed, sizes=SMALL):
    """Return a call of one of the `KINDS`. Some gradients have a `beta`, and so need `start`."""
    rng, x, w, keywords = random_problem(seed, sizes)
    extras = {name: keywords.pop(name) for name in ("bias", "residual") if name in keywords}
    expected, scale = reference_conv(x, w, **keywords, **extras)
    operation, arrays = CONVOLUTIONS[x.ndim - 2], {"x": x, "w": w, **extras}
    dy = random_array(rng, expected.shape, x.dtype.name)
    if kind == "transpose":
        operation, arrays = db.conv_transpose, {"x": dy, "w": w}
        if "bias" in extras:
            arrays["bias"] = random_array(rng, x.shape[1], extras["bias"].dtype.name)
        keywords["output_padding"] = _output_padding(rng, dy, w, **keywords)
        expected, scale = reference_conv(**arrays, **keywords, by=torch_transpose)
    elif kind != "forward":
        del keywords["activation"]
        dx, dw = reference_gradients(x, w, dy, **keywords)
        operation, arrays, expected, name = {
            "data": (db.conv_backward_data, {"dy": dy, "w": w}, dx, "x_shape"),
            "filter": (db.conv_backward_filter, {"x": x, "dy": dy}, dw, "w_shape"),
        }[kind]
        keywords |= {name: expected.shape, "beta": float(rng.choice([0, 0, 0, 1, -0.75]))}
        scale = max(1.0, np.abs(expected).max())
    start = np.full(expected.shape, np.nan, x.dtype)
    if beta := keywords.get("beta"):
        start = random_array(rng, expected.shape, x.dtype.name)
        expected, scale = expected + beta * as_float64(start), scale + 4
    return Call(rng, operation, arrays, keywords, start, expected, scale)


def _output_padding(rng, x, w, stride, padding, dilation, **_):
    """Return a random valid `output_padding` that leaves the result at least one element."""
    extras = []
    for axis, pair in enumerate(padding_pairs(padding, len(stride))):
        s, d = stride[axis], dilation[axis]
        size = (x.shape[2 + axis] - 1) * s + (w.shape[2 + axis] - 1) * d + 1 - sum(pair)
        extras.append(max(int(rng.integers(max(s, d))), 1 - size))
    return extras


_PER_AXIS = (1, 2, 3, 3, 5), (1, 1, 1, 2, 3), (1, 1, 1, 2)
_WIDE_BIAS = {"float16": "float32", "bfloat16": "float32"}
