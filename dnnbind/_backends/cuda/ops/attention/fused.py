"""Showing an attention to cuDNN's fused engines: what they take, and the staging of the rest.

The engines multiply a mask by log2(e). That overflows for the lowest float32, which many models use
for "hidden"; and for any huge value but a power of two, its rounding error is huge too. So every
finite mask value below ``-_SATURATED`` is staged as `_MASK_FLOOR`, a power of two that absorbs any
score. A row that sees nothing higher then averages its values, as it does elsewhere. Its `stats`
cannot hold the number of those keys, so for the gradient its `dy` is divided by that number.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from dnnbind._backends.cuda.cards import AMPERE
from dnnbind._backends.cuda.cudnn.graphs import StagedGraph
from dnnbind._backends.cuda.cudnn.lowering import Step, copy_step, elementwise_step
from dnnbind._backends.cuda.jit.indexing import divider
from dnnbind._backends.cuda.jit.launch import THREADS, KernelLaunch, ceil_div, template
from dnnbind._backends.cuda.ops.attention.direct import KERNELS, bits_of, has_aligned_rows
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, named_slices
from dnnbind._core.dtypes import BOOL, FLOAT32, bits_dtype, is_half
from dnnbind._core.elementwise.expression import Constant, Expression, apply, inputs_for
from dnnbind._core.problems.attention import AnyAttention, AttentionProblem
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, packed_spec
from dnnbind.bindings.cudnn._backend import Target
from dnnbind.bindings.cudnn._graph.graph import OperationGraph

# From this magnitude on, rounding to float32 drops the logarithm from a log-sum-exp.
_SATURATED, _MASK_FLOOR = 2.0**24, -(2.0**100)
_HOPPER = 90
# The half values in 16 bytes.
_UNIT = 8
_MAX_GRADIENT_DEPTH, _MAX_GRADIENT_DEPTH_ON_HOPPER = 128, 256
# The batch and the heads are axes of a grid.
_MAX_GRID = 65535
# The engines scale after they take a row's maximum, and after they mask with -inf.
_SCALES = 2.0**-60, 2.0**60


def objection(problem: AnyAttention, sm: int) -> str | None:
    """Return why cuDNN must not get a problem, as far as that is known without loading it."""
    q, k, v = problem.q, problem.k, problem.v
    depths = q.shape[3], v.shape[3]
    if not is_half(q.dtype):
        return "its attention takes float16 and bfloat16"
    if sm < AMPERE:
        return "its attention needs an Ampere or later GPU"
    if not (q.size and v.size) or k.shape[2] == 1:
        return "it takes no empty array, and no single key"
    if any(depth % _UNIT for depth in depths):
        return f"it takes head sizes that are multiples of {_UNIT}"
    if max(q.shape[:2]) > _MAX_GRID:
        return f"it takes up to {_MAX_GRID:,} batch items and heads"
    if k.shape[1] != v.shape[1]:
        return "no engine has been tested with k and v of different numbers of heads"
    if problem.mask:
        mask = problem.mask.broadcast(problem.scores_shape)
        if q.shape[2] > 1 and mask.strides[2] and not mask.strides[3]:
            return "it needs a mask written out along the keys, which takes quadratic memory"
    if not _SCALES[0] <= problem.scale <= _SCALES[1]:
        return "it takes a scale that is positive, and far from the limits of float32"
    if not isinstance(problem, AttentionProblem):
        is_wider = sm == _HOPPER and depths[0] == depths[1]
        most = _MAX_GRADIENT_DEPTH_ON_HOPPER if is_wider else _MAX_GRADIENT_DEPTH
        if max(depths) > most:
            return f"for such a gradient it takes head sizes up to {most}"
    return None


class StagedAttention(StagedGraph):
    """The tensors that cuDNN gets, and the steps on either side."""

    problem: AnyAttention

    def __init__(self, problem: AnyAttention) -> None:
        super().__init__(problem)
        given = named_slices(problem.operands)
        staged = {"mask": self._mask(given["mask"])} if problem.mask else {}
        if problem.mask and can_saturate(problem.mask) and "dy" in given:
            staged |= self._share_saturated_rows(given["dy"], given["stats"], staged["mask"])
        self.tensors = {name: staged.get(name) or self._fit(name, given[name]) for name in given}

    def graph(self, target: Target) -> OperationGraph:
        problem, graph = self.problem, OperationGraph(target)
        specs = {name: each.spec for name, each in self.tensors.items()}
        inputs = {
            name: graph.tensor(spec.shape, spec.dtype, strides=spec.strides, name=name)
            for name, spec in specs.items()
            if name not in problem.outputs
        }
        keywords: dict[str, Any] = {"scale": problem.scale, "causal": problem.causal, **inputs}
        if isinstance(problem, AttentionProblem):
            values = graph.attention(**keywords, return_stats=True)
        else:
            values = graph.attention_backward(**keywords)
        for name, value in zip(problem.outputs, values, strict=False):
            graph.output(value, strides=specs[name].strides, name=name)
        return graph

    def _fit(self, name: str, given: BufferSlice) -> BufferSlice:
        """Return an operand as it lies if cuDNN takes that, or else a row-major stand-in."""
        spec = given.spec
        packed = packed_spec(spec.shape, spec.dtype, spec.device)
        if spec.alignment == FULL_ALIGNMENT and spec.is_packed(False):
            return given.seen_as(packed)
        if name not in ("stats", "mask") and _fits_cudnn(spec):
            return given.seen_as(_with_plain_strides(spec))
        room = self.stage(packed)
        if name in self.problem.outputs:
            self.after.append(copy_step(f"repack {name}", given, room))
        else:
            self.before.append(copy_step(f"repack {name}", room, given))
        return room

    def _mask(self, given: BufferSlice) -> BufferSlice:
        """Return row-major values to add, with a whole row of keys. Other axes stay broadcast."""
        whole = given.spec.broadcast(self.problem.scores_shape)
        outer = (whole.shape[axis] if whole.strides[axis] else 1 for axis in range(3))
        spec = whole.restrided((*outer, whole.shape[3]), whole.strides)
        given, (value,) = given.seen_as(spec), inputs_for(spec)
        if spec.dtype == BOOL:
            room = self.stage(packed_spec(spec.shape, self.problem.q.dtype, spec.device))
            bits = bits_dtype(room.spec.dtype)  # a constant cannot be infinite
            hidden = Constant(np.array(-np.inf, room.spec.dtype).view(bits).item(), bits)
            added = apply("where", value, Constant(0, bits), hidden)
            target = room.seen_as(room.spec.viewed_as(bits))
            self.before.append(elementwise_step("convert mask", added, [given], target))
        elif can_saturate(spec):
            room = self.stage(packed_spec(spec.shape, spec.dtype, spec.device))
            self.before.append(elementwise_step("clamp mask", _floored(value), [given], room))
        else:
            room = self._fit("mask", given)
        return room

    def _share_saturated_rows(
        self, dy: BufferSlice, stats: BufferSlice, mask: BufferSlice
    ) -> dict[str, BufferSlice]:
        """Return the `dy` and `stats` that give the right gradients for saturated rows too."""
        problem, rows = self.problem, stats.spec.size
        _, heads, queries, keys = problem.scores_shape
        per_row = packed_spec(stats.spec.shape, FLOAT32, None)
        new_stats, shares = self.stage(per_row), self.stage(per_row)
        fields = bits_of(_SATURATED), bits_of(_MASK_FLOOR), problem.causal, keys, rows
        counts = queries, divider(queries), heads, divider(heads)
        mask_strides = mask.spec.broadcast(problem.scores_shape).strides
        sizes = *fields, *counts, *stats.spec.strides[:3], *mask_strides[:3]

        def append_to(launches: LaunchList) -> None:
            kernel = launches.compiler(KERNELS, template("share_saturated_rows", mask.spec.dtype))
            launch = KernelLaunch(kernel, ceil_div(rows, THREADS), sizes)
            launches.add(launch, stats, mask, new_stats, shares)

        new_dy = self.stage(packed_spec(dy.spec.shape, dy.spec.dtype, None))
        product = apply("multiply", *inputs_for(dy.spec, shares.spec))
        self.before.append(Step("find saturated rows", append_to))
        self.before.append(elementwise_step("scale dy", product, [dy, shares], new_dy))
        return {"dy": new_dy, "stats": new_stats}


def can_saturate(mask: Spec) -> bool:
    """Tell whether a mask's dtype has finite values below ``-_SATURATED``."""
    return mask.dtype.name in ("bfloat16", "float32")


def _floored(added: Expression) -> Expression:
    """Keep -inf, NaN and moderate values."""
    lowest, saturated, floor = (
        Constant(each, FLOAT32) for each in (float(np.finfo(FLOAT32).min), -_SATURATED, _MASK_FLOOR)
    )
    finite = apply("where", apply("less", added, saturated), floor, added)
    return apply("where", apply("less", added, lowest), added, finite)


def _fits_cudnn(spec: Spec) -> bool:
    """Tell whether rows are contiguous and aligned, and lie apart in ascending order."""
    return has_aligned_rows(spec, _UNIT) and spec.reach[0] == 0 and not spec.overlaps_itself


def _with_plain_strides(spec: Spec) -> Spec:
    """Give axes of size 1, whose strides mean nothing, those of a packed array."""
    axes = zip(spec.shape, spec.strides, spec.packed(None).strides, strict=True)
    return spec.restrided(spec.shape, tuple(own if n > 1 else packed for n, own, packed in axes))
