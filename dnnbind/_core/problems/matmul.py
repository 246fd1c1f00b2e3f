"""Products of matrices and vectors."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class MatmulProblem(Problem):
    """``result = alpha * a @ b + bias + beta * result``, with leading axes broadcast."""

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
        """`a`, `b` and the result over the same leading axes. Vectors become columns."""
        b, result = (
            spec if len(spec.shape) > 1 else spec.restrided((*spec.shape, 1), (*spec.strides, 0))
            for spec in (self.b, self.result)
        )
        batch = result.shape[:-2]
        return (
            self.a.broadcast(batch + self.a.shape[-2:]),
            b.broadcast(batch + b.shape[-2:]),
            result,
        )
