"""`nonzero`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dnnbind._core.arguments import Shape
from dnnbind._core.capture import refuse_in_capture
from dnnbind._core.dtypes import INT64, as_dtype
from dnnbind._core.problems.nonzero import TILE, ListNonzeroProblem, MarkNonzeroProblem
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._core.view import View
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import ANY, INDEX, Operation
from dnnbind._tensor.tensor import Tensor


def nonzero(a: Any, *, stream: Any = None) -> Any:
    """Return the coordinates of the elements that are not zero: an int64 tensor for each axis.

    They are in row-major order, whatever the strides. `a` has at least one axis, and any dtype but
    float8. NaN is not zero, and -0.0 is.

    The work and the result stay on the device, but the call waits to learn the result's length. So
    it takes no `out`, and cannot be captured.

    >>> [each.tolist() for each in db.nonzero([[0, 7, 0], [3, 0, 5]])]
    [[0, 1, 1], [1, 0, 2]]
    """
    return dispatch(_MARK, (a,), (), (), None, stream)


def _describe_marks(a: Spec) -> MarkNonzeroProblem:
    if not a.shape:
        raise ValueError("nonzero needs an axis, but a has shape (); add one with a[None]")
    tiles = -(-a.size // TILE)
    bits = packed_spec((tiles, TILE // 32), as_dtype("uint32"), a.device)
    return MarkNonzeroProblem(a, bits, packed_spec((tiles,), INT64, a.device))


def _describe_list(bits: Spec, counts: Spec, shape: Shape, room: int) -> ListNonzeroProblem:
    result = packed_spec((len(shape), room), INT64, bits.device)
    return ListNonzeroProblem(bits, counts, result, shape)


def _coordinates(
    problem: MarkNonzeroProblem, inputs: Sequence[View], results: Sequence[View]
) -> tuple[Tensor, ...]:
    refuse_in_capture("nonzero, which waits to learn its result's length,")
    bits, counts = map(Tensor, results)
    stream = bits.stream
    count = counts[-1].numpy(stream=stream).item() if counts.size else 0
    # The room is part of the plan's key, so it is rounded up to a power of two.
    room = count and min(1 << (count - 1).bit_length(), problem.a.size)
    table = dispatch(_LIST, (bits, counts), (problem.a.shape, room), (), None, stream)
    return tuple(table[:, :count])


_MARK = Operation("nonzero", _describe_marks, {"a": ANY}, finish=_coordinates)
_LIST = Operation("nonzero", _describe_list, {"bits": INDEX, "counts": INDEX})
