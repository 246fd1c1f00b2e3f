"""Which dtype a node computes in, where a model is loaded with a half `dtype`.

Only the layers turn float32 into the half type, and whatever reads their results follows them. So
masks, positions and other values that pass through no layer stay as the model declares them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import dnnbind as db
from dnnbind.onnx._graph import Node
from dnnbind.onnx._operators.table import Precision, Role
from dnnbind.onnx._values import FLOAT32, MIXED, DType, Known

_PASSING = "Expand", "Reshape", "Softmax", "Squeeze", "Transpose", "Unsqueeze"


class Dtypes(NamedTuple):
    """What the `MIXED` operands of a node become, and then its results. ``None`` changes none."""

    operands: DType | None = None
    results: DType | None = None


def mark_sensitive(nodes: Sequence[Node]) -> None:
    """Mark the nodes whose values a half type may not hold.

    Those are the nodes on the way to a softmax or a logarithm, where masks and tiny values live;
    the layers that read sums of squares, as after a spectrogram; and the layers whose results
    decide a shape, as a speech model's durations do.
    """
    wanted, squares, deciding = set[int](), set[int](), set[int]()
    for node in reversed(nodes):
        name = node.operator.name
        passes_on = name in _PASSING or any(each.role is Role.OPERAND for each in node.parameters)
        node.is_sensitive = passes_on and not wanted.isdisjoint(node.outputs)
        if node.is_sensitive or name in ("Softmax", "LogSoftmax", "Log"):
            wanted.update(node.arrays)
        deciding.update(node.on_host)
        if not deciding.isdisjoint(node.outputs):
            deciding.update(node.arrays)
            node.is_sensitive |= node.operator.precision is Precision.HALF
    for node in nodes:
        name, reads_squares = node.operator.name, not squares.isdisjoint(node.arrays)
        node.is_sensitive |= reads_squares and node.operator.precision is Precision.HALF
        if name == "Pow" or _is_square(node) or (reads_squares and name in ("Add", *_PASSING)):
            squares.update(node.outputs)


def _is_square(node: Node) -> bool:
    is_product = node.operator.name == "Mul" and node.inputs[0] == node.inputs[1]
    return is_product or node.operator.name == "ReduceSumSquare"


def dtypes_for(node: Node, operands: Sequence[db.Tensor | Known], half: DType) -> Dtypes:
    """Return the dtypes for a node, given the arrays that share one."""
    if not (floats := [each for each in operands if each.dtype in MIXED]):
        return Dtypes()
    name, precision = node.operator.name, node.operator.precision
    is_layer = precision is Precision.HALF
    is_widened = node.is_sensitive and (is_layer or name == "Softmax")
    if precision is Precision.WIDE or _is_square(node) or is_widened:
        return Dtypes(FLOAT32)
    tensors = [each for each in floats if isinstance(each, db.Tensor)]
    narrow = max((each.size for each in tensors if each.dtype == half), default=None)
    wide = max((each.size for each in tensors if each.dtype != half), default=None)
    # An outer product is no layer. It makes the angles of position encodings.
    is_outer = floats[0].ndim < 2 or (name == "MatMul" and floats[0].shape[-1] == 1)
    if narrow is None and (is_outer or not is_layer):
        return Dtypes(FLOAT32 if len({each.dtype for each in floats}) > 1 else None)
    if not all(each.fits(half) for each in floats if isinstance(each, Known)):
        return Dtypes(FLOAT32)
    if narrow is None or wide is None or is_layer:
        return Dtypes(half)
    # A residual sum stays half, and so does half data that is scaled by its statistics.
    stays_half = name in ("Add", "Sub", "Sum") or (name in ("Mul", "Div") and wide < narrow)
    return Dtypes(FLOAT32, half if stays_half and not node.is_sensitive else None)
