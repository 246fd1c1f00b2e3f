"""Scaled dot-product attention, and its gradient."""

from __future__ import annotations

import math
from typing import Any

from dnnbind._core.arguments import flag, real
from dnnbind._core.dtypes import BOOL, FLOAT32, accumulator_dtype
from dnnbind._core.layout import broadcasts_to
from dnnbind._core.problems.attention import AttentionGradientProblem, AttentionProblem
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, MASK, STATISTIC, Operation
from dnnbind._ops.checks import check_gradient, result_spec


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Any = None,
    return_stats: bool = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``softmax(q @ k.T * scale + mask) @ v``, in memory that is linear in the lengths.

    The result is (B, H, Sq, Dv), with the dtype and the memory order of `q`. A query with no key
    to attend to gives zeros. On a GPU, half types run on cuDNN's fused kernels.

    Args:
        q: The queries, (B, H, Sq, D), in float16, bfloat16, float32 or float64.
        k: The keys, (B, Hk, Sk, D). Hk divides H, and consecutive heads of `q` share one.
        v: The values, (B, Hv, Sk, Dv). Hv divides H likewise.
        scale: ``D ** -0.5`` by default. Each value has a plan of its own.
        causal: Query `i` sees only the keys up to `i`, whatever the lengths are.
        mask: Broadcasts to (B, H, Sq, Sk). Either bool, with true for "attend", or values to add,
            in float32 or the dtype of `q`. It may be combined with `causal`. For half types on
            a GPU, all finite values below -2**24 may count as one and the same.
        return_stats: Return ``(y, stats)``, for `attention_backward`. `stats` is each row's
            log-sum-exp, as (B, H, Sq, 1) in float32, or in float64 for float64.
        out: Where to write the result, or a pair with `return_stats`.
        stream: The stream to run on.

    >>> q, v = np.zeros((1, 1, 3, 4)), np.array([[[[2.0], [4.0], [9.0]]]])
    >>> db.attention(q, q, v, causal=True).tolist()
    [[[[2.0], [3.0], [5.0]]]]
    """
    scale = None if scale is None else real("scale", scale)
    arguments = scale, flag("causal", causal), flag("return_stats", return_stats)
    return dispatch(_FORWARD, (q, k, v, mask), arguments, (), out, stream)


def attention_backward(
    dy: Any,
    q: Any,
    k: Any,
    v: Any,
    y: Any,
    stats: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``(dq, dk, dv)``, given what `attention` returned with `return_stats`.

    The keywords are those of the forward call. Each gradient has the shape and the memory order of
    its array. A query with no key to attend to adds nothing to any of them. For half types on a
    GPU the last bits may vary from run to run, except under ``options(deterministic=True)``.

    >>> q, v = np.zeros((1, 1, 2, 4)), np.array([[[[2.0], [4.0]]]])
    >>> y, stats = db.attention(q, q, v, causal=True, return_stats=True)
    >>> db.attention_backward(np.ones(y.shape), q, q, v, y, stats, causal=True)[2].tolist()
    [[[[1.5], [0.5]]]]
    """
    arguments = None if scale is None else real("scale", scale), flag("causal", causal)
    return dispatch(_BACKWARD, (dy, q, k, v, y, stats, mask), arguments, (), out, stream)


def _describe(
    q: Spec, k: Spec, v: Spec, mask: Spec | None, scale: float | None, causal: bool, stats: bool
) -> AttentionProblem:
    _check_shapes(q, k, v)
    if mask:
        _check_mask(mask, q, k)
    if scale is None:
        scale = max(q.shape[3], 1) ** -0.5
    elif not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    y = result_spec((*q.shape[:3], v.shape[3]), q)
    rows = packed_spec((*q.shape[:3], 1), accumulator_dtype(q.dtype), q.device)
    return AttentionProblem(q, k, v, mask, y, rows if stats else None, scale, causal)


def _describe_gradient(
    dy: Spec,
    q: Spec,
    k: Spec,
    v: Spec,
    y: Spec,
    stats: Spec,
    mask: Spec | None,
    scale: float | None,
    causal: bool,
) -> AttentionGradientProblem:
    forward = _describe(q, k, v, mask, scale, causal, stats=True)
    check_gradient(dy, forward.y.shape, "the attention of q, k and v has")
    for name, given, wanted in zip(forward.outputs, (y, stats), forward.results, strict=True):
        if (given.shape, given.dtype) != (wanted.shape, wanted.dtype):
            error = ValueError if given.dtype == wanted.dtype else TypeError
            raise error(
                f"{name} is {given.dtype} {given.shape}, but must be {wanted.dtype} "
                f"{wanted.shape}; pass what attention returned with return_stats=True"
            )
    dq, dk, dv = (each.packed(each.device) for each in (q, k, v))
    return AttentionGradientProblem(dy, q, k, v, y, stats, mask, dq, dk, dv, forward.scale, causal)


def _check_shapes(q: Spec, k: Spec, v: Spec) -> None:
    for name, spec in (("q", q), ("k", k), ("v", v)):
        if len(spec.shape) != 4:
            raise ValueError(
                f"{name} must be (B, H, S, D), not shape {spec.shape}; give it axes of size 1 "
                "for a single batch item or head"
            )
        if spec.shape[0] != q.shape[0]:
            raise ValueError(f"{name} has shape {spec.shape}, but must have the B of q {q.shape}")
        if math.gcd(q.shape[1], spec.shape[1]) != spec.shape[1]:
            raise ValueError(
                f"{name} has {spec.shape[1]} heads, which must divide the {q.shape[1]} of q; "
                "shapes are (B, H, S, D), so permute(0, 2, 1, 3) an array of (B, S, H, D)"
            )
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"k has shape {k.shape}, but must have the D of q {q.shape}")
    if v.shape[2] != k.shape[2]:
        raise ValueError(f"v has shape {v.shape}, but must have the S of k {k.shape}")


def _check_mask(mask: Spec, q: Spec, k: Spec) -> None:
    if mask.dtype not in (BOOL, FLOAT32, q.dtype):
        raise TypeError(
            f"mask is {mask.dtype}, but q is {q.dtype}; convert it with asarray(mask, "
            f"dtype='{q.dtype}') to add it, or to 'bool' with true for the keys to attend to"
        )
    if not broadcasts_to(mask.shape, scores := (*q.shape[:3], k.shape[2])):
        raise ValueError(
            f"mask has shape {mask.shape}, but must broadcast to {scores}, which is "
            "(B, H, Sq, Sk); one that hides keys of each batch item is (B, 1, 1, Sk)"
        )


_QKV = {"q": FLOAT, "k": FLOAT, "v": FLOAT}
_FORWARD = Operation("attention", _describe, _QKV | {"mask": MASK}, optional=("mask",))
_BACKWARD = Operation(
    "attention_backward",
    _describe_gradient,
    {"dy": FLOAT, **_QKV, "y": FLOAT, "stats": STATISTIC, "mask": MASK},
    optional=("mask",),
)
