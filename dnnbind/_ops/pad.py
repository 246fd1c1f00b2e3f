"""Padding."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from dnnbind._core.arguments import choice, integer, nested, real
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.problems.rearrange import PAD_MODES, PadProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, Operation
from dnnbind._ops.checks import resolve_axis, result_spec

Pairs = tuple[tuple[int, int], ...]


def pad(
    x: Any,
    widths: Any,
    *,
    mode: str = "constant",
    value: float = 0,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return `x`, of any dtype, with entries added before and after its axes, as `numpy.pad` does.

    Args:
        x: The array.
        widths: A number or a ``(before, after)`` pair for all axes; a pair for each axis; or a dict
            from some axes to a number or a pair. A width may exceed its axis.
        mode: ``"constant"`` adds `value`, and ``"edge"`` repeats the outermost entry. ``"reflect"``
            mirrors about that entry, and ``"wrap"`` goes on from the other end.
        value: A number, converted as by `full`. The other modes ignore it.
        out: Any writable array, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.pad([[1, 2]], ((1, 0), (0, 1)), value=9).tolist()
    [[9, 9, 9], [1, 2, 9]]
    >>> db.pad([1, 2, 3], 2, mode="reflect").tolist()
    [3, 2, 1, 2, 3, 2, 1]
    """
    axes = None
    if isinstance(widths, dict):
        axes, widths = tuple(integer("each key of widths", k) for k in widths), [*widths.values()]
    number, value_dtype = _exactly(value)
    arguments = nested("widths", widths), axes, choice("mode", mode, PAD_MODES), value_dtype
    return dispatch(_PAD, (x,), arguments, (number,), out, stream)


def _exactly(value: Any) -> tuple[float, str]:
    """Return a number as Python's, and the 64-bit dtype that holds it."""
    if isinstance(value, numbers.Integral | np.bool_) and -(2**63) <= (whole := int(value)) < 2**64:
        return whole, "int64" if whole < 2**63 else "uint64"
    return real("value", value), "float64"


def _describe(
    x: Spec, widths: Any, axes: tuple[int, ...] | None, mode: str, value_dtype: str
) -> PadProblem:
    pairs = _pairs(widths, len(x.shape)) if axes is None else _pairs_by_axis(widths, axes, x)
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    for axis, size in enumerate(x.shape):
        if mode != "constant" and not size and shape[axis]:
            raise ValueError(
                f"axis {axis} of shape {x.shape} is empty, so mode {mode!r} has nothing to repeat; "
                "use mode='constant'"
            )
    return PadProblem(x, result_spec(shape, x), pairs, mode, as_dtype(value_dtype))


def _pairs(widths: Any, rank: int) -> Pairs:
    try:
        table = np.broadcast_to(np.array(widths, object), (rank, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"widths must be a number, a (before, after) pair, or {rank} such pairs, one for each "
            f"axis, not {widths}"
        ) from None
    return tuple((_width(before), _width(after)) for before, after in table)


def _pairs_by_axis(widths: tuple[Any, ...], axes: tuple[int, ...], x: Spec) -> Pairs:
    named = {resolve_axis(axis, x): each for axis, each in zip(axes, widths, strict=True)}
    if len(named) < len(axes):
        raise ValueError(f"widths, with the keys {axes}, names an axis of shape {x.shape} twice")
    return tuple(_pairs(named.get(axis, 0), 1)[0] for axis in range(len(x.shape)))


def _width(width: Any) -> int:
    return integer("each entry of widths", width, 0)


_PAD = Operation("pad", _describe, {"x": ANY}, scalars={"value": float}, moves_only=True)
