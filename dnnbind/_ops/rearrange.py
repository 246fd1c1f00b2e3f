"""Concatenating, splitting, repeating and gathering. These move data of any dtype, bit for bit."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dnnbind._core.arguments import Shape, choice, integer, integers
from dnnbind._core.layout import broadcasts_to
from dnnbind._core.options import current_options
from dnnbind._core.problems.elementwise import ElementwiseProblem
from dnnbind._core.problems.rearrange import (
    BroadcastProblem,
    ConcatProblem,
    ScatterProblem,
    SplitProblem,
    TakeAlongProblem,
    TakeProblem,
    TileProblem,
)
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, check_size
from dnnbind._core.view import View
from dnnbind._dispatch.operands import TensorSpec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, INDEX, Operation
from dnnbind._ops.checks import common_shape, resolve_axis, result_spec
from dnnbind._ops.reduce import farthest_index
from dnnbind._tensor.conversion import converted
from dnnbind._tensor.creation import asarray
from dnnbind._tensor.foreign import Imported
from dnnbind._tensor.tensor import Tensor


def concat(arrays: Iterable[Any], axis: int = 0, *, out: Any = None, stream: Any = None) -> Any:
    """Join arrays of one dtype along an axis, in the memory order of the first.

    >>> db.concat([[[1], [2]], [[3, 4], [5, 6]]], axis=1).tolist()
    [[1, 3, 4], [2, 5, 6]]
    """
    if not (operands := tuple(arrays)):
        raise ValueError("concat needs at least one array")
    return dispatch(_CONCAT, operands, (integer("axis", axis),), (), out, stream)


def split(a: Any, *, sizes: Sequence[int], axis: int = 0, stream: Any = None) -> Any:
    """Cut an array along an axis into views of these `sizes`, which must add up to its length.

    They are views of ``asarray(a)``, so host data goes to the default device first.

    >>> [part.tolist() for part in db.split([1, 2, 3], sizes=(1, 2))]
    [[1], [2, 3]]
    """
    arguments = integers("sizes", sizes, 0), integer("axis", axis)
    whole = a if isinstance(a, TensorSpec) else asarray(a, stream=stream)
    return dispatch(_SPLIT, (whole,), arguments, (), None, stream)


def broadcast_to(a: Any, shape: int | Sequence[int], *, out: Any = None, stream: Any = None) -> Any:
    """Return a view of ``asarray(a)`` that repeats along new axes and those of size 1.

    Nothing is copied, and a view whose elements share memory cannot be filled or be an `out`. With
    `out`, that array is filled and returned instead.

    >>> rows = db.broadcast_to([1, 2], (3, 2))
    >>> rows.tolist(), rows.strides
    ([[1, 2], [1, 2], [1, 2]], (0, 1))
    """
    arguments = (integers("shape", shape, 0),)
    if out is not None:
        return dispatch(_BROADCAST_INTO, (a,), arguments, (), out, stream)
    whole = a if isinstance(a, TensorSpec) else asarray(a, stream=stream)
    return dispatch(_BROADCAST, (whole,), arguments, (), None, stream)


def tile(a: Any, reps: int | Sequence[int], *, out: Any = None, stream: Any = None) -> Any:
    """Repeat a whole array `reps` times along each axis, as `numpy.tile` does.

    >>> db.tile([1, 2], (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    return dispatch(_TILE, (a,), (integers("reps", reps, 0),), (), out, stream)


def take(
    a: Any, indices: Any, *, axis: int = 0, mode: str = "raise", out: Any = None, stream: Any = None
) -> Any:
    """Return the entries of `a` at `indices` along an axis, whose place the indices' axes take.

    By default a negative index counts from the end, and one outside [-n, n) is an `IndexError`;
    checking indices that are on a GPU waits for it. ``mode="clip"`` clamps them to [0, n) instead,
    and does not wait.

    >>> db.take([10, 20, 30], [2, -2]).tolist()
    [30, 20]
    >>> db.take([10, 20, 30], [7, -2], mode="clip").tolist()
    [30, 10]
    """
    arguments = integer("axis", axis), choice("mode", mode, ("raise", "clip")) == "raise"
    return dispatch(_TAKE, (a, indices), arguments, (), out, stream)


def take_along_axis(
    a: Any, indices: Any, axis: int | None = -1, *, out: Any = None, stream: Any = None
) -> Any:
    """Return, from each slice of `a` along an axis, the entries at that slice of `indices`.

    The two have the same number of axes, and the other axes broadcast. With ``axis=None``, one axis
    of `indices` reads `a` flattened in row-major order. A negative index counts from the end.

    An index out of range is an `IndexError` if the host can see it. The call does not wait, so on a
    GPU, or in a graph, such an index takes NaN instead; or 0, for a dtype without NaN.

    >>> db.take_along_axis([[10, 20, 30], [40, 50, 60]], [[2, 0], [1, -1]], 1).tolist()
    [[30, 10], [50, 60]]
    """
    arguments = (None if axis is None else integer("axis", axis),)
    return dispatch(_TAKE_ALONG, (a, indices), arguments, (), out, stream)


def check_visible_indices(
    problem: TakeProblem | ScatterProblem, inputs: Sequence[View], stream: Any
) -> None:
    """Like `_check_indices`, if that needs no wait."""
    options = current_options()
    is_hidden = inputs[1].spec.on_gpu or (options.capturing and not options.trace)
    if not (problem.length and is_hidden):
        _check_indices(problem, inputs, stream)


def _check_indices(
    problem: TakeProblem | ScatterProblem, inputs: Sequence[View], stream: Any
) -> None:
    """Raise if an index, of the second input, is out of range and is not to be clamped."""
    picks, check = inputs[1], functools.partial(_check_index, problem)
    if not (problem.wraps and picks.spec.size):
        return
    if trace := current_options().trace:
        resident = Tensor(converted(Imported(picks), problem.a.device, None))
        trace.check_later(farthest_index(resident, stream)._open(), check)
    else:
        resident = Tensor(picks) if picks.spec.device else asarray(picks.numpy(), device="cpu")
        check(farthest_index(resident, stream).item())


def _check_index(problem: TakeProblem | ScatterProblem, index: int) -> None:
    if not -(size := problem.length) <= index < size:
        remedy = "; mode='clip' clamps it" if type(problem) is TakeProblem else ""
        raise IndexError(
            f"index {index} is out of range for axis {problem.axis} of size {size}{remedy}"
        )


def _describe_concat(inputs: tuple[Spec, ...], axis: int) -> ConcatProblem:
    first = inputs[0]
    axis = resolve_axis(axis, first)
    shapes, rank = [spec.shape for spec in inputs], len(first.shape)
    # There may be thousands of shapes, so each check is one pass in C.
    features: list[Callable[[Shape], int]] = [len]
    features += [operator.itemgetter(other) for other in range(rank) if other != axis]
    for feature in features:
        if len(set(map(feature, shapes))) > 1:
            i = next(i for i, shape in enumerate(shapes) if feature(shape) != feature(first.shape))
            raise ValueError(
                f"arrays[{i}] has shape {shapes[i]} and arrays[0] has {first.shape}, "
                f"but they may differ along axis {axis} only"
            )
    length = sum(map(operator.itemgetter(axis), shapes))
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return ConcatProblem(inputs, result_spec(shape, first), axis)


def _describe_split(a: Spec, sizes: Shape, axis: int) -> SplitProblem:
    along = resolve_axis(axis, a)
    if sum(sizes) != a.shape[along]:
        raise ValueError(
            f"sizes {sizes} add up to {sum(sizes)}, but axis {axis} of shape "
            f"{a.shape} has {a.shape[along]}; give the length of every part"
        )
    return SplitProblem(a, sizes, along)


def _parts(problem: SplitProblem, inputs: Sequence[View], results: Sequence[View]) -> Any:
    whole, axis = converted(Imported(inputs[0]), problem.a.device, None), problem.axis
    shape, strides, channels_last = whole.spec.shape, whole.spec.strides, whole.spec.channels_last
    step, start, parts = strides[axis] * whole.spec.dtype.itemsize, 0, []
    specs: dict[tuple[int, int], Spec] = {}  # parts of one size and alignment share a spec
    for size in problem.sizes:
        first = start if size else 0
        ptr = whole.ptr + first * step
        if (spec := specs.get(key := (size, ptr % FULL_ALIGNMENT))) is None:
            part = (*shape[:axis], size, *shape[axis + 1 :])
            spec = whole.restride(part, strides, first * strides[axis], channels_last).spec
            specs[key] = spec
        parts.append(Tensor(View(whole.buffer, ptr, spec)))
        start += size
    return tuple(parts)


def _describe_broadcast(a: Spec, shape: Shape) -> BroadcastProblem:
    if len(a.shape) > len(shape) or not broadcasts_to(a.shape, shape):
        raise ValueError(
            f"a has shape {a.shape}, which does not broadcast to shape {shape}: counted from the "
            "end, each of its sizes must be the same or 1"
        )
    check_size("shape", shape, a.dtype)
    return BroadcastProblem(a, shape)


def _describe_broadcast_into(a: Spec, shape: Shape) -> ElementwiseProblem:
    return ElementwiseProblem.copy(a, result_spec(_describe_broadcast(a, shape).shape, a))


def _repeated(problem: BroadcastProblem, inputs: Sequence[View], results: Sequence[View]) -> Tensor:
    whole, shape = converted(Imported(inputs[0]), problem.a.device, None), problem.shape
    channels_last = whole.spec.channels_last and len(shape) == len(whole.spec.shape)
    return Tensor(whole.restride(shape, whole.spec.broadcast(shape).strides, 0, channels_last))


def _describe_tile(a: Spec, reps: Shape) -> TileProblem:
    rank = max(len(a.shape), len(reps))
    sizes, repeats = ((1,) * (rank - len(each)) + each for each in (a.shape, reps))
    shape = tuple(size * count for size, count in zip(sizes, repeats, strict=True))
    return TileProblem((a,), result_spec(shape, a), repeats)


def _describe_take(a: Spec, indices: Spec, axis: int, wraps: bool) -> TakeProblem:
    axis = resolve_axis(axis, a)
    shape = a.shape[:axis] + indices.shape + a.shape[axis + 1 :]
    if indices.size and not (a.shape[axis] or wraps):
        raise ValueError(f"axis {axis} of shape {a.shape} has no entry to clamp an index to")
    return TakeProblem(a, indices, result_spec(shape, a), axis, wraps)


def _describe_take_along(a: Spec, indices: Spec, axis: int | None) -> TakeAlongProblem:
    along, sizes = (0, (a.size,)) if axis is None else (resolve_axis(axis, a), a.shape)
    if len(indices.shape) != len(sizes):
        raise ValueError(
            f"indices has shape {indices.shape}, but needs "
            + ("one axis for axis=None" if axis is None else f"as many axes as a, of shape {sizes}")
            + "; reshape it, or use take"
        )
    picked = (*sizes[:along], indices.shape[along], *sizes[along + 1 :])
    shape = common_shape("the entries picked from a, and indices, of shapes", picked, indices.shape)
    result = result_spec(shape, a)
    return TakeAlongProblem(a, indices, result, along, wraps=True, flat=axis is None)


_CONCAT = Operation("concat", _describe_concat, {"arrays": ANY}, variadic=True, moves_only=True)
_SPLIT = Operation("split", _describe_split, {"a": ANY}, moves_only=True, finish=_parts)
_TILE = Operation("tile", _describe_tile, {"a": ANY}, moves_only=True)
_BROADCAST = Operation(
    "broadcast_to", _describe_broadcast, {"a": ANY}, moves_only=True, finish=_repeated
)
_BROADCAST_INTO = Operation("broadcast_to", _describe_broadcast_into, {"a": ANY}, moves_only=True)
_GATHER = {"a": ANY, "indices": INDEX}
_TAKE = Operation("take", _describe_take, _GATHER, moves_only=True, check=_check_indices)
_TAKE_ALONG = Operation(
    "take_along_axis", _describe_take_along, _GATHER, moves_only=True, check=check_visible_indices
)
