"""``gemv`` and ``gemm``: checked for users, and bare for the back end."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dnnbind._core.arguments import flag, integer, real
from dnnbind._core.dtypes import FLOAT32, FLOAT64, FLOATS, DType, as_dtype
from dnnbind.bindings._arguments import member, scalar
from dnnbind.bindings._function import direct
from dnnbind.bindings.cublas import raw
from dnnbind.bindings.cublas._handle import Handle
from dnnbind.bindings.cuda._memory import gpu_address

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


_DATA_TYPES = dict(
    zip(FLOATS, (raw.CUDA_R_16F, raw.CUDA_R_16BF, raw.CUDA_R_32F, raw.CUDA_R_64F), strict=True)
)
_LARGEST = 2**63 - 1
# Once a strided result spans 2**31 elements, cuBLAS 13.1's transposed gemv writes to wrong
# addresses. With any size past that, it also sums hundreds of times more slowly.
_MAX_SPAN = 2**30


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
    op, element, (m, n) = member(Op, op), _element(dtype), _sizes(m=m, n=n)
    factors = real("alpha", alpha), real("beta", beta)
    x_length, y_length = (n, m) if op is Op.N else (m, n)
    pointers, strides = zip(
        _matrix("a", a, m, n, lda, element),
        _vector("x", x, x_length, incx, element),
        _vector("y", y, y_length, incy, element),
        strict=True,
    )
    _checked(handle)._launch(run_gemv, op, (m, n), pointers, strides, *factors, element)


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
    ops, element = (member(Op, op_a), member(Op, op_b)), _element(dtype)
    m, n, k = sizes = _sizes(m=m, n=n, k=k)
    factors, tf32 = (real("alpha", alpha), real("beta", beta)), flag("tf32", tf32)
    pointers, leading = zip(
        _matrix("a", a, *((m, k) if ops[0] is Op.N else (k, m)), lda, element),
        _matrix("b", b, *((k, n) if ops[1] is Op.N else (n, k)), ldb, element),
        _matrix("c", c, m, n, ldc, element),
        strict=True,
    )
    product = bind_gemm(ops, sizes, leading, [element] * 3, tf32, Batch())
    _checked(handle)._launch(product, pointers, *factors)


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
    for (i, height), (j, length) in itertools.product(_runs(rows, incy), _runs(terms, 1)):
        m, n = (height, length)[::order]
        matrix = a + (i * down + j * across) * width, max(m, 1) if n == 1 else lda
        source = x + _lowest(j, length, terms, incx) * width, incx
        target = scalar(1 if j else beta, dtype), y + _lowest(i, height, rows, incy) * width, incy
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
    kind, _, out_kind = (_DATA_TYPES[each.type.__name__] for each in dtypes)
    compute = raw.CUBLAS_COMPUTE_64F if dtype == FLOAT64 else raw.CUBLAS_COMPUTE_32F
    if tf32 and dtype == FLOAT32:
        compute = raw.CUBLAS_COMPUTE_32F_FAST_TF32
    method = compute, raw.CUBLAS_GEMM_DEFAULT
    a_across = lda if ops[0] is Op.N else 1
    b_down, b_across = (1, ldb) if ops[1] is Op.N else (ldb, 1)
    columns = _runs(n, ldc) if m == 1 else [(0, n)]  # cuBLAS hands a single row to its gemv
    calls = [
        (
            (*ops, m, breadth, length),
            j * a_across * dtype.itemsize,
            (j * b_down + i * b_across) * dtype.itemsize,
            i * ldc * dtypes[2].itemsize,
            j > 0,
        )
        for (i, breadth), (j, length) in itertools.product(columns, _runs(k, 1))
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


def _runs(length: int, stride: int) -> list[tuple[int, int]]:
    """Split a vector into one or more runs, as (first, count), each within `_MAX_SPAN`."""
    most = max(_MAX_SPAN // abs(stride), 1)
    return [(first, min(most, length - first)) for first in range(0, length or 1, most)]


def _lowest(first: int, count: int, length: int, stride: int) -> int:
    """Return how far a run's lowest address is from its vector's, in elements."""
    return (first if stride > 0 else length - first - count) * abs(stride)


def _checked(handle: Any) -> Handle:
    if not isinstance(handle, Handle):
        raise TypeError(f"handle must be a cublas.Handle, not {handle!r}; see Handle.borrow")
    return handle


def _element(dtype: Any) -> DType:
    element = as_dtype(dtype)
    if element.name not in FLOATS:
        raise TypeError(f"dtype must be one of {', '.join(FLOATS)} for cuBLAS, not {element}")
    return element


def _sizes(**named: Any) -> list[int]:
    return [integer(name, value, 0, _LARGEST) for name, value in named.items()]


def _matrix(
    name: str, memory: Any, rows: int, columns: int, ld: Any, dtype: DType
) -> tuple[int, int]:
    leading = integer(f"ld{name}", ld, max(rows, 1), _LARGEST)
    span = leading * (columns - 1) + rows if rows and columns else 0
    return gpu_address(name, memory, span * dtype.itemsize, dtype.itemsize), leading


def _vector(name: str, memory: Any, length: int, inc: Any, dtype: DType) -> tuple[int, int]:
    stride = integer(f"inc{name}", inc, -_LARGEST, _LARGEST)
    if not stride:
        raise ValueError(f"inc{name} must not be 0")
    span = abs(stride) * (length - 1) + 1 if length else 0
    return gpu_address(name, memory, span * dtype.itemsize, dtype.itemsize), stride
