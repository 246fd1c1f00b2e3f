"""Matrix products, on cuBLAS. Its matrices are column-major, so a row-major one is a transpose."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable, Sequence

from dnnbind._backends.base import Scalars
from dnnbind._backends.cuda.jit.elementwise import arithmetic_kernel, epilogue_kernel
from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.planning.launch_list import Place, Steps, operand_places
from dnnbind._core.dtypes import FLOAT32, UINT8, is_half
from dnnbind._core.options import Policy
from dnnbind._core.problems.base import MatmulProblem
from dnnbind._core.spec import Spec, packed_spec
from dnnbind.bindings.cublas import Handle, Op
from dnnbind.bindings.cublas._products import Batch, run_gemm, run_gemv

# With a workspace per call, streams do not share one, and the bits repeat. cuBLAS needs the larger
# size to split a long sum among all of an H100's cores.
_LEAST_WORKSPACE, _MOST_WORKSPACE = 16 << 10, 32 << 20
# Leading axes that make no single stride take a call each. Many calls on few bytes cost more than
# packing the operands does.
_FEW_CALLS, _BYTES_WORTH_A_CALL = 16, 4 << 20

#: Takes a handle, the three operands' addresses, alpha and beta.
_Product = Callable[[int, Sequence[int], float, float], None]


class Library:
    """The cuBLAS handle of the current GPU. Its stream and workspace are state, hence the lock."""

    def __init__(self) -> None:
        self.handle = Handle()
        self.lock = threading.Lock()


def matmul(
    steps: Steps, problem: MatmulProblem, policy: Policy, library: Callable[[], Library]
) -> None:
    """Append the product and the bias, so that a half result is rounded only once."""
    a, b, *bias, result = operand_places(problem.a, problem.b, problem.bias, problem.result)
    bias = [place.seen_as(place.spec.broadcast(result.spec.shape)) for place in bias]

    def add_product(sums: Place, beta: float | None) -> None:
        matrices = _folded(*problem.writing_to([sums.spec]).matrices)
        _add_product(
            steps, list(map(Place.seen_as, (a, b, sums), matrices)), beta, policy, library()
        )

    if problem.has_product and not problem.has_beta and bias and bias[0].spec.dtype == a.spec.dtype:
        add_product(steps.copy(result, bias[0]), beta=1)
        return
    sums = result
    if bias and is_half(result.spec.dtype):
        sums = steps.scratch(result.spec.packed(None, FLOAT32))
    if problem.has_beta:
        steps.copy(sums, result)
    if problem.has_product:
        add_product(sums, beta=None if problem.has_beta else 0)
    elif problem.has_beta:  # cuBLAS's gemv would return without scaling
        kernel = arithmetic_kernel(steps.compiler, "multiply", sums.spec, [sums.spec], 1)
        steps.add(kernel, sums, sums, scalars=slice(1, 2))
    else:
        steps.clear(sums)
    if bias:
        kernel = epilogue_kernel(steps.compiler, result.spec, (sums.spec, bias[0].spec), None)
        steps.add(kernel, result, sums, *bias)


def _add_product(
    steps: Steps, places: Sequence[Place], beta: float | None, policy: Policy, library: Library
) -> None:
    """Append ``c = alpha * a @ b + beta * c``. Without a `beta` of its own it takes the call's."""
    *inputs, result = places
    a, b = (place if _is_usable(place.spec) else _repacked(steps, place) for place in inputs)
    c = result if _is_usable(result.spec) else steps.row_major(result)
    batch = _leading_axes(a.spec, b.spec, c.spec)
    calls, nbytes = batch.size // max(batch.shape), sum(place.spec.nbytes for place in places)
    if calls > _FEW_CALLS and nbytes < calls * _BYTES_WORTH_A_CALL:
        a, b = (steps.copy(steps.row_major(place), place) for place in (a, b))
        c = steps.row_major(c)
    if beta != 0:
        steps.copy(c, result)
    room = min(max(policy.workspace_limit, _LEAST_WORKSPACE), _MOST_WORKSPACE)
    workspace = steps.scratch(packed_spec((room,), UINT8, None))
    operands = [a, b, c]
    is_vector = c.spec.dtype == a.spec.dtype and batch.size == 1 and 1 in c.spec.shape[-2:]
    is_row_major = c.spec.shape[-1] > 1 if is_vector else _leading_dimension(c.spec) is None
    if is_row_major:
        operands = [place.seen_as(_transposed(place.spec)) for place in (b, a, c)]
    specs = [place.spec for place in operands]
    product = _gemv(*specs) if is_vector else _gemm(specs, policy.tf32)

    def work(pointers: Sequence[int], stream: int, scalars: Scalars) -> None:
        with library.lock:
            handle = library.handle._aimed(stream, pointers[3], room)
            product(handle, pointers[:3], scalars[0], scalars[1] if beta is None else beta)

    steps.add(work, *operands, workspace, scalars=slice(None))
    steps.copy(result, c)


def _gemv(a: Spec, x: Spec, y: Spec) -> _Product:
    """Return the product with a single column."""
    op, lda = _as_stored(a)
    if a.shape[-2] == a.strides[-1] == 1:  # one row is also a column, whose sum cuBLAS shares out
        op, lda = Op.T, a.shape[-1]
    m, n = a.shape[-2:] if op is Op.N else (a.shape[-1], a.shape[-2])
    incx, incy = (spec.strides[-2] if spec.shape[-2] > 1 else 1 for spec in (x, y))

    def product(handle: int, pointers: Sequence[int], alpha: float, beta: float) -> None:
        run_gemv(handle, op, (m, n), pointers, (lda, incx, incy), alpha, beta, a.dtype)

    return product


def _gemm(specs: Sequence[Spec], tf32: bool) -> _Product:
    """Return the products into column-major matrices: one call per line of the longest axis."""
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

    def product(handle: int, pointers: Sequence[int], alpha: float, beta: float) -> None:
        for offsets in starts:
            moved = list(map(operator.add, pointers, offsets))
            run_gemm(handle, (op_a, op_b), sizes, moved, leading, alpha, beta, dtypes, tf32, batch)

    return product


def _folded(a: Spec, b: Spec, c: Spec) -> tuple[Spec, Spec, Spec]:
    """Return one tall product, if every matrix of `a` meets the same `b` and the rows line up."""
    shared = b.restrided(c.shape, (*b.strides[:-2], 0, 0))
    rows = Axes.of((c, a, shared), range(len(c.shape) - 1))
    if rows.rank > 1 or rows.steps[2]:
        return a, b, c
    return (
        a.restrided((rows.size, a.shape[-1]), (rows.steps[1], a.strides[-1])),
        b.restrided(b.shape[-2:], b.strides[-2:]),
        c.restrided((rows.size, c.shape[-1]), (rows.steps[0], c.strides[-1])),
    )


def _repacked(steps: Steps, place: Place) -> Place:
    """Return a row-major copy, which holds a matrix that is broadcast only once."""
    spec = place.spec
    batch = (n if stride else 1 for n, stride in zip(spec.shape[:-2], spec.strides, strict=False))
    once = place.seen_as(spec.restrided((*batch, *spec.shape[-2:]), spec.strides))
    packed = steps.copy(steps.row_major(once), once)
    return packed.seen_as(packed.spec.broadcast(spec.shape))


def _leading_axes(a: Spec, b: Spec, c: Spec) -> Axes:
    axes = Axes.of((c, a, b), range(len(c.shape) - 2))
    return axes._replace(strides=(*axes.strides[1:], axes.strides[0]))


def _transposed(spec: Spec) -> Spec:
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (spec.shape, spec.strides))
    return spec.restrided(shape, strides)


def _leading_dimension(spec: Spec) -> int | None:
    """Return the distance between columns; ``None`` unless the matrices are column-major."""
    (rows, columns), (down, across) = spec.shape[-2:], spec.strides[-2:]
    if rows > 1 and down != 1:
        return None
    return rows if columns == 1 else across if across >= rows else None


def _is_usable(spec: Spec) -> bool:
    forwards = all(s >= 0 or n == 1 for n, s in zip(spec.shape, spec.strides, strict=True))
    return forwards and bool(_leading_dimension(spec) or _leading_dimension(_transposed(spec)))


def _as_stored(spec: Spec) -> tuple[Op, int]:
    if leading := _leading_dimension(spec):
        return Op.N, leading
    return Op.T, _leading_dimension(_transposed(spec)) or 0
