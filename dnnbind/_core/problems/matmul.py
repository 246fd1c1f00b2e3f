"""Products of matrices and vectors."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class MatmulProblem(Problem):
    """``result = alpha * a @ b + bias + beta * result``, with leading axes broadcast.

    As in NumPy, `a` may be a vector that acts as a row, and `b` one that acts as a column. The
    result lacks that axis.
    """

    a: Spec
    b: Spec
    bias: Spec | None
    result: Spec
    has_alpha: bool
    has_beta: bool

    @property
    def accumulates(self) -> bool:
        return self.has_beta

    @property
    def has_product(self) -> bool:
        """Whether `a` and `b` are read. As in BLAS, they are not if alpha is 0."""
        return self.has_alpha and self.a.shape[-1] > 0

    @property
    def matrices(self) -> tuple[Spec, Spec, Spec]:
        """`a`, `b` and the result over the same leading axes. Vectors become matrices."""
        a, b, result = self.a, self.b, self.result
        if len(b.shape) == 1:
            b, result = _with_axis(b, 0), _with_axis(result, 0)
        if len(a.shape) == 1:
            a, result = _with_axis(a, 1), _with_axis(result, 1)
        batch = result.shape[:-2]
        return a.broadcast(batch + a.shape[-2:]), b.broadcast(batch + b.shape[-2:]), result


def _with_axis(spec: Spec, later_axes: int) -> Spec:
    """Insert an axis of size 1 in front of the last so many."""
    at, shape, strides = len(spec.shape) - later_axes, spec.shape, spec.strides
    return spec.restrided((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))
