"""The ends of detectors: suppression, and features for each box."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import stacked
from dnnbind.onnx._operators.table import Number, Own, operator
from dnnbind.onnx._values import INT64, widened


@operator("NonMaxSuppression", waits=True)
def _suppress(
    boxes: Own,
    scores: Own,
    limit: Number = None,
    iou_threshold: Number = None,
    score_threshold: Number = None,
    *,
    center_point_box: Literal[0, 1],
) -> Any:
    """The result is ordered by image, then by class, then by score."""
    boxes, scores = widened(boxes), widened(scores)
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = db.concat([db.minimum(first, second), db.maximum(first, second)], -1)
    passes = db.full(scores.shape, 1) if score_threshold is None else scores > score_threshold
    rows = [db.empty((0, 3), dtype=INT64)]
    for image in range(len(boxes) if limit else 0):
        classes, found = db.nonzero(passes[image])
        own = db.take(scores[image].reshape(-1), classes * scores.shape[2] + found, mode="clip")
        candidates = db.take(corners[image], found, mode="clip")
        kept = db.boxes.nms(candidates, own, iou_threshold or 0, classes=classes)
        classes, order = db.sort(db.take(classes, kept, mode="clip"))
        found = db.take(found, db.take(kept, order, mode="clip"), mode="clip")
        # A box is among the best of its class unless the one `limit` places up is in it too.
        earlier = db.pad(classes, (min(limit, len(classes)), 0), value=-1)[: len(classes)]
        table = stacked([db.full(len(classes), image, dtype=INT64), classes, found], 1)
        rows.append(db.take(table, *db.nonzero(db.not_equal(classes, earlier)), mode="clip"))
    return db.concat(rows)


@operator("RoiAlign", waits=True)
def _roi_align(
    x: Own,
    rois: Own,
    batch_indices: Own,
    *,
    mode: Literal["avg"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
) -> Any:
    """The images are laid one below the other, and sampled as one."""
    (n, c, height, width), count = x.shape, len(rois)
    if not count:
        return db.empty((0, c, output_height, output_width), dtype=x.dtype)
    is_aligned = coordinate_transformation_mode == "half_pixel"
    corners = rois.to(dtype="float64") * spatial_scale - 0.5 * is_aligned

    def samples(axis: int, bins: int, size: int) -> tuple[Tensor, Tensor]:
        """Return the positions and their weights, as (boxes, bins, samples)."""
        start, length = corners[:, axis, None, None], corners[:, axis + 2] - corners[:, axis]
        step = (length if is_aligned else db.maximum(length, 1))[:, None, None] / bins
        each = db.full((), sampling_ratio, dtype="float64") if sampling_ratio else db.ceil(step)
        index = db.asarray(
            np.arange(max(sampling_ratio or math.ceil(db.max(step).item()), 1), dtype=float)
        )
        at = start + step * (np.arange(float(bins))[:, None] + (index + 0.5) / db.maximum(each, 1))
        counts = (index < each) & (at >= -1) & (at <= size)
        return db.clip(at, 0, size - 1), db.where(counts, 1 / each, 0)

    ys, y_weights = samples(1, output_height, height)
    xs, x_weights = samples(0, output_width, width)
    ys = ys + db.take(np.arange(float(n)) * height, batch_indices)[:, None, None]
    shape = *ys.shape, *xs.shape[1:]
    columns = db.broadcast_to((2 * xs[:, None, None] + 1) / width - 1, shape)
    rows = db.broadcast_to((2 * ys[..., None, None] + 1) / (n * height) - 1, shape)
    grid = stacked([columns, rows], -1).to(dtype=widened(x).dtype).reshape(1, count, -1, 2)
    images = x.permute(1, 0, 2, 3).reshape(1, c, n * height, width)
    taps = widened(db.grid_sample(images, grid, padding_mode="border")).reshape(c, *shape)
    weights = (y_weights[..., None, None] * x_weights[:, None, None]).to(dtype=taps.dtype)
    return db.sum(taps * weights, (3, 5)).permute(1, 0, 2, 3).to(dtype=x.dtype)
