"""Bounding boxes."""

from __future__ import annotations

from collections.abc import Sequence

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, index_type, template
from dnnbind._backends.cuda.ops.sort import add_sort
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import as_dtype, bits_dtype
from dnnbind._core.problems.boxes import DecodeProblem, IouProblem, NmsProblem
from dnnbind._core.spec import packed_spec

_BATCH = 1024
_RIVALS = packed_spec((_BATCH // 32 + 1, _BATCH), as_dtype("uint32"), None)


def decode(launches: LaunchList, problem: DecodeProblem) -> None:
    """Give each box a thread."""
    delta, anchors, result = operand_slices(problem.delta, problem.anchors, problem.result)
    specs = result.spec, delta.spec, anchors.spec.broadcast(delta.spec.shape)
    axes = Axes.of(specs, range(len(delta.spec.shape) - 1))
    _add_per_position(launches, "decode", axes, (result, delta, anchors), scalars="6d")


def iou(launches: LaunchList, problem: IouProblem) -> None:
    """Give each pair a thread."""
    a, b, result = operand_slices(problem.a, problem.b, problem.result)
    rows = a.spec.restrided(result.spec.shape, (a.spec.strides[0], 0))
    columns = b.spec.restrided(result.spec.shape, (0, b.spec.strides[0]))
    axes = Axes.of((result.spec, rows, columns))
    _add_per_position(launches, "iou", axes, (result, a, b), scalars="48x")


def nms(launches: LaunchList, problem: NmsProblem) -> None:
    """Sort by score, then suppress a batch of boxes at a time."""
    inputs = problem.corners, problem.scores, problem.classes
    corners, scores, *classes, kept, count = operand_slices(*inputs, *problem.results)
    launches.clear(count)
    if not scores.spec.size:
        return
    order = launches.scratch(kept.spec)
    add_sort(launches, scores, launches.scratch(scores.spec.packed(None)), order, descending=True)
    labels = classes[0] if classes else scores  # `scores` is a dummy here, and is never read
    name = template(
        "find_rivals", corners.spec.dtype, bits_dtype(labels.spec.dtype) if classes else "void"
    )
    find, keep = (
        launches.compiler("ops/boxes.cu", name),
        launches.compiler("ops/boxes.cu", "keep_unrivalled"),
    )
    slices = corners, labels, order, kept, count, launches.scratch(_RIVALS)
    for first in range(0, scores.spec.size, _BATCH):
        size = min(_BATCH, scores.spec.size - first)
        sizes = first, size, *corners.spec.strides, *labels.spec.strides
        launches.add(KernelLaunch(find, size, sizes, scalars="d"), *slices)
        launches.add(KernelLaunch(keep, 1, sizes, threads=_BATCH, scalars="d"), *slices)


def _add_per_position(
    launches: LaunchList, name: str, axes: Axes, slices: Sequence[BufferSlice], scalars: str
) -> None:
    specs = [piece.spec for piece in slices]
    kernel = launches.compiler(
        "ops/boxes.cu", template(name, specs[0].dtype, index_type(*specs), axes.rank)
    )
    sizes = *(spec.strides[-1] for spec in specs), *axes.fields
    launch = KernelLaunch(kernel, ceil_div(axes.size, THREADS), sizes, scalars=scalars)
    launches.add(launch, *slices)
