"""Writing to the entries at some indices, and the gradient of `take`."""

from __future__ import annotations

from typing import Any

from dnnbind._core.arguments import choice, integer
from dnnbind._core.layout import broadcasts_to
from dnnbind._core.problems.rearrange import SCATTER_REDUCTIONS, ScatterProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import EXACT, INDEX, NUMBER, Operation
from dnnbind._ops.checks import resolve_axis
from dnnbind._ops.rearrange import check_visible_indices


def index_add(
    a: Any, indices: Any, values: Any, *, axis: int = 0, out: Any = None, stream: Any = None
) -> Any:
    """Return `a` with `values` added to its entries at `indices` along an axis.

    It is the gradient of `take`: `values` has the shape of ``take(a, indices, axis=axis)``, or
    broadcasts to it, and an index that repeats adds each of its values. ``out=a`` adds in place.

    An index out of range is an `IndexError` if the host can see it. The call does not wait, so on a
    GPU, or in a graph, such an index makes the nearest entry NaN instead; to integers it adds 0.

    `a` and `values` share a floating-point or an integer dtype. Integers wrap round. Half types are
    summed in float32 or better, and rounded once. The same operands give the same bits on every
    run.

    >>> db.index_add([0, 0, 0], [2, 0, -1], [10, 20, 30]).tolist()
    [20, 0, 40]
    """
    arguments = integer("axis", axis), "add"
    return dispatch(_INDEX_ADD, (a, indices, values), arguments, (), out, stream)


def scatter(
    a: Any,
    indices: Any,
    values: Any,
    *,
    axis: int = 0,
    reduce: str | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return `a` with `values` written to its entries at `indices`, by the rules of `index_add`.

    Where an index repeats, its last value in the row-major order of `indices` wins. `a` and
    `values` share any dtype.

    With `reduce` an entry is instead the sum, product, maximum or minimum of its old value and all
    its new ones: it is ``"add"``, ``"multiply"``, ``"max"`` or ``"min"``. Those take floats and
    integers, and NaN among the values gives NaN.

    An index out of range that the host cannot see makes the nearest entry NaN, whatever else is
    written there. For integers and bool it is ignored.

    >>> db.scatter([1, 2, 3], [2, 0, -1], [30, 20, 10]).tolist()
    [20, 2, 10]
    >>> db.scatter([1, 2, 3], [2, 0, -1], [30, 0, 10], reduce="max").tolist()
    [1, 2, 30]
    """
    if reduce is not None:
        reduce = choice("reduce", reduce, SCATTER_REDUCTIONS)
    operation, arguments = _REDUCE if reduce else _REPLACE, (integer("axis", axis), reduce)
    return dispatch(operation, (a, indices, values), arguments, (), out, stream)


def _describe(
    a: Spec, indices: Spec, values: Spec, axis: int, reduce: str | None
) -> ScatterProblem:
    axis = resolve_axis(axis, a)
    taken = a.shape[:axis] + indices.shape + a.shape[axis + 1 :]
    if len(values.shape) > len(taken) or not broadcasts_to(values.shape, taken):
        raise ValueError(
            f"values has shape {values.shape}, but must broadcast to {taken}: the shape of a, with "
            f"that of indices in place of axis {axis}"
        )
    return ScatterProblem(a, indices, values, a.packed(a.device), axis, reduce)


_OPERANDS = {"a": NUMBER, "indices": INDEX, "values": NUMBER}
_INDEX_ADD = Operation("index_add", _describe, _OPERANDS, check=check_visible_indices)
_REDUCE = Operation("scatter", _describe, _OPERANDS, check=check_visible_indices)
_REPLACE = Operation(
    "scatter",
    _describe,
    _OPERANDS | {"a": EXACT, "values": EXACT},
    moves_only=True,
    check=check_visible_indices,
)
