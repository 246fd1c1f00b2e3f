"""Random convolutions, gradients and image filters."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import dnnbind as db
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import FLOATS, Array
from dnnbind._core.elementwise.activations import ACTIVATIONS
from dnnbind._verify.calls import Call, Rng, pick, random_array, random_start

PASSES = ("forward", "data", "filter", "transpose")
FORWARD: tuple[Callable[..., Any], ...] = (db.conv1d, db.conv2d, db.conv3d)

_STRIDES, _DILATIONS = (1, 1, 1, 2, 3), (1, 1, 1, 2)
_WIDE_BIAS = {"float16": "float32", "bfloat16": "float32"}
# So few sums may all be far smaller than their terms.
_FEW_RESULTS = 16


class Sizes(NamedTuple):
    """The choices for the groups, for a group's channels, and for the taps along an axis."""

    groups: Shape
    inputs: Shape
    outputs: Shape
    #: By how much each axis may exceed the window, for one to three axes.
    room: Shape
    taps: Shape = (1, 2, 3, 3, 5)


#: These have the most edge cases.
SMALL = Sizes((1, 1, 1, 2, 3, 8), (1, 1, 3, 4, 8, 16, 32), (1, 1, 2, 5, 8, 16), (40, 10, 4))
_DENSE = Sizes((1, 1, 1, 2), (24, 32, 64, 100, 128), (16, 32, 64, 128), (600, 40, 8))
#: Enough work for the engines that only a network's layers get: dense, first and depthwise ones.
LAYERS = (
    _DENSE,
    _DENSE,
    Sizes((1,), (1, 3, 3, 4), (8, 24, 32, 64), (4000, 120, 16)),
    Sizes((32, 48, 96), (1, 1, 1, 4), (1, 1, 1, 2, 4), (600, 50, 10)),
    Sizes((8, 32), (1,), (1,), (2000, 40, 4), taps=(4, 7, 7, 9)),
)


def random_layer(
    rng: Rng, sizes: Sizes, dtype: str | None = None, rank: int | None = None
) -> tuple[Array, Array, dict[str, Any]]:
    """Return `x`, `w` and the keywords of a forward pass, with a random epilogue."""
    rank, dtype = rank or pick(rng, 1, 2, 2, 2, 3), dtype or pick(rng, *FLOATS)
    groups, inputs, outputs = (pick(rng, *choices) for choices in sizes[:3])
    taps, stride, dilation = (
        [pick(rng, *choices) for _ in range(rank)] for choices in (sizes.taps, _STRIDES, _DILATIONS)
    )
    if rng.random() < 0.3:
        taps, dilation = [3] * rank, [1] * rank
    padding = [pick(rng, 0, 1, 1, 3, (pick(rng, 0, 1, 2), pick(rng, 0, 1, 4))) for _ in range(rank)]
    keywords: dict[str, Any] = {"stride": stride, "padding": padding, "dilation": dilation}
    size = [
        max(1, 1 - growth) + int(rng.integers(sizes.room[rank - 1] + 1))
        for growth in _growth(taps, keywords)
    ]
    x = random_array(rng, (pick(rng, 1, 2, 3), inputs * groups, *size), dtype)
    w = random_array(rng, (outputs * groups, inputs, *taps), dtype)
    keywords["groups"], keywords["flip"] = groups, pick(rng, False, False, True)
    keywords["activation"] = pick(rng, None, None, "relu", "relu", pick(rng, None, *ACTIVATIONS))
    if rng.random() < 0.5:
        keywords["bias"] = random_array(rng, len(w), pick(rng, dtype, _WIDE_BIAS.get(dtype, dtype)))
    if rng.random() < 0.3:
        keywords["residual"] = random_array(rng, _output_shape(x, w, keywords), dtype)
    return x, w, keywords


def random_pass(
    rng: Rng, kind: str, sizes: Sizes, dtype: str | None = None, rank: int | None = None
) -> Call:
    """Return a call of one of the `PASSES`. Some gradients have a `beta`."""
    x, w, keywords = random_layer(rng, sizes, dtype, rank)
    epilogue: dict[str, Array] = {
        name: keywords.pop(name) for name in ("bias", "residual") if name in keywords
    }
    dy = random_array(rng, _output_shape(x, w, keywords), x.dtype.name)
    operation: Callable[..., Any]
    arrays: dict[str, Any]
    if kind == "forward":
        operation, arrays, shape = FORWARD[x.ndim - 3], {"x": x, "w": w} | epilogue, dy.shape
    elif kind == "transpose":
        operation, arrays = db.conv_transpose, {"x": dy, "w": w}
        if "bias" in epilogue:
            arrays["bias"] = random_array(rng, x.shape[1], epilogue["bias"].dtype.name)
        keywords["output_padding"], size = _random_output_padding(rng, dy, w, keywords)
        shape = (*x.shape[:2], *size)
    else:
        del keywords["activation"]
        if kind == "data":
            operation, arrays = db.conv_backward_data, {"dy": dy, "w": w}
            shape = keywords["x_shape"] = x.shape
        else:
            operation, arrays = db.conv_backward_filter, {"x": x, "dy": dy}
            shape = keywords["w_shape"] = w.shape
        keywords["beta"] = float(rng.choice([0, 0, 0, 1, -0.75]))
    start = random_start(rng, shape, x.dtype.name, keywords.get("beta", 0))
    terms = dy.size * w[0].size / start.size if start.size < _FEW_RESULTS else 1
    return Call(operation, arrays, keywords, start, max(math.sqrt(terms), 1))


def _growth(taps: Any, keywords: dict[str, Any]) -> list[int]:
    """Return by how much each axis would grow in a forward pass of stride 1."""
    axes = zip(keywords["padding"], taps, keywords["dilation"], strict=True)
    return [(2 * p if isinstance(p, int) else sum(p)) - (k - 1) * d for p, k, d in axes]


def _output_shape(x: Array, w: Array, keywords: dict[str, Any]) -> Shape:
    axes = zip(x.shape[2:], _growth(w.shape[2:], keywords), keywords["stride"], strict=True)
    return (len(x), len(w), *((n + growth - 1) // s + 1 for n, growth, s in axes))


def _random_output_padding(
    rng: Rng, x: Array, w: Array, keywords: dict[str, Any]
) -> tuple[list[int], list[int]]:
    """Return an `output_padding` that leaves at least one result, and the result's size."""
    extras, size = [], []
    for axis, growth in enumerate(_growth(w.shape[2:], keywords)):
        stride, dilation = keywords["stride"][axis], keywords["dilation"][axis]
        plain = (x.shape[2 + axis] - 1) * stride + 1 - growth
        extras.append(max(int(rng.integers(max(stride, dilation))), 1 - plain))
        size.append(plain + extras[-1])
    return extras, size
