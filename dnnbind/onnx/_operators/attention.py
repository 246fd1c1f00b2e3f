"""Attention. ONNX's own function serves for soft caps, windows and the scores as an output."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.table import Own, Precision, operator
from dnnbind.onnx._values import widened


@operator("Attention", outputs=3, precision=Precision.HALF)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Own | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    is_causal: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: Literal[1, 10, 16] = 1,
    version: int,
) -> Any:
    is_packed = q.ndim == 3
    if is_packed:
        q, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    past = 0 if past_key is None else past_key.shape[2]
    if past_key is not None:
        k, v = db.concat([past_key, k], 2), db.concat([past_value, v], 2)
    if mask is not None:
        mask = _full_mask(mask, q, 1 if version < 24 and mask.shape[-1:] == (1,) else k.shape[2])
    if is_causal and past:  # the queries come after the cached keys
        seen = db.less_equal(np.arange(k.shape[2]), np.arange(q.shape[2])[:, None] + past)
        hidden = False if mask is None or mask.dtype == bool else -math.inf
        mask = seen if mask is None else db.where(seen, mask, hidden)
    causal = bool(is_causal and not past)
    y = db.attention(q, k, v.to(dtype=q.dtype), scale=scale, causal=causal, mask=mask)
    if is_packed:
        y = y.permute(0, 2, 1, 3).reshape(len(y), y.shape[2], y.shape[1] * y.shape[3])
    return y, k, v


def _heads(x: Tensor, count: int | None) -> Tensor:
    if not count:
        raise ValueError("inputs of three axes need q_num_heads and kv_num_heads")
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).permute(0, 2, 1, 3)


def _full_mask(mask: Tensor, q: Tensor, keys: int) -> Any:
    """A mask that is too short hides the remaining keys. Before opset 24, one key broadcasts."""
    if mask.dtype not in (bool, q.dtype):
        mask = mask.to(dtype=widened(q).dtype)
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    hidden = 0 if mask.dtype == bool else -math.inf
    return db.pad(mask, {-1: (0, keys - mask.shape[-1])}, value=hidden)
