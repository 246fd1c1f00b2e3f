"""Bounding boxes."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class DecodeProblem(Problem):
    """Corners from anchors and their deltas. Scalars: scale, shift and limit, each for x and y."""

    delta: Spec
    anchors: Spec
    result: Spec


@dataclass(frozen=True)
class IouProblem(Problem):
    """The intersection over union of each box of `a` with each of `b`."""

    a: Spec
    b: Spec
    result: Spec


@dataclass(frozen=True)
class NmsProblem(Problem):
    """Greedy suppression above a threshold. The first `count` entries of `kept` are written."""

    outputs = ("kept", "count")

    corners: Spec
    scores: Spec
    classes: Spec | None
    kept: Spec
    count: Spec
