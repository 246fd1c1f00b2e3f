"""Elementwise nodes and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnbind._core.arguments import Shape, integer, integers, is_number_type, real
from dnnbind._core.dtypes import BOOL, FLOAT32, DType, as_dtype
from dnnbind._core.spec import Spec, packed_spec
from dnnbind.bindings._arguments import member
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor
from dnnbind.bindings.cudnn._generated import PointwiseMode, ReductionMode
from dnnbind.bindings.cudnn._graph.base import INT32, POINTWISE, REDUCTION, Graph, Node, check_bool
from dnnbind.bindings.cudnn._graph.tensors import Axes, GraphTensor
from dnnbind.bindings.cudnn._library import DATA_TYPES, data_type

_BINARY = {"ADD", "ADD_SQUARE", "ATAN2", "DIV", "MAX", "MIN", "MOD", "MUL", "POW", "SUB"}
_BINARY |= {"LOGICAL_AND", "LOGICAL_OR"}
_COMMUTATIVE = {"ADD", "MAX", "MIN", "MUL", "CMP_EQ", "CMP_NEQ", "LOGICAL_AND", "LOGICAL_OR"}
# The attributes for the inputs, then for the result.
_OPERANDS = (
    (
        raw.CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
        raw.CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
        raw.CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
    ),
    raw.CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
)
_GRADIENT_OPERANDS = (
    (raw.CUDNN_ATTR_OPERATION_POINTWISE_DYDESC, raw.CUDNN_ATTR_OPERATION_POINTWISE_XDESC),
    raw.CUDNN_ATTR_OPERATION_POINTWISE_DXDESC,
)
# By an activation's name and the keyword.
_PARAMETERS = {
    ("RELU", "lower_clip"): raw.CUDNN_ATTR_POINTWISE_RELU_LOWER_CLIP,
    ("RELU", "upper_clip"): raw.CUDNN_ATTR_POINTWISE_RELU_UPPER_CLIP,
    ("RELU", "slope"): raw.CUDNN_ATTR_POINTWISE_RELU_LOWER_CLIP_SLOPE,
    ("ELU", "alpha"): raw.CUDNN_ATTR_POINTWISE_ELU_ALPHA,
    ("SOFTPLUS", "beta"): raw.CUDNN_ATTR_POINTWISE_SOFTPLUS_BETA,
    ("SWISH", "beta"): raw.CUDNN_ATTR_POINTWISE_SWISH_BETA,
}


class PointwiseNodes(Graph):
    def pointwise(
        self,
        mode: PointwiseMode | str,
        *inputs: GraphTensor | float,
        dtype: Any = None,
        axis: int | None = None,
        **parameters: float,
    ) -> GraphTensor:
        """Return an elementwise operation, with NumPy's broadcasting. An input may be a number.

        A ``_BWD`` mode takes `dy` and the activation's input. ``BINARY_SELECT`` takes two values,
        then the condition that picks the first. ``GEN_INDEX`` numbers the elements along `axis`.

        Args:
            mode: A `PointwiseMode`, or its name.
            inputs: One to three, as the mode needs.
            dtype: That of the result, if it is to be rounded before the next node reads it.
            axis: For ``GEN_INDEX``.
            parameters: `lower_clip`, `upper_clip` and `slope` for ``RELU``; `alpha` for ``ELU``;
                `beta` for ``SOFTPLUS`` and ``SWISH``.
        """
        mode = member(PointwiseMode, mode)
        if len(inputs) != (count := _input_count(mode)):
            raise ValueError(f"{mode.name} takes {count} inputs, not {len(inputs)}")
        given: list[Any] = [each for each in inputs if not is_number_type(type(each))]
        self._check(**{f"input {n} of {mode.name}": each for n, each in enumerate(given)})
        shape, settings = _broadcast(mode, given), _parameters(mode, parameters)
        if (axis is None) == (mode is PointwiseMode.GEN_INDEX):
            raise ValueError("axis is for GEN_INDEX, which needs it")
        if axis is not None:
            axis = _axes_of(given[0], integer("axis", axis))[0] - len(shape)
        if dtype is not None:
            data_type(dtype := as_dtype(dtype), DATA_TYPES)
            if dtype == BOOL and not _gives_bool(mode):
                raise ValueError(f"{mode.name} gives no bool; the CMP modes do")
        compute = self._compute_for(given)
        operands = [e if isinstance(e, GraphTensor) else self._literal(e, compute) for e in inputs]
        for each in _conditions(mode, operands):
            check_bool(each)
        return self._pointwise(mode, operands, dtype, settings, axis)

    def reduction(
        self, mode: ReductionMode | str, x: GraphTensor, axes: int | Sequence[int] | None = None
    ) -> GraphTensor:
        """Return a reduction over `axes`, or over all. They are kept, with the size 1.

        A sum of floats is made with atomic additions, so its last bits vary from run to run.
        """
        mode = member(ReductionMode, mode)
        self._check(x=x)
        reduced = range(len(x.shape)) if axes is None else _axes_of(x, axes)
        shape = tuple(1 if axis in reduced else n for axis, n in enumerate(x.shape))
        # No engine has these two.
        if mode is ReductionMode.AVG:
            mode, x = ReductionMode.ADD, self.pointwise("MUL", x, math.prod(shape) / x._spec.size)
        elif mode is ReductionMode.NORM1:
            mode, x = ReductionMode.ADD, self.pointwise("ABS", x)
        if shape == x.shape and mode.name in ("ADD", "MUL", "MIN", "MAX", "AMAX"):
            # cuDNN infers the axes from the shapes, and would guess.
            return self.pointwise("ABS" if mode is ReductionMode.AMAX else "IDENTITY", x)
        result = self._reduction(mode, x, shape)
        self._adds_atomically |= mode is ReductionMode.ADD and result.dtype != INT32
        return result

    def _literal(self, value: float, compute: DType) -> GraphTensor:
        is_exact = compute == INT32 and isinstance(value, int | np.integer)
        return self.scalar(value, INT32 if is_exact else None)

    def _pointwise(
        self,
        mode: PointwiseMode,
        inputs: list[GraphTensor],
        dtype: DType | None = None,
        settings: dict[int, float] | None = None,
        axis: int | None = None,
        compute: DType | None = None,
    ) -> GraphTensor:
        shape = _broadcast(mode, inputs)
        if mode.name in _COMMUTATIVE and inputs[0].shape != shape:
            inputs = inputs[::-1]  # more engines can broadcast the second input
        if compute is None:
            compute = BOOL if mode.name.startswith("LOGICAL") else self._compute_for(inputs)
        if dtype is None:
            is_index = mode is PointwiseMode.GEN_INDEX
            dtype = BOOL if _gives_bool(mode) else INT32 if is_index else compute
        result = self._result(mode.name.lower(), _like(inputs, shape, dtype))
        precision = data_type(compute, DATA_TYPES)

        def configure(operation: Descriptor, axes: Axes) -> None:
            own = (
                Descriptor(raw.CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
                .set(raw.CUDNN_ATTR_POINTWISE_MODE, raw.CUDNN_TYPE_POINTWISE_MODE, mode)
                .set(raw.CUDNN_ATTR_POINTWISE_MATH_PREC, raw.CUDNN_TYPE_DATA_TYPE, precision)
            )
            for attribute, value in (settings or {}).items():
                own.set(attribute, raw.CUDNN_TYPE_DOUBLE, value)
            if axis is not None:
                own.set_ints(raw.CUDNN_ATTR_POINTWISE_AXIS, axes.order.index(axis))
            operation.link(raw.CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, own.finalize())

        reads, writes = _GRADIENT_OPERANDS if mode.name.endswith("_BWD") else _OPERANDS
        operands = dict(zip(reads, inputs, strict=False))
        self._nodes.append(Node(POINTWISE, operands, {writes: result}, configure, mode=mode))
        return result

    def _reduction(self, mode: ReductionMode, x: GraphTensor, shape: Shape) -> GraphTensor:
        compute = self._compute_for([x])
        result = self._result("reduction", x._spec.packed(None, compute, shape))
        precision = data_type(compute, DATA_TYPES)

        def configure(operation: Descriptor, axes: Axes) -> None:
            own = Descriptor(raw.CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
            own.set(raw.CUDNN_ATTR_REDUCTION_OPERATOR, raw.CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, mode)
            own.set(raw.CUDNN_ATTR_REDUCTION_COMP_TYPE, raw.CUDNN_TYPE_DATA_TYPE, precision)
            operation.link(raw.CUDNN_ATTR_OPERATION_REDUCTION_DESC, own.finalize())

        self._nodes.append(
            Node(
                REDUCTION,
                {raw.CUDNN_ATTR_OPERATION_REDUCTION_XDESC: x},
                {raw.CUDNN_ATTR_OPERATION_REDUCTION_YDESC: result},
                configure,
            )
        )
        return result

    def _compute_for(self, inputs: list[GraphTensor]) -> DType:
        """An int32 graph computes in float32 where it meets a float, such as a scale."""
        has_float = any(each.dtype.kind not in "biu" for each in inputs)
        return FLOAT32 if self._compute == INT32 and has_float else self._compute


def _input_count(mode: PointwiseMode) -> int:
    if mode is PointwiseMode.BINARY_SELECT:
        return 3
    return 1 + (mode.name in _BINARY or mode.name.startswith("CMP") or mode.name.endswith("_BWD"))


def _gives_bool(mode: PointwiseMode) -> bool:
    return mode.name.startswith(("CMP", "LOGICAL"))


def _conditions(mode: PointwiseMode, inputs: list[GraphTensor]) -> list[GraphTensor]:
    """Return those that are read as true or false. Only ``BINARY_SELECT`` has a third input."""
    return inputs if mode.name.startswith("LOGICAL") else inputs[2:]


def _broadcast(mode: PointwiseMode, inputs: list[GraphTensor]) -> Shape:
    if not inputs:
        raise ValueError(f"{mode.name} needs a tensor among its inputs")
    try:
        return np.broadcast_shapes(*(each.shape for each in inputs))
    except ValueError:
        listed = " and ".join(map(repr, inputs))
        raise ValueError(f"{mode.name} cannot broadcast {listed} together") from None


def _like(inputs: list[GraphTensor], shape: Shape, dtype: DType) -> Spec:
    """Return a packed spec in the memory order of the first input that has all the elements."""
    ranked = [each for each in inputs if len(each.shape) == len(shape)]
    first = next((each for each in ranked if each.shape == shape), ranked[0])
    return first._spec.packed(None, dtype, shape) if shape else packed_spec((), dtype, None)


def _parameters(mode: PointwiseMode, parameters: dict[str, float]) -> dict[int, float]:
    activation = mode.name.rpartition("_")[0]
    known = [keyword for name, keyword in _PARAMETERS if name == activation]
    for keyword in parameters.keys() - known:
        raise TypeError(f"{mode.name} takes {', '.join(known) or 'no parameter'}, not {keyword}")
    return {_PARAMETERS[activation, key]: real(key, value) for key, value in parameters.items()}


def _axes_of(x: GraphTensor, axes: Any) -> Shape:
    rank, given = len(x.shape), integers("axes", axes)
    if not all(-rank <= axis < rank for axis in given):
        raise ValueError(f"{x} has no axis {axes}")
    return tuple(axis % rank for axis in given)
