"""ONNX's operators in dnnbind's public functions, one family a file. None optimises anything."""

from dnnbind.onnx._operators import (  # noqa: F401 - each enters its operators in the table
    activations,
    attention,
    casts,
    control,
    convolution,
    detection,
    elementwise,
    generators,
    indexing,
    norms,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    sequences,
    shapes,
    signal,
)
from dnnbind.onnx._operators.table import OPERATORS

__all__ = ["OPERATORS"]
