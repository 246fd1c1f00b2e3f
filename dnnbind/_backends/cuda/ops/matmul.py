"""Matrix products, on cuBLAS. Its matrices are column-major, so a row-major one is a transpose."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import FLOAT32, UINT8, is_half
from dnnbind._core.elementwise.expression import Scalar, apply, inputs_for
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.matmul import MatmulProblem
from dnnbind._core.spec import Spec, packed_spec
from dnnbind.bindings._handle import HELD
from dnnbind.bindings.cublas import Op
from dnnbind.bindings.cublas._handle import set_stream_and_workspace
from dnnbind.bindings.cublas._products import Batch, Product, bind_gemm, run_gemv
from dnnbind.errors import OutOfMemoryError

# Each call has its own workspace, so streams share none and results are deterministic. cuBLAS needs
# the larger size to split K across all of an H100's SMs.
_MIN_WORKSPACE, MAX_WORKSPACE = 16 << 10, 32 << 20
# Batch axes that do not collapse to one stride take several cuBLAS calls. Many calls on few bytes
# cost more than packing the operands does.
_FEW_CALLS, _BYTES_WORTH_A_CALL = 16, 4 << 20


def matmul(launches: LaunchList, problem: MatmulProblem) -> None:
    """Append the product and the bias, so that a half result is rounded only once."""
    a, b, *bias, result = operand_slices(problem.a, problem.b, problem.bias, problem.result)
    bias = [piece.seen_as(piece.spec.broadcast(result.spec.shape)) for piece in bias]

    launches.engine = "cublas"

    def add_to(sums: BufferSlice, beta: float | None) -> None:
        matrices = _folded(*problem.writing_to([sums.spec]).matrices)
        add_product(launches, list(map(BufferSlice.seen_as, (a, b, sums), matrices)), None, beta)

    if problem.has_product and not problem.has_beta and bias and bias[0].spec.dtype == a.spec.dtype:
        add_to(launches.copy(result, bias[0]), beta=1)
        return
    sums = result
    if bias and is_half(result.spec.dtype):
        sums = launches.scratch(result.spec.packed(None, FLOAT32))
    if problem.has_beta:
        launches.copy(sums, result)
    if problem.has_product:
        add_to(sums, beta=None if problem.has_beta else 0)
    elif problem.has_beta:  # cuBLAS's gemv would return without scaling
        (old,) = inputs_for(sums.spec)
        launches.elementwise(apply("multiply", old, Scalar(1, old.dtype)), [sums], sums)
    else:
        launches.clear(sums)
    if bias:
        launches.elementwise(
            apply("add", *inputs_for(sums.spec, bias[0].spec)), [sums, *bias], result
        )


def add_product(
    launches: LaunchList, slices: Sequence[BufferSlice], alpha: float | None, beta: float | None
) -> None:
    """Append ``c = alpha * a @ b + beta * c``. A factor that is ``None`` is the call's."""
    *inputs, result = slices
    a, b = (piece if _is_usable(piece.spec) else _repacked(launches, piece) for piece in inputs)
    c = result if _is_usable(result.spec) else launches.row_major(result)
    batch = _leading_axes(a.spec, b.spec, c.spec)
    calls, nbytes = batch.size // max(batch.shape), sum(piece.spec.nbytes for piece in slices)
    if calls > _FEW_CALLS and nbytes < calls * _BYTES_WORTH_A_CALL:
        a, b = (launches.copy(launches.row_major(piece), piece) for piece in (a, b))
        c = launches.row_major(c)
    if beta != 0:
        launches.copy(c, result)
    room = min(max(launches.policy.workspace_limit, _MIN_WORKSPACE), MAX_WORKSPACE)
    workspace = launches.scratch(packed_spec((room,), UINT8, None))
    operands = [a, b, c]
    is_vector = c.spec.dtype == a.spec.dtype and batch.size == 1 and 1 in c.spec.shape[-2:]
    is_row_major = c.spec.shape[-1] > 1 if is_vector else _leading_dimension(c.spec) is None
    if is_row_major:
        operands = [piece.seen_as(piece.spec.transposed()) for piece in (b, a, c)]
    specs = [piece.spec for piece in operands]
    product = _gemv(*specs) if is_vector else _gemm(specs, launches.policy.tf32)

    context, shared = launches.gpu.context, launches.gpu.cublas()

    def multiply(pointers: tuple[int, ...], stream: int, scalars: Scalars) -> None:
        handle = shared.wait_for_turn() if shared.claim else shared
        state = stream, pointers[3], room
        factors = scalars[0] if alpha is None else alpha, scalars[1] if beta is None else beta
        try:
            with handle.lock:
                handle.claim = HELD
                if handle.state != state:
                    handle.set_state(state, set_stream_and_workspace, *state)
                product(handle.ptr, pointers[:3], *factors)
                if handle.claim is HELD:
                    handle.claim = None
        except OutOfMemoryError as error:  # no memory to load a kernel's code
            if beta != 0:  # some of a batch may have been added already
                raise
            context.make_room_or_raise(error)
            multiply(pointers, stream, scalars)

    launches.add(context.bound(multiply), *operands, workspace)
    launches.copy(result, c)


def _gemv(a: Spec, x: Spec, y: Spec) -> Product:
    """Return the gemv call, for a result with a single column."""
    op, lda = _as_stored(a)
    if a.shape[-2] == a.strides[-1] == 1:  # as a column, cuBLAS parallelizes a row's sum
        op, lda = Op.T, a.shape[-1]
    m, n = a.shape[-2:] if op is Op.N else (a.shape[-1], a.shape[-2])
    incx, incy = (spec.strides[-2] if spec.shape[-2] > 1 else 1 for spec in (x, y))

    def product(handle: int, pointers: Sequence[int], alpha: float, beta: float) -> None:
        run_gemv(handle, op, (m, n), pointers, (lda, incx, incy), alpha, beta, a.dtype)

    return product


def _gemm(specs: Sequence[Spec], tf32: bool) -> Product:
    """Return the gemm calls for a column-major result, each batched along the longest axis."""
    a, b, c = specs
    (op_a, lda), (op_b, ldb), (_, ldc) = map(_as_stored, specs)
    sizes, leading = (*c.shape[-2:], a.shape[-1]), (lda, ldb, ldc)
    axes = _leading_axes(a, b, c)
    longest = axes.shape.index(max(axes.shape))
    batch = Batch(axes.shape[longest], *(row[longest] for row in axes.strides))
    dtypes = [spec.dtype for spec in specs]
    lines = [range(1 if axis == longest else size) for axis, size in enumerate(axes.shape)]
    starts = [
        [
            dtype.itemsize * sum(map(operator.mul, line, row))
            for dtype, row in zip(dtypes, axes.strides, strict=True)
        ]
        for line in itertools.product(*lines)
    ]

    gemm = bind_gemm((op_a, op_b), sizes, leading, dtypes, tf32, batch)

    def product(handle: int, pointers: Sequence[int], alpha: float, beta: float) -> None:
        for offsets in starts:
            gemm(handle, list(map(operator.add, pointers, offsets)), alpha, beta)

    return gemm if len(starts) == 1 else product


def _folded(a: Spec, b: Spec, c: Spec) -> tuple[Spec, Spec, Spec]:
    """Fold the batch into the rows of `a` and `c`, if `b` is shared and the strides allow it."""
    shared = b.restrided(c.shape, (*b.strides[:-2], 0, 0))
    rows = Axes.of((c, a, shared), range(len(c.shape) - 1))
    if rows.rank > 1 or rows.inner_strides[2]:
        return a, b, c
    return (
        a.restrided((rows.size, a.shape[-1]), (rows.inner_strides[1], a.strides[-1])),
        b.permuted((-2, -1)),
        c.restrided((rows.size, c.shape[-1]), (rows.inner_strides[0], c.strides[-1])),
    )


def _repacked(launches: LaunchList, piece: BufferSlice) -> BufferSlice:
    """Return a row-major copy. A matrix that is broadcast over the batch is copied only once."""
    spec = piece.spec
    batch = (n if stride else 1 for n, stride in zip(spec.shape[:-2], spec.strides, strict=False))
    once = piece.seen_as(spec.restrided((*batch, *spec.shape[-2:]), spec.strides))
    packed = launches.copy(launches.row_major(once), once)
    return packed.seen_as(packed.spec.broadcast(spec.shape))


def _leading_axes(a: Spec, b: Spec, c: Spec) -> Axes:
    axes = Axes.of((c, a, b), range(len(c.shape) - 2))
    return axes._replace(strides=(*axes.strides[1:], axes.strides[0]))


def _leading_dimension(spec: Spec) -> int | None:
    """Return the distance between columns; ``None`` unless the matrices are column-major."""
    (rows, columns), (down, across) = spec.shape[-2:], spec.strides[-2:]
    if rows > 1 and down != 1:
        return None
    return rows if columns == 1 else across if across >= rows else None


def _is_usable(spec: Spec) -> bool:
    forwards = all(s >= 0 or n == 1 for n, s in zip(spec.shape, spec.strides, strict=True))
    return forwards and bool(_leading_dimension(spec) or _leading_dimension(spec.transposed()))


def _as_stored(spec: Spec) -> tuple[Op, int]:
    if leading := _leading_dimension(spec):
        return Op.N, leading
    return Op.T, _leading_dimension(spec.transposed()) or 0
