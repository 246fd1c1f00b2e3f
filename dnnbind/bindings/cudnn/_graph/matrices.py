"""Matrix products, and the reshapes that go between them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dnnbind._core.arguments import Shape, integers
from dnnbind._core.dtypes import FLOAT32, DType, is_float8
from dnnbind._core.layout import reshaped_strides, resolve_shape
from dnnbind._core.spec import packed_spec
from dnnbind.bindings.cudnn import raw
from dnnbind.bindings.cudnn._backend import Descriptor
from dnnbind.bindings.cudnn._graph.base import INT32, MATMUL, RESHAPE, Graph, Node, checked_shape
from dnnbind.bindings.cudnn._graph.tensors import Axes, GraphTensor, Storage
from dnnbind.bindings.cudnn._library import DATA_TYPES, data_type


class MatrixNodes(Graph):
    def matmul(self, a: GraphTensor, b: GraphTensor) -> GraphTensor:
        """Return the products of (..., M, K) and (..., K, N) matrices. Leading axes broadcast.

        To multiply by a transpose, declare it with strides. cuDNN multiplies float32 only as
        TF32, which ``dnnbind.options(tf32=True)`` allows.
        """
        self._check(a=a, b=b)
        if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
            raise ValueError(f"matmul takes (..., M, K) and (..., K, N), not {a} and {b}")
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise ValueError(f"matmul cannot broadcast the leading axes of {a} and {b}") from None
        return self._matmul(a, b, batch, product_dtype("matmul", a, b, self._compute))

    def reshape(self, x: GraphTensor, shape: Sequence[int]) -> GraphTensor:
        """Regroup the elements in row-major order, as a view. One size may be -1."""
        self._check(x=x)
        try:
            sizes = resolve_shape(integers("shape", shape), math.prod(x.shape))
        except ValueError:
            raise ValueError(f"{x} does not have the elements of the shape {shape}") from None
        strides = reshaped_strides(x.shape, x.strides, checked_shape(x.name, sizes))
        if strides is None:
            raise ValueError(f"no strides give {x} the shape {sizes}; it would take a copy")
        result = self._restride(x, sizes, strides)
        x._keeps_strides = result._keeps_strides = True
        return result

    def _matmul(self, a: GraphTensor, b: GraphTensor, batch: Shape, sums: DType) -> GraphTensor:
        shape = (*batch, a.shape[-2], b.shape[-1])
        result = self._result("matmul", packed_spec(shape, sums, None))
        precision = data_type(sums, DATA_TYPES)
        self._strided |= {a, b}

        def configure(operation: Descriptor, axes: Axes) -> None:
            own = Descriptor(raw.CUDNN_BACKEND_MATMUL_DESCRIPTOR)
            own.set(raw.CUDNN_ATTR_MATMUL_COMP_TYPE, raw.CUDNN_TYPE_DATA_TYPE, precision)
            operation.link(raw.CUDNN_ATTR_OPERATION_MATMUL_DESC, own.finalize())

        self._nodes.append(
            Node(
                MATMUL,
                {
                    raw.CUDNN_ATTR_OPERATION_MATMUL_ADESC: a,
                    raw.CUDNN_ATTR_OPERATION_MATMUL_BDESC: b,
                },
                {raw.CUDNN_ATTR_OPERATION_MATMUL_CDESC: result},
                configure,
                multiplies=b.dtype,
            )
        )
        return result

    def _restride(self, x: GraphTensor, shape: Shape, strides: Shape) -> GraphTensor:
        if x._storage in (Storage.INPUT, Storage.VIEW):
            return self._view(x, shape, strides)
        return self._reshape_node(x, shape, strides, x.dtype)

    def _reshape_node(
        self, x: GraphTensor, shape: Shape, strides: Shape, dtype: DType
    ) -> GraphTensor:
        result = self._result("reshape", x._spec.restrided(shape, strides).viewed_as(dtype))
        self._nodes.append(
            Node(
                RESHAPE,
                {raw.CUDNN_ATTR_OPERATION_RESHAPE_XDESC: x},
                {raw.CUDNN_ATTR_OPERATION_RESHAPE_YDESC: result},
                lambda operation, axes: None,
            )
        )
        return result


def product_dtype(what: str, a: GraphTensor, b: GraphTensor, compute: DType) -> DType:
    """Return the dtype in which the products of two tensors are summed."""
    if a.dtype != b.dtype and not (is_float8(a.dtype) and is_float8(b.dtype)):
        is_computed = Storage.VIRTUAL in (a._storage, b._storage)
        remedy = "; pointwise takes a dtype for its result" * is_computed
        raise ValueError(f"{what} takes factors of one dtype, not {a} and {b}{remedy}")
    if a.dtype.kind in "biu":
        if a.dtype.name not in ("int8", "uint8"):
            raise ValueError(f"{what} takes floats or 8-bit integers, not {a} and {b}")
        return INT32
    return FLOAT32 if compute == INT32 else compute
