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
from dnnbind.onnx._values import FLOAT32, HALVES, DType, Known

#: The types that stand for each other in such a model.
MIXED = (FLOAT32, *HALVES)


class Dtypes(NamedTuple):
    """What the `MIXED` operands of a node become, and then its results. ``None`` changes none."""

    operands: DType | None = None
    results: DType | None = None


def dtypes_for(node: Node, operands: Sequence[db.Tensor | Known], half: DType) -> Dtypes:
    """Return the dtypes for a node, given the arrays that share one."""
    if not (floats := [each for each in operands if each.dtype in MIXED]):
        return Dtypes()
    computed = {each.dtype for each in floats if isinstance(each, db.Tensor)}
    is_square = node.operator.name == "Mul" and node.inputs[0] == node.inputs[1]
    if node.operator.precision is Precision.WIDE or is_square:
        return Dtypes(FLOAT32)
    # An outer product is no layer. It makes the angles of position encodings.
    is_outer = floats[0].ndim < 2 or (node.operator.name == "MatMul" and floats[0].shape[-1] == 1)
    if half not in computed and (node.operator.precision is not Precision.HALF or is_outer):
        return Dtypes(FLOAT32 if len({each.dtype for each in floats}) > 1 else None)
    if not all(each.fits(half) for each in floats if isinstance(each, Known)):
        return Dtypes(FLOAT32)
    is_arithmetic = any(each.role is Role.OPERAND for each in node.parameters)
    return Dtypes(FLOAT32, half) if is_arithmetic and len(computed) > 1 else Dtypes(half)
