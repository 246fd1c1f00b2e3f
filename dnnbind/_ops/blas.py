"""Products of matrices and vectors."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import flag, real
from dnnbind._core.problems.matmul import MatmulProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import BIAS, FLOAT, Operation
from dnnbind._ops.checks import common_shape, result_spec


def gemv(
    a: Any,
    x: Any,
    *,
    trans: bool = False,
    alpha: float = 1,
    beta: float = 0,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``alpha * a @ x + beta * out``; with `trans`, the transpose of `a` takes its place.

    `a` is (M, N) with any strides, and `x` is (N,), or (M,) with `trans`. On a GPU cuBLAS reads
    them in place, unless a stride is negative or neither of the matrix's is 1. With ``beta=0`` the
    old content of `out` is ignored, NaN included; another `beta` needs an `out`. Likewise
    ``alpha=0`` ignores `a` and `x`.

    >>> db.gemv([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0], trans=True).tolist()
    [4.0, 6.0]
    """
    alpha, beta = scalars = real("alpha", alpha), real("beta", beta)
    return dispatch(
        _GEMV, (a, x), (flag("trans", trans), alpha != 0, beta != 0), scalars, out, stream
    )


def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    alpha: float = 1,
    beta: float = 0,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``alpha * a @ b + bias + beta * out``.

    `a` is (..., M, K) and `b` is (..., K, N); the leading axes broadcast. As in NumPy, either may
    be a vector (K,), and the result then lacks M or N. `bias` is (N,), or any shape that broadcasts
    to the result's, and may be float32 for half data. Half types are summed in float32 and rounded
    once. Strides, `alpha` and `beta` are as for `gemv`.

    >>> db.matmul([[1.0, 2.0]], [[3.0], [4.0]], bias=[0.5]).tolist()
    [[11.5]]
    >>> db.matmul([1.0, 2.0], [3.0, 4.0]).tolist()
    11.0
    """
    alpha, beta = scalars = real("alpha", alpha), real("beta", beta)
    return dispatch(_MATMUL, (a, b, bias), (alpha != 0, beta != 0), scalars, out, stream)


def _describe_gemv(a: Spec, x: Spec, trans: bool, has_alpha: bool, has_beta: bool) -> MatmulProblem:
    if len(a.shape) != 2 or len(x.shape) != 1:
        raise ValueError(
            f"gemv takes a matrix and a vector, not shapes {a.shape} and {x.shape}; "
            "matmul takes two matrices"
        )
    matrix = a.transposed() if trans else a
    if x.shape != matrix.shape[1:]:
        raise ValueError(
            f"x has {x.size} elements, but a of shape {a.shape} takes {matrix.shape[1]} "
            f"with trans={trans}"
        )
    return MatmulProblem(matrix, x, None, result_spec(matrix.shape[:1], x), has_alpha, has_beta)


def _describe_matmul(
    a: Spec, b: Spec, bias: Spec | None, has_alpha: bool, has_beta: bool
) -> MatmulProblem:
    if not (a.shape and b.shape):
        raise ValueError(
            f"matmul takes vectors and matrices, not shapes {a.shape} and {b.shape}; "
            "multiply takes a number"
        )
    rows, *columns = b.shape[-2:]
    if a.shape[-1] != rows:
        raise ValueError(
            f"a of shape {a.shape} has {a.shape[-1]} columns, "
            f"but b of shape {b.shape} has {rows} rows"
        )
    batch = common_shape("the leading axes", a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *columns)
    if bias and common_shape("the shapes of bias and the result", bias.shape, shape) != shape:
        raise ValueError(f"bias has shape {bias.shape}, which is more than the result's {shape}")
    return MatmulProblem(a, b, bias, result_spec(shape, a), has_alpha, has_beta)


_FACTORS = {"alpha": float, "beta": float}
_GEMV = Operation("gemv", _describe_gemv, {"a": FLOAT, "x": FLOAT}, scalars=_FACTORS)
_MATMUL = Operation(
    "matmul", _describe_matmul, {"a": FLOAT, "b": FLOAT, "bias": BIAS}, ("bias",), _FACTORS
)
