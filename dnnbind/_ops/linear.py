"""The dense layer."""

from __future__ import annotations

from typing import Any

from dnnbind._core.elementwise.activations import Activation, as_activation
from dnnbind._core.problems.linear import LinearProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import BIAS, FLOAT, Operation
from dnnbind._ops.checks import result_spec


def linear(
    x: Any,
    w: Any,
    *,
    bias: Any = None,
    residual: Any = None,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``activation(x @ w.T + bias + residual)``, in the memory order of `x`.

    On a GPU, a half type may be rounded once before the activation too, as it is in PyTorch.

    Args:
        x: (..., in); float16, bfloat16, float32 or float64. Half types are summed in float32.
        w: (out, in), as PyTorch stores it.
        bias: (out,). It may be float32 for half data.
        residual: Of the result's shape, (..., out).
        activation: Any that `activation` takes.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.linear([1.0, 2.0], [[1.0, 1.0], [1.0, -1.0]], activation="relu").tolist()
    [3.0, 0.0]
    """
    arguments = (None if activation is None else as_activation("activation", activation),)
    return dispatch(_LINEAR, (x, w, bias, residual), arguments, (), out, stream)


def _describe(
    x: Spec, w: Spec, bias: Spec | None, residual: Spec | None, activation: Activation | None
) -> LinearProblem:
    if len(w.shape) != 2 or x.shape[-1:] != w.shape[1:]:
        remedy = "; pass w.T" if len(w.shape) == 2 and x.shape[-1:] == w.shape[:1] else ""
        raise ValueError(
            f"linear takes x as (..., in) and w as (out, in), not shapes {x.shape} and "
            f"{w.shape}{remedy}"
        )
    shape = (*x.shape[:-1], w.shape[0])
    for name, given, wanted in (("bias", bias, shape[-1:]), ("residual", residual, shape)):
        if given and given.shape != wanted:
            raise ValueError(f"{name} has shape {given.shape}, but must have {wanted}")
    return LinearProblem(x, w, bias, residual, result_spec(shape, x), activation)


_LINEAR = Operation(
    "linear",
    _describe,
    {"x": FLOAT, "w": FLOAT, "bias": BIAS, "residual": FLOAT},
    optional=("bias", "residual"),
)
