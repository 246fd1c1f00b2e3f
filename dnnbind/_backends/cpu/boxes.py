"""Bounding boxes. IoUs are rounded step by step as on a GPU, so NMS keeps the same boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dnnbind._backends.cpu.sort import stable_order
from dnnbind._core.dtypes import Array, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.boxes import DecodeProblem, IouProblem, NmsProblem
from dnnbind._core.view import View

# IoUs are computed this many at a time, so that the temporaries stay in the cache.
_PAIRS = 1 << 16


def decode(problem: DecodeProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Decode x and y together."""
    delta, anchors, result = widen(views[0].numpy()), widen(views[1].numpy()), views[2].numpy()
    scale, shift, limit = np.array(scalars, delta.dtype).reshape(3, 2)
    growth = delta[..., 2:]
    centre = (anchors[:, :2] + delta[..., :2] * anchors[:, 2:]) * scale + shift
    half = anchors[:, 2:] * np.where(growth < 1, np.exp(growth), math.e * growth) * scale / 2
    result[..., :2] = np.clip(centre - half, 0, limit)
    result[..., 2:] = np.clip(centre + half, 0, limit)


def iou(problem: IouProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Fill the result a band of rows at a time."""
    a, b, result = _columns(views[0]), _columns(views[1]), views[2].numpy()
    rows = -(-_PAIRS // result.shape[1])
    for start in range(0, len(result), rows):
        result[start : start + rows] = _overlap(a[:, start : start + rows, None], b)


def nms(problem: NmsProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Keep the best box that is left, and drop the boxes that it suppresses."""
    kept, count = views[-2].numpy(), 0
    order = stable_order(views[1].numpy(), descending=True)
    boxes = _columns(views[0])[:, order]
    classes = views[2].numpy()[order] if problem.classes else np.zeros(len(order), bool)
    alive = np.ones(len(order), bool)
    threshold = boxes.dtype.type(scalars[0])
    for i, index in enumerate(order):
        if alive[i]:
            kept[count], count = index, count + 1
            spared = _overlap(boxes[:, i, None], boxes[:, i:]) <= threshold
            alive[i:] &= spared | (classes[i:] != classes[i])
    views[-1].numpy()[...] = count


def _columns(corners: View) -> Array:
    return np.ascontiguousarray(widen(corners.numpy()).T)


def _overlap(a: Array, b: Array) -> Array:
    """Return the intersection over union of boxes whose first axis is x1, y1, x2 and y2."""
    width, height = (np.minimum(a[k + 2], b[k + 2]) - np.maximum(a[k], b[k]) for k in (0, 1))
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)]
    shared = width * height
    ratio = shared / (areas[0] + areas[1] - shared)
    return np.where((width > 0) & (height > 0) & (ratio > 0), ratio, 0)
