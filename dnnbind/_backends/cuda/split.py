"""Cutting a convolution that is too large for cuDNN: by batch, then along its longest axis."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from dnnbind._backends.cuda.arrangement import LARGEST_TENSOR
from dnnbind._core.conv import ConvProblem
from dnnbind._core.spec import Spec
from dnnbind.errors import NotSupportedError

#: Where a piece starts in each of the whole problem's operands, in bytes.
Offsets = tuple[int, ...]


def split(problem: ConvProblem) -> Iterator[tuple[ConvProblem, Offsets]]:
    """Yield pieces that together write each element of the result once."""
    box = tuple(slice(0, n) for n in (problem.result.shape[0], *problem.result.shape[2:]))
    if _fits(problem):
        yield problem, (0,) * len(problem.operands)
    else:
        yield from _halves(problem, box)


def _fits(problem: ConvProblem) -> bool:
    x = problem.x
    padded = math.prod((*x.shape[:2], *problem.geometry.padded(x.shape[2:]))) * x.dtype.itemsize
    largest = max(padded, problem.w.nbytes, problem.result.nbytes)
    return largest <= LARGEST_TENSOR or not (x.size and problem.result.size)


def _halves(problem: ConvProblem, box: tuple[slice, ...]) -> Iterator[tuple[ConvProblem, Offsets]]:
    sizes = [cut.stop - cut.start for cut in box]
    if max(sizes) == 1 or problem.w.nbytes > LARGEST_TENSOR:
        raise NotSupportedError(
            f"cuDNN takes 2 GiB a tensor; the filter {problem.w}, or its dilated window, is more"
        )
    axis = 0 if sizes[0] > 1 else sizes.index(max(sizes))
    middle = box[axis].start + sizes[axis] // 2
    for half in (slice(box[axis].start, middle), slice(middle, box[axis].stop)):
        smaller = (*box[:axis], half, *box[axis + 1 :])
        piece, offsets = _piece(problem, smaller)
        if _fits(piece):
            yield piece, offsets
        else:
            yield from _halves(problem, smaller)


def _piece(problem: ConvProblem, box: tuple[slice, ...]) -> tuple[ConvProblem, Offsets]:
    inputs, geometry = problem.geometry.crop(box[1:], problem.x.shape[2:], problem.w.shape[2:])
    cuts = {"x": (box[0], *inputs), "residual": box, "result": box}
    parts = {
        name: _part(spec, cuts[name]) if name in cuts else (spec, 0)
        for name, spec in problem.operands.items()
    }
    specs, offsets = zip(*parts.values(), strict=True)
    piece = dataclasses.replace(problem, geometry=geometry, **dict(zip(parts, specs, strict=True)))
    return piece, offsets


def _part(spec: Spec, box: tuple[slice, ...]) -> tuple[Spec, int]:
    cuts = (box[0], slice(0, spec.shape[1]), *box[1:])
    start = sum(cut.start * stride for cut, stride in zip(cuts, spec.strides, strict=True))
    return spec.part(tuple(cut.stop - cut.start for cut in cuts), start)
