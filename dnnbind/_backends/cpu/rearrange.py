"""Copies and gathers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import INT64, convert
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.rearrange import CopyProblem, TakeProblem
from dnnbind._core.view import View


def copy_pieces(problem: CopyProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Copy each input to its place in the result."""
    *inputs, result = views
    for view, (source, target, offset) in zip(inputs, problem.pieces, strict=True):
        result.seen_as(target, offset).numpy()[...] = view.seen_as(source).numpy()


def take(problem: TakeProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Gather entries along an axis."""
    a, indices, result = (view.numpy() for view in views)
    size = a.shape[problem.axis]
    picks = np.clip(convert(indices, INT64), -size if problem.wraps else 0, size - 1)
    result[...] = a[(slice(None),) * problem.axis + (picks,)]
