"""Dropout."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import real
from dnnbind._core.problems.dropout import DRAW_RANGE, DropoutProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import FLOAT, INDEX, Operation
from dnnbind._ops.random import bind_seed, check_seed


def dropout(x: Any, p: float, *, seed: Any, out: Any = None, stream: Any = None) -> Any:
    """Return `x` with each element set to 0 with probability `p`, and else divided by ``1 - p``.

    Whether an element is dropped depends only on `p`, `seed` and its row-major position: not on
    strides, dtype or device. So the same call on `dy` is the gradient. A dropped NaN gives 0 too.

    Args:
        x: float16, bfloat16, float32 or float64. The result has its dtype and memory order.
        p: From 0 to 1.
        seed: Any int64 or uint64 value; different seeds give independent masks, so use a new one
            for each layer and step. It may be an array of one such integer, which is read when the
            work runs, so that a graph can advance it.
        out: Any writable array, `x` included, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.dropout([1.0, 2.0, 3.0, 4.0], 0.5, seed=0).tolist()
    [2.0, 0.0, 6.0, 8.0]
    """
    if not 0 <= (p := real("p", p)) <= 1:
        raise ValueError(f"p must be from 0 to 1, not {p}")
    seed, number = bind_seed(seed)
    scalars = round(p * DRAW_RANGE), 1 / (1 - p) if p < 1 else 0.0, *number
    return dispatch(_DROPOUT, (x, seed), (), scalars, out, stream)


def _describe(x: Spec, seed: Spec | None) -> DropoutProblem:
    check_seed(seed)
    return DropoutProblem(x, seed, x.packed(x.device))


_DROPOUT = Operation(
    "dropout",
    _describe,
    {"x": FLOAT, "seed": INDEX},
    optional=("seed",),
    scalars={"threshold": int, "scale": float, "seed": int},
)
