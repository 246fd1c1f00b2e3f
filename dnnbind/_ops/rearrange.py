"""Joining, cutting, repeating and picking. These move data of any dtype, bit for bit."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from dnnbind._core.arguments import Shape, choice, integer, integers
from dnnbind._core.problems.base import ConcatProblem, TakeProblem, TileProblem
from dnnbind._core.spec import Spec
from dnnbind._dispatch.operands import gather_any
from dnnbind._dispatch.plan import dispatch
from dnnbind._ops.checks import check_integers, check_one_dtype, resolve_axis, result_spec
from dnnbind._ops.reduce import farthest_index
from dnnbind._tensor.creation import asarray
from dnnbind._tensor.tensor import Tensor


def concat(arrays: Iterable[Any], axis: int = 0, *, out: Any = None, stream: Any = None) -> Any:
    """Join arrays of one dtype along an axis, in the memory order of the first.

    >>> db.concat([[[1], [2]], [[3, 4], [5, 6]]], axis=1).tolist()
    [[1, 3, 4], [2, 5, 6]]
    """
    operands = {f"arrays[{i}]": array for i, array in enumerate(arrays)}
    if not operands:
        raise ValueError("concat needs at least one array")
    return dispatch(_describe_concat, operands, integer("axis", axis), out, stream)


def split(a: Any, *, sizes: Sequence[int], axis: int = 0, stream: Any = None) -> tuple[Tensor, ...]:
    """Cut an array along an axis into views of these `sizes`, which must add up to its length.

    They are views of ``asarray(a)``, so host data goes to the default device first.

    >>> [part.tolist() for part in db.split([1, 2, 3], sizes=(1, 2))]
    [[1], [2, 3]]
    """
    lengths, whole = integers("sizes", sizes, 0), asarray(a, stream=stream)
    along = resolve_axis(integer("axis", axis), whole._open().spec)
    if sum(lengths) != whole.shape[along]:
        raise ValueError(
            f"sizes {lengths} add up to {sum(lengths)}, but axis {axis} of shape "
            f"{whole.shape} has {whole.shape[along]}; give the length of every part"
        )
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(whole[(slice(None),) * along + (slice(*pair),)] for pair in bounds)


def tile(a: Any, reps: int | Sequence[int], *, out: Any = None, stream: Any = None) -> Any:
    """Repeat a whole array `reps` times along each axis, as `numpy.tile` does.

    >>> db.tile([1, 2], (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    return dispatch(_describe_tile, {"a": a}, integers("reps", reps, 0), out, stream)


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
    operands = {"a": a, "indices": indices}
    arguments = integer("axis", axis), choice("mode", mode, ("raise", "clip")) == "raise"
    if mode == "raise":
        (_, picks), specs, _, _ = gather_any(operands)
        problem = _describe_take(dict(zip(operands, specs, strict=True)), arguments)
        if picks.spec.size:
            resident = indices if picks.spec.device else asarray(picks.numpy(), device="cpu")
            index, size = farthest_index(resident, stream), problem.a.shape[problem.axis]
            if not -size <= index < size:
                raise IndexError(
                    f"index {index} is out of range for axis {axis} of size {size}; "
                    "mode='clip' clamps it"
                )
    return dispatch(_describe_take, operands, arguments, out, stream)


def _describe_concat(specs: dict[str, Spec], axis: int) -> ConcatProblem:
    first, *_ = inputs = tuple(specs.values())
    axis = resolve_axis(axis, first)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for name, spec in specs.items():
        alike = (spec.shape[:axis], spec.shape[axis + 1 :]) == (before, after)
        if not alike or len(spec.shape) != len(first.shape):
            raise ValueError(
                f"{name} has shape {spec.shape} and arrays[0] has {first.shape}, "
                f"but they may differ along axis {axis} only"
            )
    check_one_dtype(specs)
    shape = (*before, sum(spec.shape[axis] for spec in inputs), *after)
    return ConcatProblem(inputs, result_spec(shape, first), axis)


def _describe_tile(specs: dict[str, Spec], reps: Shape) -> TileProblem:
    a = specs["a"]
    rank = max(len(a.shape), len(reps))
    sizes, repeats = ((1,) * (rank - len(each)) + each for each in (a.shape, reps))
    shape = tuple(size * count for size, count in zip(sizes, repeats, strict=True))
    return TileProblem((a,), result_spec(shape, a), repeats)


def _describe_take(specs: dict[str, Spec], arguments: tuple[int, bool]) -> TakeProblem:
    (a, indices), (axis, wraps) = specs.values(), arguments
    axis = resolve_axis(axis, a)
    if indices.dtype.kind == "b":
        raise TypeError("indices must be integers, not a mask; pass np.flatnonzero(mask)")
    check_integers("indices", indices)
    if indices.size and not (a.shape[axis] or wraps):
        raise ValueError(f"axis {axis} of shape {a.shape} has no entry to clamp an index to")
    shape = a.shape[:axis] + indices.shape + a.shape[axis + 1 :]
    return TakeProblem(a, indices, result_spec(shape, a), axis, wraps)
