"""Attention and its gradient, for a bounded number of whole rows of scores at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dnnbind._backends.cpu.tiles import Tiles
from dnnbind._core.dtypes import BOOL, Array, accumulator_dtype, widen
from dnnbind._core.problems.attention import (
    SATURATED,
    AnyAttention,
    AttentionGradientProblem,
    AttentionProblem,
)
from dnnbind._core.problems.base import Scalars
from dnnbind._core.view import View

# The elements of a tile's temporaries. Fewer rows than the minimum would slow the products down.
_TILE_ELEMENTS, _MIN_ROWS, _MAX_ROWS = 1 << 20, 16, 256

#: Some batch items, and some heads of `q`.
_Heads = tuple[slice, slice]
#: Those, and some queries.
_Rows = tuple[slice, slice, slice]


def attention(problem: AttentionProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Normalize after the second product, where a row is shorter."""
    arrays = {name: view.numpy() for name, view in zip(problem.operands, views, strict=True)}
    for heads in _head_tiles(problem):
        k, v = (_for_heads(problem, arrays[name], heads) for name in "kv")
        for rows, scores in _scores(problem, arrays, heads, k):
            peak = _peak(scores)
            weights = np.exp(np.subtract(scores, peak, out=scores), out=scores)
            total = weights.sum(3, keepdims=True)
            sums = weights @ v[:, :, : scores.shape[3]]
            arrays["y"][rows] = np.where(total == 0, 0, sums / total)
            if problem.stats:
                arrays["stats"][rows] = peak + np.log(total)


def attention_gradient(
    problem: AttentionGradientProblem, views: Sequence[View], scalars: Scalars
) -> None:
    """Sum `dk` and `dv` in the accumulator's dtype, and round them once."""
    arrays = {name: view.numpy() for name, view in zip(problem.operands, views, strict=True)}
    dk, dv = (np.zeros(arrays[name].shape, accumulator_dtype(problem.q.dtype)) for name in "kv")
    for heads in _head_tiles(problem):
        k, v = (_for_heads(problem, arrays[name], heads) for name in "kv")
        for rows, scores in _scores(problem, arrays, heads, k):
            dy, q, y = (widen(arrays[name][rows]) for name in ("dy", "q", "y"))
            weights, keys = _softmax(scores, arrays["stats"][rows]), scores.shape[3]
            _add_for_heads(problem, dv, heads, weights.swapaxes(2, 3) @ dy)
            dscores = dy @ v[:, :, :keys].swapaxes(2, 3)
            dscores -= (dy * y).sum(3, keepdims=True)
            dscores *= weights
            arrays["dq"][rows] = dscores @ k[:, :, :keys] * problem.scale
            _add_for_heads(problem, dk, heads, dscores.swapaxes(2, 3) @ q)
    arrays["dk"][...], arrays["dv"][...] = dk * problem.scale, dv


def _head_tiles(problem: AnyAttention) -> Iterator[_Heads]:
    batch, heads, queries, keys = problem.scores_shape
    rows, depth = min(queries, _MAX_ROWS), problem.k.shape[3] + problem.v.shape[3]
    per_head = rows * keys + (rows + keys) * depth
    tiles = Tiles((batch, 1, heads), lambda size: size[0] * size[1] * per_head <= _TILE_ELEMENTS)
    return ((box[0], box[2]) for box in tiles)


def _shared_heads(problem: AnyAttention, array: Array, heads: _Heads) -> list[int]:
    """Return the head of `k` or `v` that each of these heads of `q` uses."""
    group = problem.q.shape[1] // array.shape[1]
    return [head // group for head in range(heads[1].start, heads[1].stop)]


def _for_heads(problem: AnyAttention, array: Array, heads: _Heads) -> Array:
    if array.shape[1] == problem.q.shape[1]:
        return widen(array[heads])
    return widen(array[heads[0], _shared_heads(problem, array, heads)])


def _add_for_heads(problem: AnyAttention, sums: Array, heads: _Heads, terms: Array) -> None:
    for i, head in enumerate(_shared_heads(problem, sums, heads)):
        sums[heads[0], head, : terms.shape[2]] += terms[:, i]


def _scores(
    problem: AnyAttention, arrays: Mapping[str, Array], heads: _Heads, k: Array
) -> Iterator[tuple[_Rows, Array]]:
    """Yield the scores of a few queries at a time, up to the last key that those may see."""
    *_, queries, keys = shape = problem.scores_shape
    step = min(max(_TILE_ELEMENTS // max(keys, 1), _MIN_ROWS), _MAX_ROWS)
    for start in range(0, queries, step):
        stop = min(start + step, queries)
        rows, seen = (*heads, slice(start, stop)), min(stop, keys) if problem.causal else keys
        scores = widen(arrays["q"][rows]) @ k[:, :, :seen].swapaxes(2, 3)
        scores *= problem.scale
        if problem.mask:
            mask = arrays["mask"].reshape(problem.mask.shape[-4:])
            mask = np.broadcast_to(mask, shape)[rows][..., :seen]
            if mask.dtype == BOOL:
                np.copyto(scores, -np.inf, where=~mask)
            else:
                scores += widen(mask)
        if problem.causal:
            is_later = np.arange(start, seen) > np.arange(start, stop)[:, None]
            np.copyto(scores[..., start:], -np.inf, where=is_later)
        yield rows, scores


def _peak(scores: Array) -> Array:
    """Return each row's maximum, or 0 for a row with nothing to attend to."""
    peak = scores.max(3, keepdims=True, initial=-np.inf)
    return np.where(peak == -np.inf, 0, peak)


def _softmax(scores: Array, stats: Array) -> Array:
    """Overwrite scores with their softmax. Empty and saturated rows cannot use their `stats`."""
    is_known = abs(stats) < SATURATED
    scores -= stats if is_known.all() else np.where(is_known, stats, _peak(scores))
    np.exp(scores, out=scores)
    if not is_known.all():
        total = scores.sum(3, keepdims=True)
        scores /= np.where(is_known | (total == 0), 1, total)
    return scores
