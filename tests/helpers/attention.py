"""Operands, a reference and a check for attention."""

import numpy as np
import torch

import dnnbind as db
from tests.helpers.support import TOLERANCE, as_float64, numpy_dtype, random_array


def random_operands(rng, dtype, batch=2, heads=(2, 2, 2), lengths=(5, 6), sizes=(8, 8)):
    """Return dy, q, k and v, given the heads of the last three, (Sq, Sk), and (D, Dv)."""
    (queries, keys), (size, value_size) = lengths, sizes
    shapes = (
        (heads[0], queries, value_size),
        (heads[0], queries, size),
        (heads[1], keys, size),
        (heads[2], keys, value_size),
    )
    return [random_array(rng, (batch, *shape), dtype) for shape in shapes]


def hiding_mask(rng, shape, dtype, hidden=-np.inf):
    """Return a mask that hides some keys, most first keys of the last row, and all of row 1."""
    attends = rng.random(shape) < 0.8
    rows = np.atleast_2d(attends)
    rows[..., -1, : rows.shape[-1] * 3 // 4] = rows[..., 1:2, :] = False
    if dtype == "bool":
        return attends
    return np.where(attends, rng.standard_normal(shape), hidden).astype(numpy_dtype(dtype))


def reference_attention(dy, q, k, v, *, scale=None, causal=False, mask=None):
    """Return y, stats, dq, dk and dv, in float64."""
    dy, *leaves = (torch.from_numpy(as_float64(each)) for each in (dy, q, k, v))
    q, k, v = (each.requires_grad_() for each in leaves)
    k, v = (each.repeat_interleave(q.shape[1] // max(each.shape[1], 1), 1) for each in (k, v))
    scores = q @ k.mT * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        added = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
        scores = scores + torch.from_numpy(as_float64(added))
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[2:]).triu(1).bool(), -np.inf)
    is_empty = scores.isneginf().all(3, keepdim=True)
    y = (scores.masked_fill(is_empty, 0).softmax(3) * ~is_empty) @ v
    results = y, scores.logsumexp(3, keepdim=True), *torch.autograd.grad(y, leaves, dy)
    return [each.detach().numpy() for each in results]


def assert_near(result, expected, dtype, slack=1, name=""):
    """Compare with float64 values, to the dtype's share of the largest, or of 1."""
    atol = slack * TOLERANCE[dtype] * np.abs(expected).max(initial=1)
    assert result.shape == expected.shape
    np.testing.assert_allclose(as_float64(result), expected, rtol=0, atol=atol, err_msg=name)


def check_attention(
    dy, q, k, v, *, view=db.asarray, out=None, engines=(None, None), slack=1, **keywords
):
    """Check both passes. `view` places an array, and `out` makes one of a shape and a dtype."""
    dtype, wide = q.dtype.name, "float64" if q.dtype == "float64" else "float32"
    exact = reference_attention(dy, q, k, v, **keywords)
    dtypes = dtype, wide, dtype, dtype, dtype
    outs = out and tuple(out(a.shape, name) for a, name in zip(exact, dtypes, strict=True))
    dy, q, k, v = map(view, (dy, q, k, v))
    if keywords.get("mask") is not None:
        keywords["mask"] = view(keywords["mask"])
    forward, backward = (db.options(**{"engine": each} if each else {}) for each in engines)
    with forward:
        y, stats = db.attention(q, k, v, return_stats=True, out=outs and outs[:2], **keywords)
    with backward:
        gradients = db.attention_backward(dy, q, k, v, y, stats, out=outs and outs[2:], **keywords)

    assert tuple(each.dtype.name for each in (y, stats, *gradients)) == dtypes
    assert_near(y, exact[0], dtype, slack, "y")
    # Of a saturated row's stats, only that they are so is certain.
    given, wanted = (
        np.where(np.isinf(a), a, a.clip(-(2.0**24))) for a in (stats.numpy(), exact[1])
    )
    tolerance = 4 * slack * TOLERANCE[wide] * (10 if dtype != wide else 1)
    np.testing.assert_allclose(given, wanted, rtol=tolerance, atol=tolerance, err_msg="stats")
    for name, gradient, expected in zip(("dq", "dk", "dv"), gradients, exact[2:], strict=True):
        assert_near(gradient, expected, dtype, 3 * slack, name)
    is_empty = np.isneginf(exact[1][..., 0])
    assert not as_float64(y)[is_empty].any()
    assert not as_float64(gradients[0])[is_empty].any()
