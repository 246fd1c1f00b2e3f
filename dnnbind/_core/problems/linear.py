"""A dense layer."""

from __future__ import annotations

from dataclasses import dataclass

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

    @property
    def terms(self) -> int:
        return self.w.shape[1]

    @property
    def settings(self) -> tuple[object, ...]:
        return (self.activation,)
