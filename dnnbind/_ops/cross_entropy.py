"""Cross-entropy, and its gradient."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import integer
from dnnbind._core.problems.cross_entropy import CrossEntropyProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, INDEX, Operation
from dnnbind._ops.checks import check_gradient

_INT64_RANGE = -(2**63), 2**63 - 1


def cross_entropy(
    logits: Any, labels: Any, *, ignore_index: int = -100, out: Any = None, stream: Any = None
) -> Any:
    """Return ``-log(softmax(logits))`` at each label, as PyTorch does with ``reduction="none"``.

    The result has the shape and memory order of `labels`, and the dtype of `logits`. Nothing waits
    for the device, so a label outside 0 to C - 1 is no error, but gives NaN. So do logits that
    hold NaN or +inf, or only -inf.

    Args:
        logits: (N, C) or (N, C, ...); float16, bfloat16, float32 or float64.
        labels: (N,) or (N, ...), of any integer dtype.
        ignore_index: A label whose loss is 0, whatever its logits are.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.cross_entropy([[0.0, 200.0]] * 4, [0, 1, -100, 2]).tolist()
    [200.0, 0.0, 0.0, nan]
    """
    ignored = integer("ignore_index", ignore_index, *_INT64_RANGE)
    return dispatch(_FORWARD, (logits, labels), (), (ignored,), out, stream)


def cross_entropy_backward(
    dy: Any,
    logits: Any,
    labels: Any,
    *,
    ignore_index: int = -100,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return the gradient of `cross_entropy`, given its result's, in the memory order of `logits`.

    The other arguments are those of the forward call. An ignored label's logits get zeros, and
    those of a label out of range get NaN. With ``out=logits`` it needs no second array.

    >>> db.cross_entropy_backward([2.0, 2.0], [[3.0, 3.0], [3.0, 3.0]], [0, -100]).tolist()
    [[-1.0, 1.0], [0.0, 0.0]]
    """
    ignored = integer("ignore_index", ignore_index, *_INT64_RANGE)
    return dispatch(_BACKWARD, (dy, logits, labels), (), (ignored,), out, stream)


def _check_shapes(logits: Spec, labels: Spec) -> None:
    if len(logits.shape) < 2:
        raise ValueError(
            f"logits must be (N, C) or (N, C, ...), not of shape {logits.shape}; "
            "for one sample, pass logits[None]"
        )
    if labels.shape != (wanted := logits.shape[:1] + logits.shape[2:]):
        is_last = labels.shape == logits.shape[:-1]
        remedy = "a view of logits with the classes second" if is_last else "one class for each"
        raise ValueError(
            f"labels has shape {labels.shape}, but logits of shape {logits.shape}, with the "
            f"classes on axis 1, has samples of shape {wanted}; pass {remedy}"
        )


def _describe(logits: Spec, labels: Spec) -> CrossEntropyProblem:
    _check_shapes(logits, labels)
    return CrossEntropyProblem(None, logits, labels, labels.packed(logits.device, logits.dtype))


def _describe_gradient(dy: Spec, logits: Spec, labels: Spec) -> CrossEntropyProblem:
    _check_shapes(logits, labels)
    check_gradient(dy, labels.shape, "the loss has")
    return CrossEntropyProblem(dy, logits, labels, logits.packed(logits.device))


_OPERANDS, _SCALARS = {"logits": FLOAT, "labels": INDEX}, {"ignore_index": int}
_FORWARD = Operation("cross_entropy", _describe, _OPERANDS, scalars=_SCALARS)
_BACKWARD = Operation(
    "cross_entropy_backward", _describe_gradient, {"dy": FLOAT} | _OPERANDS, scalars=_SCALARS
)
