"""Cross-entropy, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from dnnbind._backends.cuda.jit.indexing import Axes
from dnnbind._backends.cuda.jit.launch import (
    WARP,
    KernelLaunch,
    ceil_div,
    index_type,
    power_of_two,
    template,
)
from dnnbind._backends.cuda.jit.thread_groups import ThreadGroups, form_thread_groups
from dnnbind._backends.cuda.ops.reduce import add_reduction
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, operand_slices
from dnnbind._core.dtypes import accumulator_dtype
from dnnbind._core.problems.cross_entropy import CrossEntropyProblem
from dnnbind._core.spec import Spec

# Fewer threads leave much of a large GPU idle, which past a few rounds of loads costs more than a
# reduction's launches. They are constants so that the summation order is the same on all GPUs.
_ENOUGH_THREADS, _FEW_ROUNDS = 1 << 17, 4
# A thread that takes this many rounds spends little of its time on combining the group's totals.
_AMORTIZING_ROUNDS = 8


def cross_entropy(launches: LaunchList, problem: CrossEntropyProblem) -> None:
    """Give each label a thread group; but leave the totals of a few long slices to a reduction."""
    *dy, logits, labels, result = operand_slices(
        problem.dy, problem.logits, problem.labels, problem.result
    )
    is_gradient = bool(dy)
    dlogits, per_label = (result, dy[0]) if is_gradient else (logits, result)
    labels, per_label = _with_class_axis(labels), _with_class_axis(per_label)
    totals = logits.spec.packed(None, accumulator_dtype(logits.spec.dtype), labels.spec.shape)
    specs = logits.spec, dlogits.spec, labels.spec, per_label.spec, totals
    kept, sliced = Axes.of(specs, set(range(len(totals.shape))) - {1}), Axes.of(specs[:2], {1})
    groups = _thread_groups(kept, sliced, specs[:2], is_gradient)

    method, parts, peaks, norms = _method(groups), 1, logits, logits
    if method == "SPLIT":
        parts = groups.rounds if is_gradient else 1
        peaks, norms = launches.scratch(totals), launches.scratch(totals)
        add_reduction(launches, ("SoftmaxTotal", not is_gradient), logits, (peaks, norms), (1,))
    types = logits.spec.dtype, labels.spec.dtype, index_type(*specs)
    name = template("cross_entropy", is_gradient, method, *types, groups.name, kept.rank)
    sizes = (
        sliced.size,
        parts,
        groups.sliced.size,
        *groups.sliced.inner_strides,
        *kept.inner_strides,
        *groups.kept.fields,
    )
    kernel = launches.compiler("ops/cross_entropy.cu", name)
    launch = KernelLaunch(kernel, groups.blocks * parts, sizes, groups.threads, scalars="q")
    launches.add(launch, logits, dlogits, labels, per_label, peaks, norms)


def _thread_groups(
    kept: Axes, sliced: Axes, specs: Sequence[Spec], is_gradient: bool
) -> ThreadGroups:
    """Return softmax's groups for a gradient of rows, so that a row that fits is read once.

    All others are a reduction's, made smaller where there are many slices. Combining totals through
    shared memory would otherwise make a few classes in NCHW compute-bound.
    """
    groups = form_thread_groups(kept, sliced, specs, held=0)
    if groups.reading == "STAGED":
        return groups
    if is_gradient and groups.reading == "ALONG":
        held = form_thread_groups(kept, sliced, specs, held=1)
        if held.rounds == 1:
            return held
    needed = max(
        WARP if groups.reading == "ALONG" else 1,
        ceil_div(2 * _ENOUGH_THREADS, groups.kept.size),
        ceil_div(groups.sliced.size, groups.items * _AMORTIZING_ROUNDS),
    )
    return groups._replace(size=min(groups.size, power_of_two(needed)))


def _method(groups: ThreadGroups) -> str:
    """Return a `Method` of cross_entropy.cu."""
    if groups.rounds > _FEW_ROUNDS and groups.blocks * groups.threads < _ENOUGH_THREADS:
        return "SPLIT"
    return "STREAMED" if groups.rounds > 1 else "HELD"


def _with_class_axis(piece: BufferSlice) -> BufferSlice:
    """View (N, ...) as (N, 1, ...)."""
    (size, *sizes), (stride, *strides) = piece.spec.shape, piece.spec.strides
    return piece.seen_as(piece.spec.restrided((size, 1, *sizes), (stride, 0, *strides)))
