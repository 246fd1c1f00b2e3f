"""Fourier transforms, as products with their matrices. Complex numbers are a last axis of 2."""

from __future__ import annotations

from typing import Any

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import moved
from dnnbind.onnx._operators.table import Number, Precision, operator
from dnnbind.onnx._values import widened

#: The matrix grows with the square of the length.
MAX_LENGTH = 4096


@operator("DFT", precision=Precision.WIDE)
def _fourier(
    x: Tensor, length: Number = None, axis: Number = None, *, inverse: int, onesided: int
) -> Any:
    axis = -2 if axis is None else axis
    signal = moved(widened(x), axis, -2)
    inputs, parts = signal.shape[-2:]
    is_to_real = inverse and onesided
    length = length or (2 * (inputs - 1) if is_to_real else inputs)
    if max(inputs, length) > MAX_LENGTH:
        raise db.NotSupportedError(f"the transform is longer than {MAX_LENGTH}")
    # The transforms of a 1 and of an i, at each place.
    units = np.kron(np.eye(inputs), np.array([[1], [1j]])[:parts])
    images = (np.fft.irfft if is_to_real else np.fft.ifft if inverse else np.fft.fft)(units, length)
    images = images[:, : length // 2 + 1] if onesided and not inverse else images
    matrix = np.stack([images] if is_to_real else [images.real, images.imag], -1)
    rows = signal.reshape(*signal.shape[:-2], inputs * parts)
    y = db.matmul(rows, matrix.reshape(len(matrix), -1).astype(rows.dtype))
    return moved(y.reshape(*rows.shape[:-1], *matrix.shape[1:]), -2, axis).to(dtype=x.dtype)


@operator("STFT", precision=Precision.WIDE)
def _short_time_fourier(
    x: Tensor, step: Number, window: Tensor | None = None, length: Number = None, *, onesided: int
) -> Any:
    x = x if x.ndim == 3 else x[..., None]
    length = length or (x.shape[1] if window is None else len(window))
    starts = np.arange(0, x.shape[1] - length + 1, step)
    frames = db.take(x, starts[:, None] + np.arange(length), axis=1, mode="clip")
    frames = frames if window is None else frames * window[:, None]
    return _fourier(frames, inverse=0, onesided=onesided)
