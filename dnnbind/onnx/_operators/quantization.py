"""Conversions to and from quantised values. The layers between them compute in floats."""

from __future__ import annotations

from typing import Any

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import along, axis_of
from dnnbind.onnx._operators.table import Own, operator
from dnnbind.onnx._values import FLOAT32, DType, is_integer


@operator("QuantizeLinear")
def _quantize(
    x: Own,
    scale: Own,
    zero: Own | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Any:
    dtype = np.dtype("uint8") if output_dtype is None else output_dtype
    dtype = dtype if zero is None else zero.dtype
    steps = x.to(dtype=scale.dtype) / _spread(scale, x, axis, block_size)
    steps = (db.round(steps) if is_integer(dtype) else steps).to(dtype=FLOAT32)
    if zero is not None:
        steps = steps + _spread(zero.to(dtype=FLOAT32), x, axis, block_size)
    return steps.to(dtype=dtype)


@operator("DequantizeLinear")
def _dequantize(
    x: Own,
    scale: Own,
    zero: Own | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Any:
    steps = x.to(dtype=FLOAT32)
    if zero is not None:
        steps = steps - _spread(zero.to(dtype=FLOAT32), x, axis, block_size)
    y = steps * _spread(scale.to(dtype=FLOAT32), x, axis, block_size)
    return y.to(dtype=scale.dtype if output_dtype is None else output_dtype)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Any:
    """Return a parameter of the whole tensor, of an axis or of blocks, so that it broadcasts."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_of(axis, x.ndim)
    if block_size:
        return db.take(parameter, np.arange(x.shape[axis]) // block_size, axis=axis)
    return along(parameter, axis, x.ndim)
