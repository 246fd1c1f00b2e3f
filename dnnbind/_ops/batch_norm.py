"""Batch normalization."""

from __future__ import annotations

import math
from typing import Any

from dnnbind._core.arguments import real
from dnnbind._core.problems.base import BatchNormProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._ops.checks import check_floats


def batch_norm(
    x: Any,
    *,
    mean: Any,
    var: Any,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``(x - mean) / sqrt(var + eps) * scale + bias``, as in inference.

    `x` is (N, C, ...) in either layout, and float16, bfloat16, float32 or float64. The result has
    its dtype and memory order, and `out` may be `x`. Each vector is (C,), and has the dtype of `x`;
    for half data it may be float32, as a list of means, variances or scales then is.

    >>> db.batch_norm([[3.0, 30.0]], mean=[1.0, 10.0], var=[4.0, 16.0], eps=0).tolist()
    [[1.0, 5.0]]
    """
    if not 0 <= (epsilon := real("eps", eps)) < math.inf:
        raise ValueError(f"eps must be finite and at least 0, not {eps}")
    if mean is None or var is None:
        raise TypeError("batch_norm is for inference, and needs both mean and var, not None")
    operands = {"x": x, "mean": mean, "var": var}
    if scale is not None:
        operands["scale"] = scale
    if bias is not None:
        operands["bias"] = bias
    return dispatch(_describe, operands, None, out, stream, (epsilon,))


def _describe(specs: dict[str, Spec], arguments: None) -> BatchNormProblem:
    x, vectors = specs["x"], {name: spec for name, spec in specs.items() if name != "x"}
    if len(x.shape) < 2:
        raise ValueError(f"batch_norm takes x as (N, C, ...), not shape {x.shape}")
    check_floats("batch_norm", specs)
    for name, vector in vectors.items():
        if vector.shape != x.shape[1:2]:
            raise ValueError(
                f"{name} must have shape {x.shape[1:2]}, one per channel of x, not {vector.shape} "
                "(shapes are (N, C, ...) in either layout)"
            )
    return BatchNormProblem(x, tuple(vectors.values()), x.packed(x.device), "scale" in vectors)
