"""Batch normalization with given statistics."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import epsilon
from dnnbind._core.elementwise.expression import Constant, Scalar, apply, inputs_for
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import BIAS, FLOAT, STATISTIC, Operation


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
    if mean is None or var is None:
        raise TypeError(
            "batch_norm is for inference, and needs both mean and var, not None; "
            "batch_norm_training computes them"
        )
    return dispatch(_BATCH_NORM, (x, mean, var, scale, bias), (), (epsilon(eps),), out, stream)


def _describe(x: Spec, *vectors: Spec | None) -> ElementwiseProblem:
    """The mean is subtracted first, so that a large mean loses no precision."""
    if len(x.shape) < 2:
        raise ValueError(f"batch_norm takes x as (N, C, ...), not shape {x.shape}")
    specs = {"x": x}
    for name, vector in zip(("mean", "var", "scale", "bias"), vectors, strict=True):
        if vector and vector.shape != x.shape[1:2]:
            raise ValueError(
                f"{name} must have shape {x.shape[1:2]}, one per channel of x, not {vector.shape} "
                "(shapes are (N, C, ...) in either layout)"
            )
        if vector:
            specs[name] = vector.along_channels(x.shape)
    leaves = dict(zip(specs, inputs_for(*specs.values()), strict=True))
    dtype = leaves["x"].dtype
    variance = apply("add", leaves["var"], Scalar(0, dtype))
    factor = apply("divide_by_sqrt", leaves.get("scale", Constant(1, dtype)), variance)
    value = apply("multiply", apply("subtract", leaves["x"], leaves["mean"]), factor)
    if "bias" in leaves:
        value = apply("add", value, leaves["bias"])
    return ElementwiseProblem(value, tuple(specs.values()), x.packed(x.device))


_BATCH_NORM = Operation(
    "batch_norm",
    _describe,
    {"x": FLOAT, "mean": STATISTIC, "var": STATISTIC, "scale": STATISTIC, "bias": BIAS},
    optional=("scale", "bias"),
    scalars={"eps": float},
)
