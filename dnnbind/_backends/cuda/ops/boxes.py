"""Bounding boxes."""

from __future__ import annotations

from collections.abc import Sequence

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import THREADS, Launch, bits, ceil_div, index_type, template
from dnnbind._backends.cuda.ops.sort import add_sort
from dnnbind._backends.cuda.planning.launch_list import Place, Steps, operand_places
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.problems.base import DecodeProblem, IouProblem, NmsProblem
from dnnbind._core.spec import packed_spec

_BATCH = 1024
_RIVALS = packed_spec((_BATCH // 32 + 1, _BATCH), as_dtype("uint32"), None)


def decode(steps: Steps, problem: DecodeProblem) -> None:
    """Give each box a thread."""
    delta, anchors, result = operand_places(problem.delta, problem.anchors, problem.result)
    specs = result.spec, delta.spec, anchors.spec.broadcast(delta.spec.shape)
    axes = Axes.of(specs, range(len(delta.spec.shape) - 1))
    _add_per_position(steps, "decode", axes, (result, delta, anchors))


def iou(steps: Steps, problem: IouProblem) -> None:
    """Give each pair a thread."""
    a, b, result = operand_places(problem.a, problem.b, problem.result)
    rows = a.spec.restrided(result.spec.shape, (a.spec.strides[0], 0))
    columns = b.spec.restrided(result.spec.shape, (0, b.spec.strides[0]))
    _add_per_position(steps, "iou", Axes.of((result.spec, rows, columns)), (result, a, b))


def nms(steps: Steps, problem: NmsProblem) -> None:
    """Sort by score, then settle the boxes a batch at a time."""
    inputs = problem.corners, problem.scores, problem.classes
    corners, scores, *classes, kept, count = operand_places(*inputs, *problem.results)
    steps.clear(count)
    if not scores.spec.size:
        return
    order = steps.scratch(kept.spec)
    add_sort(steps, scores, steps.scratch(scores.spec.packed(None)), order, descending=True)
    labels = classes[0] if classes else scores  # which is then never read
    name = template(
        "find_rivals", corners.spec.dtype, bits(labels.spec.dtype) if classes else "void"
    )
    find, keep = (
        steps.compiler("ops/boxes.cu", name),
        steps.compiler("ops/boxes.cu", "keep_unrivalled"),
    )
    places = corners, labels, order, kept, count, steps.scratch(_RIVALS)
    for first in range(0, scores.spec.size, _BATCH):
        size = min(_BATCH, scores.spec.size - first)
        sizes = first, size, *corners.spec.strides, *labels.spec.strides
        steps.add(Launch(find, size, sizes, numbers="d"), *places, scalars=slice(None))
        steps.add(Launch(keep, 1, sizes, threads=_BATCH, numbers="d"), *places)


def _add_per_position(steps: Steps, name: str, axes: Axes, places: Sequence[Place]) -> None:
    specs = [place.spec for place in places]
    kernel = steps.compiler(
        "ops/boxes.cu", template(name, specs[0].dtype, index_type(*specs), axes.rank)
    )
    sizes = *(spec.strides[-1] for spec in specs), *axes.fields
    launch = Launch(kernel, ceil_div(axes.size, THREADS), sizes, numbers="6d")
    steps.add(launch, *places, scalars=slice(None))
