"""A dense layer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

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
        by_row = (item for item in self.operands.items() if item[0] not in ("w", "bias"))
        changes: dict[str, Any] = {name: spec.permuted(order) for name, spec in by_row}
        return replace(self, **changes)

    @property
    def terms(self) -> int:
        return self.w.shape[1]

    @property
    def settings(self) -> tuple[object, ...]:
        return (self.activation,)


@dataclass(frozen=True)
class GatedLinearProblem(LinearProblem):
    """A dense layer of ``x * gate``, which is rounded to the dtype of `x` first."""

    #: Of the shape and dtype of `x`. In squeeze-and-excite, zero strides repeat it over an image.
    gate: Spec

    @property
    def operands(self) -> dict[str, Spec]:
        named = super().operands
        named["result"] = named.pop("result")  # after the gate
        return named

    def ungated(self, product: Spec) -> LinearProblem:
        """Return the work that is left once ``x * gate`` lies in `product`."""
        return LinearProblem(
            product, self.w, self.bias, self.residual, self.result, self.activation
        )
