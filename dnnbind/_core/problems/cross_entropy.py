"""The cross-entropy of logits and class labels."""

from __future__ import annotations

from dataclasses import dataclass

from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec


@dataclass(frozen=True)
class CrossEntropyProblem(Problem):
    """One loss for each label, with the classes on axis 1. With `dy` it is the gradient of that.

    The one scalar is the label to ignore, which gives zeros. Any other out of range gives NaN.
    """

    works_in_place = True

    dy: Spec | None
    logits: Spec
    labels: Spec
    result: Spec
