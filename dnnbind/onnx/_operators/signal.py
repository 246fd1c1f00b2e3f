"""Fourier transforms, as products with their matrices. Complex numbers are a last axis of 2."""

from __future__ import annotations

from typing import Any

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import moved
from dnnbind.onnx._operators.table import Number, Precision, operator

#: The matrix grows with the square of the length.
MAX_LENGTH = 2048


@operator("DFT", precision=Precision.WIDE)
def _fourier(x: Tensor, length: Number = None, axis: Number = None, *, onesided: int) -> Any:
    """The sums are in float64, since most of their terms cancel."""
    axis = -2 if axis is None else axis
    signal = moved(x, axis, -2)
    inputs, parts = signal.shape[-2:]
    if max(inputs, length := length or inputs) > MAX_LENGTH:
        raise db.NotSupportedError(f"the transform is longer than {MAX_LENGTH}")
    # The transforms of a 1 and of an i, at each place.
    images = np.fft.fft(np.kron(np.eye(inputs), np.array([[1], [1j]])[:parts]), length)
    images = np.ascontiguousarray(images[:, : length // 2 + 1] if onesided else images)
    rows = signal.reshape(*signal.shape[:-2], inputs * parts).to(dtype="float64")
    y = db.matmul(rows, images.view("float64")).to(dtype=x.dtype)
    return moved(y.reshape(*rows.shape[:-1], images.shape[1], 2), -2, axis)


@operator("STFT", precision=Precision.WIDE)
def _short_time_fourier(
    x: Tensor, step: Number, window: Tensor | None = None, length: Number = None, *, onesided: int
) -> Any:
    x = x if x.ndim == 3 else x[..., None]
    length = length or (x.shape[1] if window is None else len(window))
    starts = np.arange(0, x.shape[1] - length + 1, step)
    frames = db.take(x, starts[:, None] + np.arange(length), axis=1, mode="clip")
    frames = frames if window is None else frames * window[:, None]
    return _fourier(frames, onesided=onesided)
