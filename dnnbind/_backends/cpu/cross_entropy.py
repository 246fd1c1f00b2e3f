"""Cross-entropy, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._core.dtypes import FLOAT64, Array, convert, widen
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.cross_entropy import CrossEntropyProblem
from dnnbind._core.view import View

# The temporaries are several times the logits' size, so a few samples are taken at a time.
_VALUES_AT_ONCE = 1 << 16


def cross_entropy(problem: CrossEntropyProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Totals are taken in float64."""
    *dy, logits, labels, result = (view.numpy() for view in views)
    step = max(_VALUES_AT_ONCE // max(logits[0].size, 1), 1)
    for start in range(0, len(logits), step):
        part = slice(start, start + step)
        x, picks = widen(logits[part]), labels[part, None]
        # Subtracting the maximum yields NaN in exactly the slices whose result must be NaN.
        shifted = x - x.max(1, keepdims=True, initial=-np.inf)
        is_label = picks == np.arange(x.shape[1]).reshape(-1, *[1] * (x.ndim - 2))
        if dy:
            values = _gradient(widen(dy[0][part, None]), shifted, is_label)
        else:
            values = _loss(shifted, is_label)
        values = np.where(is_label.any(1, keepdims=True), values, np.nan)
        values = np.where(picks == scalars[0], 0, values)
        result[part] = convert(values if dy else values[:, 0], result.dtype)


def _loss(shifted: Array, is_label: Array) -> Array:
    total = np.exp(shifted).sum(1, FLOAT64, keepdims=True)
    return np.asarray(np.log(total) - shifted.sum(1, keepdims=True, where=is_label))


def _gradient(dy: Array, shifted: Array, is_label: Array) -> Array:
    weights = np.exp(shifted)
    weights *= (dy / weights.sum(1, FLOAT64, keepdims=True)).astype(dy.dtype)
    return np.asarray(np.subtract(weights, dy, out=weights, where=is_label))
