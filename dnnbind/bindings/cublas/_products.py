"""``gemv``, ``gemm`` and its batches: checked for users, and bare for the back end."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dnnbind._core.arguments import flag, real
from dnnbind._core.dtypes import FLOAT32, FLOAT64, DType
from dnnbind._core.spec import make_spec
from dnnbind.bindings._arguments import member, scalar
from dnnbind.bindings._function import direct
from dnnbind.bindings.cublas import raw
from dnnbind.bindings.cublas._handle import Handle
from dnnbind.bindings.cublas._operands import (
    DATA_TYPES,
    checked,
    checked_matrix,
    checked_vector,
    element_type,
    sizes_of,
)
from dnnbind.bindings.cublas._runs import lowest, runs

#: Takes the handle, the addresses of the two factors and the result, then alpha and beta.
Product = Callable[[int, Sequence[int], float, float], None]


class Op(enum.IntEnum):
    """Whether a stored matrix is used as it is, or transposed."""

    N = raw.CUBLAS_OP_N
    T = raw.CUBLAS_OP_T


class Batch(NamedTuple):
    """The batch count of a strided batched gemm, and each operand's batch stride in elements."""

    size: int = 1
    a: int = 0
    b: int = 0
    c: int = 0


def gemv(
    handle: Handle,
    op: Op | str,
    m: int,
    n: int,
    alpha: float,
    a: Any,
    lda: int,
    x: Any,
    incx: int,
    beta: float,
    y: Any,
    incy: int,
    *,
    dtype: Any,
) -> None:
    """Queue ``y = alpha * op(A) x + beta * y``, where A is stored as m x n, column-major.

    A negative increment walks a vector from its end; its memory is still the lowest address. As in
    BLAS, `y` is left as it is if m or n is 0.
    """
    op, element, (m, n) = member(Op, op), element_type(dtype), sizes_of(m=m, n=n)
    factors = real("alpha", alpha), real("beta", beta)
    x_length, y_length = (n, m) if op is Op.N else (m, n)
    pointers, strides = zip(
        checked_matrix("a", a, (m, n), lda, element),
        checked_vector("x", x, x_length, incx, element),
        checked_vector("y", y, y_length, incy, element),
        strict=True,
    )
    checked(handle)._launch(run_gemv, op, (m, n), pointers, strides, *factors, element)


def gemm(
    handle: Handle,
    op_a: Op | str,
    op_b: Op | str,
    m: int,
    n: int,
    k: int,
    alpha: float,
    a: Any,
    lda: int,
    b: Any,
    ldb: int,
    beta: float,
    c: Any,
    ldc: int,
    *,
    dtype: Any,
    tf32: bool = False,
) -> None:
    """Queue ``C = alpha * op(A) op(B) + beta * C``, all column-major.

    op(A) is m x k and op(B) is k x n. float32 uses TF32 only with `tf32`.
    """
    inputs = a, lda, 0, b, ldb, 0
    gemm_strided_batched(
        handle, op_a, op_b, m, n, k, alpha, *inputs, beta, c, ldc, 0, 1, dtype=dtype, tf32=tf32
    )


def gemm_strided_batched(
    handle: Handle,
    op_a: Op | str,
    op_b: Op | str,
    m: int,
    n: int,
    k: int,
    alpha: float,
    a: Any,
    lda: int,
    stride_a: int,
    b: Any,
    ldb: int,
    stride_b: int,
    beta: float,
    c: Any,
    ldc: int,
    stride_c: int,
    batch_count: int,
    *,
    dtype: Any,
    tf32: bool = False,
) -> None:
    """Queue `batch_count` products like `gemm`'s, whose matrices lie a stride apart.

    Strides count elements. A stride of 0 shares A or B; the results must not overlap.
    """
    ops, element = (member(Op, op_a), member(Op, op_b)), element_type(dtype)
    m, n, k = sizes = sizes_of(m=m, n=n, k=k)
    batch = Batch(
        *sizes_of(batch_count=batch_count, stride_a=stride_a, stride_b=stride_b, stride_c=stride_c)
    )
    factors, tf32 = (real("alpha", alpha), real("beta", beta)), flag("tf32", tf32)
    a_shape, b_shape = (m, k) if ops[0] is Op.N else (k, m), (k, n) if ops[1] is Op.N else (n, k)
    pointers, leading = zip(
        checked_matrix("a", a, a_shape, lda, element, batch.size, batch.a),
        checked_matrix("b", b, b_shape, ldb, element, batch.size, batch.b),
        checked_matrix("c", c, (m, n), ldc, element, batch.size, batch.c),
        strict=True,
    )
    if batch.size > 1:
        results = make_spec((batch.size, n, m), (batch.c, leading[2], 1), element, None)
        if results.overlaps_itself:
            raise ValueError(
                f"results of {m} x {n} overlap with ldc={ldc} and stride_c={stride_c}; "
                "make stride_c at least ldc * n"
            )
    product = bind_gemm(ops, sizes, leading, [element] * 3, tf32, batch)
    checked(handle)._launch(product, pointers, *factors)


def run_gemv(
    handle: int,
    op: Op,
    sizes: Sequence[int],
    pointers: Sequence[int],
    strides: Sequence[int],
    alpha: float,
    beta: float,
    dtype: DType,
) -> None:
    """Call gemv on the current GPU. `pointers` and `strides` are those of a, x and y."""
    (a, x, y), (lda, incx, incy), width = pointers, strides, dtype.itemsize
    order = -1 if op is Op.T else 1  # from the stored matrix's axes to those of op(A), and back
    (rows, terms), (down, across) = sizes[::order], (1, lda)[::order]
    for (i, height), (j, length) in itertools.product(runs(rows, incy), runs(terms, 1)):
        m, n = (height, length)[::order]
        matrix = a + (i * down + j * across) * width, max(m, 1) if n == 1 else lda
        source = x + lowest(j, length, terms, incx) * width, incx
        target = scalar(1 if j else beta, dtype), y + lowest(i, height, rows, incy) * width, incy
        head = handle, op, m, n, scalar(alpha, dtype)
        if width > 2:
            plain = raw.cublasSgemv_v2_64 if dtype == FLOAT32 else raw.cublasDgemv_v2_64
            direct(plain)(*head, *matrix, *source, *target)
        else:  # half types have only a batched gemv
            half = dtype.kind == "f"
            batched = (
                raw.cublasHSHgemvStridedBatched_64 if half else raw.cublasTSTgemvStridedBatched_64
            )
            direct(batched)(*head, *matrix, 0, *source, 0, *target, 0, 1)


def bind_gemm(
    ops: Sequence[Op],
    sizes: Sequence[int],
    leading: Sequence[int],
    dtypes: Sequence[DType],
    tf32: bool,
    batch: Batch,
) -> Product:
    """Return what calls gemm on the current GPU. `leading` and `dtypes` are those of a, b and c."""
    (lda, ldb, ldc), (m, n, k), dtype = leading, sizes, dtypes[0]
    kind, _, out_kind = (DATA_TYPES[each.type.__name__] for each in dtypes)
    compute = raw.CUBLAS_COMPUTE_64F if dtype == FLOAT64 else raw.CUBLAS_COMPUTE_32F
    if tf32 and dtype == FLOAT32:
        compute = raw.CUBLAS_COMPUTE_32F_FAST_TF32
    method = compute, raw.CUBLAS_GEMM_DEFAULT
    a_across = lda if ops[0] is Op.N else 1
    b_down, b_across = (1, ldb) if ops[1] is Op.N else (ldb, 1)
    columns = runs(n, ldc) if m == 1 else [(0, n)]  # cuBLAS hands a single row to its gemv
    calls = [
        (
            (*ops, m, breadth, length),
            j * a_across * dtype.itemsize,
            (j * b_down + i * b_across) * dtype.itemsize,
            i * ldc * dtypes[2].itemsize,
            j > 0,
        )
        for (i, breadth), (j, length) in itertools.product(columns, runs(k, 1))
    ]

    def product(handle: int, pointers: Sequence[int], alpha: float, beta: float) -> None:
        a, b, out = pointers
        for shape, a_offset, b_offset, out_offset, adds in calls:
            head = handle, *shape, scalar(alpha, dtype)
            left, right = (a + a_offset, kind, lda), (b + b_offset, kind, ldb)
            target = scalar(1 if adds else beta, dtype), out + out_offset, out_kind, ldc
            if batch.size == 1:
                direct(raw.cublasGemmEx_64)(*head, *left, *right, *target, *method)
            else:
                operands = *left, batch.a, *right, batch.b, *target, batch.c, batch.size
                direct(raw.cublasGemmStridedBatchedEx_64)(*head, *operands, *method)

    return product
