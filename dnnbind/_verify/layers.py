"""Random calls of the layers, the losses and the array functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.elementwise.activations import ACTIVATIONS
from dnnbind._core.problems.grid_sample import PADDING_MODES, TAPS
from dnnbind._core.problems.rearrange import SCATTER_REDUCTIONS
from dnnbind._core.problems.recurrent import DIRECTIONS, GATES
from dnnbind._core.problems.resize import MODES
from dnnbind._verify.calls import Call, Rng, pick, random_array
from dnnbind._verify.filters import random_ndimage
from dnnbind._verify.operations import feature_map, slices
from dnnbind._verify.reference import on_the_cpu

# At a kink, rounding would decide the gradient.
_SMOOTH = (None, None, "silu", "gelu")
_UNARY = (
    "abs negative sign exp erf sin cos floor ceil round isnan trunc expm1 arctan sinh cosh arcsinh"
)
_BINARY = ("maximum", "minimum", "remainder", "fmod", "less", "greater_equal", "logical_and")


def _norm(rng: Rng, dtype: str) -> Call:
    name = pick(rng, "layer_norm", "rms_norm", "group_norm", "batch_norm_training")
    keywords: dict[str, Any] = {}
    if name in ("layer_norm", "rms_norm"):
        shape, axis = slices(rng)
        keywords["axis"] = axis
    else:
        shape, axis, keywords["activation"] = feature_map(rng), 1, pick(rng, *_SMOOTH)
        if name == "group_norm":
            keywords["groups"] = math.gcd(shape[1], pick(rng, 1, 4, 32, shape[1]))
    roles = ["x", *["dy"] * (is_gradient := rng.random() < 0.5)]
    arrays = {role: random_array(rng, shape, dtype) for role in roles}
    for role in ("scale", "bias")[: 1 if name == "rms_norm" else 2]:
        if rng.random() < 0.75:
            arrays[role] = random_array(rng, shape[axis], dtype)
    operation = getattr(db, name + "_backward" * is_gradient)
    return Call(operation, arrays, keywords | {"eps": 0.01})


def _attention(rng: Rng, dtype: str) -> Call:
    batch, heads, depth = pick(rng, 1, 2), pick(rng, 1, 4), pick(rng, 20, 32, 64, 128)
    queries, keys = (pick(rng, 3, 64, 197, 300) for _ in range(2))
    q = random_array(rng, (batch, heads, queries, depth), dtype)
    k, v = random_array(rng, (2, batch, pick(rng, 1, heads), keys, depth), dtype)
    arrays, keywords = {"q": q, "k": k, "v": v}, {"causal": pick(rng, False, True)}
    if rng.random() < 0.4:
        added = random_array(rng, (batch, 1, pick(rng, 1, queries), keys), dtype)
        arrays["mask"] = pick(rng, added, added > 0)
    if rng.random() < 0.5:
        return Call(db.attention, arrays, keywords)
    y, stats = on_the_cpu(db.attention, **arrays, **keywords, return_stats=True)
    arrays |= {"dy": random_array(rng, y.shape, dtype), "y": y, "stats": stats}
    return Call(db.attention_backward, arrays, keywords, least_scale=2)


def _linear(rng: Rng, dtype: str) -> Call:
    rows, depth, columns = pick(rng, 1, 197, 3000), pick(rng, 7, 96, 768), pick(rng, 10, 384, 1000)
    arrays = {"x": random_array(rng, (rows, depth), dtype)}
    arrays["w"] = (rng.standard_normal((columns, depth)) / math.sqrt(depth)).astype(
        arrays["x"].dtype
    )
    for role, shape in (("bias", (columns,)), ("residual", (rows, columns))):
        if rng.random() < 0.5:
            arrays[role] = random_array(rng, shape, dtype)
    keywords = {"activation": pick(rng, None, "gelu", pick(rng, *ACTIVATIONS))}
    return Call(db.linear, arrays, keywords, least_scale=4)


def _resize(rng: Rng, dtype: str) -> Call:
    shape, ratio = feature_map(rng), pick(rng, 0.1, 0.5, 0.7, 1.3, 2)
    size = tuple(max(round(n * ratio), 1) for n in shape[2:])
    keywords: dict[str, Any] = {"mode": pick(rng, *MODES)}
    if len(MODES[keywords["mode"]]) > 1:
        keywords |= {name: pick(rng, False, True) for name in ("align_corners", "antialias")}
    if rng.random() < 0.5:
        return Call(db.resize, {"x": random_array(rng, shape, dtype)}, keywords | {"size": size})
    dy = random_array(rng, shape[:2] + size, dtype)
    return Call(db.resize_backward, {"dy": dy}, keywords | {"x_shape": shape})


def _recurrence(rng: Rng, dtype: str) -> Call:
    cell, direction = pick(rng, *GATES), pick(rng, *DIRECTIONS)
    steps, batch, inputs = pick(rng, 1, 6, 20), pick(rng, 1, 3, 18), pick(rng, 5, 64)
    passes, units = len(DIRECTIONS[direction]), pick(rng, 7, 32, 150)
    gates = passes, GATES[cell] * units
    shapes = {"x": (steps, batch, inputs), "bias": gates, "h": (passes, batch, units)}
    arrays = {name: random_array(rng, shape, dtype) for name, shape in shapes.items()}
    # With larger weights, rounding errors would grow from step to step.
    for name, depth in (("w", inputs), ("r", units)):
        weights = rng.standard_normal((*gates, depth)) / (2 * math.sqrt(depth))
        arrays[name] = weights.astype(as_dtype(dtype))
    arrays["lengths"] = rng.integers(1, 2 * steps, batch)
    keywords: dict[str, Any] = {"direction": direction, "clip": pick(rng, None, 1.5)}
    if cell == "gru":
        keywords["reset_after"] = pick(rng, False, True)
    return Call(getattr(db, cell), arrays, keywords)


def _grid_sample(rng: Rng, dtype: str) -> Call:
    x = random_array(rng, feature_map(rng), dtype)
    size = rng.integers(1, 20, x.ndim - 2).tolist()
    # Such coordinates give exact positions, so every dtype takes the same pixels.
    grid = (rng.integers(-96, 97, (len(x), *size, len(size))) / 64).astype(x.dtype)
    keywords = {
        "mode": pick(rng, *TAPS),
        "padding_mode": pick(rng, *PADDING_MODES),
        "align_corners": pick(rng, False, True),
    }
    return Call(db.grid_sample, {"x": x, "grid": grid}, keywords)


def _training(rng: Rng, dtype: str) -> Call:
    shape = pick(rng, feature_map(rng), (pick(rng, 3, 40), pick(rng, 2, 1000, 50_257)))
    logits = random_array(rng, shape, dtype)
    labels = rng.integers(-1, shape[1], shape[:1] + shape[2:])
    arrays, keywords = {"logits": logits, "labels": labels}, {"ignore_index": -1}
    dy = random_array(rng, labels.shape, dtype)
    return pick(
        rng,
        Call(db.cross_entropy, arrays, keywords),
        Call(db.cross_entropy_backward, {"dy": dy} | arrays, keywords),
        Call(db.dropout, {"x": logits}, {"p": 0.3, "seed": int(rng.integers(2**63))}),
        Call(
            pick(rng, db.random_uniform, db.random_normal),
            {"seed": rng.integers(2**63, size=1)},
            {"shape": shape, "dtype": dtype},
        ),
    )


def _function(rng: Rng, dtype: str) -> Call:
    a, b = random_array(rng, (2, *feature_map(rng)), dtype)
    widths = [pick(rng, (0, 0), (1, 2), (7, 0)) for _ in a.shape]
    mode = pick(rng, "constant", "reflect", "edge", "wrap")
    return pick(
        rng,
        Call(getattr(db, pick(rng, *_UNARY.split())), {"a": a}, {}),
        Call(getattr(db, pick(rng, *_BINARY)), {"a": a, "b": b[:1]}, {}),
        Call(db.where, {"condition": a > b, "x": a, "y": b}, {}),
        Call(db.pad, {"x": a}, {"widths": widths, "mode": mode}),
    )


def _along_axis(rng: Rng, dtype: str) -> Call:
    shape, axis = slices(rng)
    a, along, length = random_array(rng, shape, dtype), {"axis": axis}, shape[axis]
    picks = rng.integers(-length, length, pick(rng, 5, 40))
    values = random_array(rng, np.take(a, picks, axis).shape, dtype)
    each = rng.integers(-length, length, values.shape)
    reduce = pick(rng, None, *SCATTER_REDUCTIONS)
    return pick(
        rng,
        Call(getattr(db, pick(rng, "max", "min", "argmax", "var", "cumsum")), {"a": a}, along),
        Call(db.topk, {"a": a}, along | {"k": min(pick(rng, 1, 5, 100), length)}),
        Call(db.take_along_axis, {"a": a, "indices": each}, along),
        Call(db.index_add, {"a": a, "indices": picks, "values": values}, along),
        Call(db.scatter, {"a": a, "indices": picks, "values": values}, along | {"reduce": reduce}),
    )


#: By the name of its family, a function from a generator and a dtype to a call. None waits.
LAYER_FAMILIES: dict[str, Callable[[Rng, str], Call]] = {
    "norm": _norm,
    "attention": _attention,
    "linear": _linear,
    "resize": _resize,
    "grid sample": _grid_sample,
    "recurrent layer": _recurrence,
    "ndimage": random_ndimage,
    "loss and dropout": _training,
    "array function": _function,
    "along an axis": _along_axis,
}
