"""Random calls of the other operations, with sizes that reach each kernel's variants."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.elementwise.activations import ACTIVATIONS
from dnnbind._verify.calls import Call, Rng, pick, random_array, random_start


def _product(rng: Rng, dtype: str) -> Call:
    m, n, k = (pick(rng, 1, 7, 64, 100, 256, 512) for _ in range(3))
    keywords = {"alpha": pick(rng, 1, 0.5), "beta": pick(rng, 0, 0, -0.75)}
    operation: Callable[..., Any]
    shapes: dict[str, Shape]
    if rng.random() < 0.25:
        operation, shapes, result = db.gemv, {"a": (m, k), "x": (k,)}, [m]
    else:
        batch = pick(rng, (), (), (3,))
        operation, shapes, result = db.matmul, {"a": (*batch, m, k), "b": (k, n)}, [*batch, m, n]
        if rng.random() < 0.5:
            shapes["bias"] = (n,)
    arrays = {name: random_array(rng, shape, dtype) for name, shape in shapes.items()}
    start = random_start(rng, result, dtype, keywords["beta"])
    return Call(operation, arrays, keywords, start, math.sqrt(k))


def _elementwise(rng: Rng, dtype: str) -> Call:
    x, other = (random_array(rng, shape, dtype) for shape in [feature_map(rng)] * 2)
    named = {"name": pick(rng, *ACTIVATIONS)}
    mean, var, scale = random_array(rng, (3, x.shape[1]), dtype)
    statistics = {"mean": mean, "var": np.exp(var), "scale": scale}
    return pick(
        rng,
        Call(db.add, {"a": x, "b": other}, {}),
        Call(db.multiply, {"a": x, "b": other[:1, :, :1]}, {}),
        Call(db.activation, {"x": x}, named),
        Call(db.activation_backward, {"dy": other, "x": x}, named),
        Call(db.batch_norm, {"x": x, **statistics}, {}),
    )


def _pooling(rng: Rng, dtype: str) -> Call:
    x, taps = random_array(rng, feature_map(rng), dtype), pick(rng, 2, 3, 3, 5)
    stride, padding = pick(rng, 1, 2, taps), pick(rng, 0, taps // 2)
    window = {"kernel_size": taps, "stride": stride, "padding": padding}
    size = ((n + 2 * padding - taps) // stride + 1 for n in x.shape[2:])
    dy = random_array(rng, (*x.shape[:2], *size), dtype)
    return pick(
        rng,
        Call(db.max_pool, {"x": x}, window),
        Call(db.avg_pool, {"x": x}, window),
        Call(db.max_pool_backward, {"dy": dy, "x": x}, window),
        Call(db.avg_pool_backward, {"dy": dy}, window | {"x_shape": x.shape}, least_scale=0),
    )


def _reduction(rng: Rng, dtype: str) -> Call:
    shape, axis = slices(rng)
    arrays, root = {"a": random_array(rng, shape, dtype)}, math.sqrt(shape[axis])
    factors = np.where(arrays["a"] < 0, -1, 1).astype(as_dtype(dtype))  # so that none overflows
    np.moveaxis(factors, axis, 0)[rng.integers(shape[axis], size=3)] *= 2
    return pick(
        rng,
        Call(db.prod, {"a": factors}, {"axis": axis}),
        Call(db.sum, arrays, {"axis": axis}, least_scale=root),
        Call(db.mean, arrays, {"axis": axis}, least_scale=1 / root),
        Call(db.max_argmax, arrays, {"axis": axis}),
    )


def _softmax(rng: Rng, dtype: str) -> Call:
    (shape, axis), log = slices(rng), pick(rng, False, True)
    a, keywords = random_array(rng, shape, dtype), {"axis": axis, "log": log}
    if rng.random() < 0.5:
        return Call(db.softmax, {"a": a}, keywords, least_scale=0)
    y = np.exp(rng.standard_normal(shape))
    y /= y.sum(axis, keepdims=True)
    arrays = {"dy": a, "y": (np.log(y) if log else y).astype(a.dtype)}
    return Call(db.softmax_backward, arrays, keywords, least_scale=float(y.max()))


def _sort(rng: Rng, dtype: str) -> Call:
    shape, axis = slices(rng)
    a = random_array(rng, (shape[1 - axis], shape[axis]), dtype)
    return Call(db.sort, {"a": a}, {"descending": pick(rng, False, True)})


def _rearrangement(rng: Rng, dtype: str) -> Call:
    a, axis = random_array(rng, feature_map(rng), dtype), pick(rng, 0, 1, 2)
    indices = rng.integers(a.shape[axis], size=pick(rng, 1, 9, 40))
    parts = np.array_split(a, min(pick(rng, 2, 3, 12), a.shape[axis]), axis)
    return pick(
        rng,
        Call(db.concat, {"arrays": parts[::-1]}, {"axis": axis}),
        Call(db.take, {"a": a, "indices": indices}, {"axis": axis}),
        Call(db.tile, {"a": a}, {"reps": (2, 3)}),
    )


def _boxes(rng: Rng, dtype: str) -> Call:
    # With small whole corners and such a threshold, every dtype keeps the same boxes.
    count, threshold = pick(rng, 30, 300, 1500), pick(rng, 0.25, 0.5)
    low = rng.integers(1, 60, (count, 2))
    corners = np.hstack([low, low + rng.integers(1, 40, (count, 2))]).astype(as_dtype(dtype))
    scores, delta = random_array(rng, count), random_array(rng, (count, 4), dtype)
    sizes = {"input_size": (100, 100), "image_size": (640, 480)}
    return pick(
        rng,
        Call(db.boxes.nms, {"corners": corners, "scores": scores}, {"iou_threshold": threshold}),
        Call(db.boxes.iou, {"a": corners[:200], "b": corners}, {}),
        Call(db.boxes.decode, {"delta": delta, "anchors": corners}, sizes),
    )


def feature_map(rng: Rng) -> Shape:
    """Return an (N, C, ...) shape."""
    rank = pick(rng, 1, 2, 2, 3)
    size = rng.integers(5, (500, 50, 14)[rank - 1], rank).tolist()
    return (pick(rng, 1, 2, 4), pick(rng, 3, 16, 64), *size)


def slices(rng: Rng) -> tuple[Shape, int]:
    """Return the shape of a matrix, and the axis along which its slices lie."""
    length = pick(rng, 3, 32, 100, 1000, 5000, 40_000)
    # Only the larger ones get the kernels that are fitted to a length.
    count = int(rng.integers(2, pick(rng, 200_000, 200_000, 4_000_000) // length))
    return pick(rng, ((count, length), 1), ((length, count), 0))


#: By the name of its family, a function from a generator and a dtype to a call.
FAMILIES: dict[str, Callable[[Rng, str], Call]] = {
    "matrix product": _product,
    "elementwise": _elementwise,
    "pooling": _pooling,
    "reduction": _reduction,
    "softmax": _softmax,
    "sort": _sort,
    "rearrangement": _rearrangement,
    "boxes": _boxes,
}
