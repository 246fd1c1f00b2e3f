"""Scaled dot-product attention, and its gradient."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from dnnbind._core.arguments import Shape
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

#: From this magnitude on, rounding a log-sum-exp to float32 costs precision. A row whose
#: keys all have a mask such as -1e9 is *saturated* so. A gradient must then normalize it again.
SATURATED = 2.0**7


class _Scores:
    """What both problems know of ``q @ k.T * scale + mask``."""

    q: Spec
    k: Spec
    v: Spec
    mask: Spec | None
    scale: float
    causal: bool

    @property
    def scores_shape(self) -> Shape:
        """(batch, heads, queries, keys), to which a mask broadcasts."""
        return (*self.q.shape[:3], self.k.shape[2])

    @property
    def multiply_adds(self) -> int:
        """Those of the forward pass, masked or not."""
        batch, heads, queries, keys = self.scores_shape
        return batch * heads * queries * keys * (self.q.shape[3] + self.v.shape[3])

    @property
    def settings(self) -> tuple[object, ...]:
        return f"scale={self.scale}", f"causal={self.causal}"


@dataclass(frozen=True)
class AttentionProblem(_Scores, Problem):
    """``y = softmax(q @ k.T * scale + mask) @ v``, for (B, H, S, D).

    Consecutive heads of `q` share one of `k` or `v`. `stats` is each row's log-sum-exp.
    """

    q: Spec
    k: Spec
    v: Spec
    mask: Spec | None
    y: Spec
    stats: Spec | None
    scale: float
    causal: bool

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("y", "stats") if self.stats else ("y",)


@dataclass(frozen=True)
class AttentionGradientProblem(_Scores, Problem):
    """The gradients of an `AttentionProblem`, given its results."""

    outputs = ("dq", "dk", "dv")

    dy: Spec
    q: Spec
    k: Spec
    v: Spec
    y: Spec
    stats: Spec
    mask: Spec | None
    dq: Spec
    dk: Spec
    dv: Spec
    scale: float
    causal: bool


AnyAttention: TypeAlias = AttentionProblem | AttentionGradientProblem
