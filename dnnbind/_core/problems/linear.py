"""A dense layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from dnnbind._core.elementwise.activations import Activation
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class LinearProblem(Problem):
    """``result = activation(x @ w.T + bias + residual)``, over the last axis of `x`."""

    x: Spec
    w: Spec
    bias: Spec | None
    residual: Spec | None
    result: Spec
    activation: Activation | None

    def in_memory_order(self) -> Self:
        """Return the same work with the leading axes in the order of `x`, so that they merge."""
        last = len(self.x.shape) - 1
        order = [*(axis for axis in self.x.order if axis != last), last]

        def permuted(spec: Spec) -> Spec:
            shape, strides = (
                tuple(each[axis] for axis in order) for each in (spec.shape, spec.strides)
            )
            return spec.restrided(shape, strides)

        residual = self.residual and permuted(self.residual)
        return replace(self, x=permuted(self.x), residual=residual, result=permuted(self.result))

    @property
    def terms(self) -> int:
        return self.w.shape[1]

    @property
    def settings(self) -> tuple[object, ...]:
        return (self.activation,)
