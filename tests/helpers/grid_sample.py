"""`grid_sample` by PyTorch, or by a plain loop where that has none."""

import math

import numpy as np
import torch
from torch.nn import functional

from tests.helpers.support import as_float64


def cubic_matrix(coordinates, length, padding_mode, align_corners):
    """Return the weight of each pixel of an axis, for each coordinate."""
    matrix = np.zeros((len(coordinates), length))
    for row, g in zip(matrix, coordinates, strict=True):
        at = (g + 1) / 2 * (length - 1) if align_corners else ((g + 1) * length - 1) / 2
        for i in range(math.floor(at) - 1, math.floor(at) + 3):
            t = abs(at - i)
            weight = 1.25 * t**3 - 2.25 * t**2 + 1 if t < 1 else -0.75 * (t - 1) * (t - 2) ** 2
            if padding_mode == "reflection":
                back = range(length - 2, 0, -1) if align_corners else range(length - 1, -1, -1)
                period = [*range(length), *back]
                row[period[i % len(period)]] += weight
            elif padding_mode == "border" or 0 <= i < length:
                row[min(max(i, 0), length - 1)] += weight
    return matrix


def cubic_loop(x, grid, padding_mode, align_corners):
    images = []
    for image, points in zip(x, grid.reshape(len(x), -1, x.ndim - 2), strict=True):
        values = np.broadcast_to(image, (len(points), *image.shape))
        for coordinates in points.T:
            matrix = cubic_matrix(coordinates, values.shape[-1], padding_mode, align_corners)
            values = np.einsum("p...i,pi->p...", values, matrix)
        images.append(values.T.reshape(-1, *grid.shape[1:-1]))
    return np.array(images)


def sampled(x, grid, mode="linear", padding_mode="zeros", align_corners=False):
    x, grid = as_float64(x), as_float64(grid)
    if mode == "cubic" and x.ndim != 4:  # PyTorch has that for two axes only
        return cubic_loop(x, grid, padding_mode, align_corners)
    if x.ndim == 3:
        rows = np.concatenate([grid, np.zeros_like(grid)], -1)[:, None]
        return sampled(x[:, :, None], rows, mode, padding_mode, align_corners)[:, :, 0]
    name = mode if mode == "nearest" else f"bi{mode}"
    operands = map(torch.from_numpy, (x, grid))
    return functional.grid_sample(*operands, name, padding_mode, align_corners).numpy()
