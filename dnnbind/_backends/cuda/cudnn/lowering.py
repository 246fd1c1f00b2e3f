"""Lowering a convolution to a cuDNN graph, with the repacking and the epilogue around it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dnnbind._backends.cuda.cards import AMPERE
from dnnbind._backends.cuda.planning.launch_list import (
    WORKSPACE,
    BufferSlice,
    LaunchList,
    named_slices,
)
from dnnbind._core.dtypes import FLOAT32, DType, compute_dtype
from dnnbind._core.elementwise.activations import activate
from dnnbind._core.elementwise.expression import Expression, Scalar, apply, inputs_for, total
from dnnbind._core.geometry import Geometry
from dnnbind._core.layout import axis_order
from dnnbind._core.problems.conv import ConvProblem
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, aligned, packed_spec
from dnnbind.bindings.cudnn._backend import Target
from dnnbind.bindings.cudnn._graph.graph import OperationGraph

#: Some engines count bytes in 32 bits without saying so; cuDNN gets no tensor that spans more.
LARGEST_TENSOR = 2**31 - 1


@dataclass(frozen=True)
class LayoutVariant:
    """One way to show a problem's tensors to cuDNN."""

    channels_last: bool
    #: Whether cuDNN also adds the bias and the residual, and applies the ReLU.
    fused: bool = False
    #: Whether cuDNN reads `x` with the gaps that it has.
    pitched: bool = False
    #: Whether `x`, or its gradient, gets a border in memory, so that cuDNN sees no padding.
    padded: bool = False
    #: Whether cuDNN works on float32 copies, as it has no good engine for the problem's own dtype.
    widened: bool = False

    def __str__(self) -> str:
        names = "fused", "pitched", "widened", "padded"
        traits = [name for name in names if getattr(self, name)]
        return " ".join(["NHWC" if self.channels_last else "NCHW", *traits])


class Step(NamedTuple):
    """An elementwise launch before or after cuDNN's, not yet compiled."""

    label: str
    append_to: Callable[[LaunchList], object]


class StagingPlan:
    """The tensors that cuDNN gets for one layout variant, and the steps on either side.

    Tensors that have to be repacked are staged at the start of the workspace.
    """

    def __init__(self, problem: ConvProblem, variant: LayoutVariant) -> None:
        self.problem = problem
        self.variant = variant
        #: That of the tensors which cuDNN multiplies.
        self.dtype = FLOAT32 if variant.widened else problem.x.dtype
        self.staging_bytes = 0
        self.before: list[Step] = []
        self.after: list[Step] = []
        self.tensors: dict[str, BufferSlice] = {}
        self.geometry = even_out(problem)
        self._given = named_slices(problem.operands)
        self._result = self._given[problem.direction.target]
        if problem.has_multiply_adds:
            self._stage_all()
        elif problem.result.size:
            self._finish(None)

    def _stage_all(self) -> None:
        problem, variant, target = self.problem, self.variant, self.problem.direction.target
        for name in problem.direction.inputs:
            padded = name == "x" and variant.padded
            self.tensors[name] = (
                self._padded_x() if padded else self._input(name, self._given[name])
            )
        if variant.fused:
            self._fuse()
        if target == "x" and variant.padded:
            self.tensors["x"], sums = self._bordered()
        elif self._fits(problem.result) and not problem.has_beta:
            self.tensors[target] = sums = self._result
        else:
            self.tensors[target] = sums = self._stage(problem.result)
        if problem.has_epilogue and not variant.fused:
            self._finish(sums)
        elif sums is not self._result:
            self.after.append(copy_step("repack the result", self._result, sums))

    def graph(self, target: Target) -> OperationGraph:
        """Describe the work between the steps. It takes its pointers in the order of `tensors`."""
        direction, layout = self.problem.direction, "NHWC" if self.variant.channels_last else "NCHW"
        graph = OperationGraph(target, compute_dtype(self.problem.x.dtype))
        specs = {name: each.spec for name, each in self.tensors.items()}
        result = specs.pop(direction.target)
        inputs = {
            name: graph.tensor(spec.shape, spec.dtype, layout, spec.strides, name=name)
            for name, spec in specs.items()
        }
        first, second = map(inputs.__getitem__, direction.inputs)
        value = graph._convolve(direction, first, second, result.shape, self.geometry)
        # This order is the pattern that cuDNN has precompiled engines for.
        for addend in filter(None, map(inputs.get, ("residual", "bias"))):
            value = graph.pointwise("ADD", value, addend)
        if self.variant.fused and self.problem.activation:
            value = graph.pointwise("RELU_FWD", value)
        graph.output(value, result.dtype, layout, result.strides)
        return graph

    def _fits(self, spec: Spec) -> bool:
        is_packed = spec.is_packed(self.variant.channels_last)
        return is_packed and spec.alignment == FULL_ALIGNMENT and not self.variant.widened

    def _stage(self, like: Spec, shape: tuple[int, ...] | None = None) -> BufferSlice:
        dtype = self.dtype if self.variant.widened else like.dtype
        spec = packed_spec(shape or like.shape, dtype, like.device, self.variant.channels_last)
        room = BufferSlice(WORKSPACE, spec, self.staging_bytes)
        self.staging_bytes += aligned(spec.nbytes)
        return room

    def _input(self, name: str, given: BufferSlice) -> BufferSlice:
        if self._fits(given.spec) or (name == "x" and self.variant.pitched):
            return given
        staged = self._stage(given.spec)
        self.before.append(copy_step(f"repack {self.problem.label(name)}", staged, given))
        return staged

    def _zeros(self, label: str, room: BufferSlice) -> BufferSlice:
        self.before.append(Step(label, lambda launches: launches.clear(room)))
        return room

    def _bordered(self) -> tuple[BufferSlice, BufferSlice]:
        """Return room for `x` with its padding, and the part of it that is `x`."""
        x, geometry = self.problem.x, self.geometry
        whole = self._stage(x, (*x.shape[:2], *geometry.padded(x.shape[2:])))
        axes = zip(geometry.padding, whole.spec.strides[2:], strict=True)
        inside, offset = whole.spec.part(x.shape, sum(pad[0] * stride for pad, stride in axes))
        self.geometry = dataclasses.replace(geometry, padding=((0, 0),) * len(x.shape[2:]))
        return whole, BufferSlice(whole.slot, inside, whole.offset + offset)

    def _padded_x(self) -> BufferSlice:
        whole, inside = self._bordered()
        self._zeros("clear a border", whole)
        self.before.append(copy_step("pad x", inside, self._given["x"]))
        return whole

    def _fuse(self) -> None:
        result = self.problem.result
        shape = (1, result.shape[1], *[1] * len(result.shape[2:]))
        if self.problem.bias:
            self.tensors["bias"] = self._input("bias", self._bias(shape))
        else:  # the precompiled engines all take one
            self.tensors["bias"] = self._zeros("make a zero bias", self._stage(result, shape))
        if self.problem.residual:
            self.tensors["residual"] = self._input("residual", self._given["residual"])

    def _bias(self, shape: tuple[int, ...]) -> BufferSlice:
        slot, bias, _ = self._given["bias"]
        return BufferSlice(slot, bias.along_channels(shape))

    def _finish(self, sums: BufferSlice | None) -> None:
        problem, result = self.problem, self._result
        terms = [sums] if sums else []
        dtype = compute_dtype(result.spec.dtype)
        if problem.has_beta:
            old, *new = inputs_for(result.spec, *(term.spec for term in terms))
            value = total([apply("multiply", Scalar(0, dtype), old), *new], dtype)
            self.after.append(elementwise_step("add to out", value, [result, *terms], result))
            return
        terms += [self._bias(result.spec.shape)] if problem.bias else []
        terms += [self._given["residual"]] if problem.residual else []
        value = total(inputs_for(*(term.spec for term in terms)), dtype)
        value = activate(problem.activation, value)
        self.after.append(elementwise_step("epilogue kernel", value, terms, result))


def staged_dtype(dtype: DType, sm: int) -> DType:
    """Return the dtype that cuDNN gets. Before Ampere it has no engines for bfloat16."""
    return FLOAT32 if dtype.name == "bfloat16" and sm < AMPERE else dtype


def is_pitched(x: Spec) -> bool:
    """Tell whether `x` is its layout with gaps between rows, as a crop of an image is."""
    if x.alignment < FULL_ALIGNMENT or x.is_packed(x.channels_last) or x.reach[1] > LARGEST_TENSOR:
        return False
    inner, *outer = reversed(axis_order(len(x.shape), x.channels_last))
    if x.shape[inner] > 1 and x.strides[inner] != 1:
        return False
    step = x.shape[inner]
    for axis in (axis for axis in outer if x.shape[axis] > 1):
        if x.strides[axis] < step:
            return False
        step = x.strides[axis] * x.shape[axis]
    return True


def append_steps(launches: LaunchList, steps: Sequence[Step]) -> list[str]:
    """Append the steps' launches, and return their labels."""
    for step in steps:
        step.append_to(launches)
    return [step.label for step in steps]


def copy_step(label: str, dst: BufferSlice, src: BufferSlice) -> Step:
    """Return the step that repacks a tensor."""
    return Step(label, lambda launches: launches.copy(dst, src))


def elementwise_step(
    label: str, expression: Expression, inputs: Sequence[BufferSlice], result: BufferSlice
) -> Step:
    """Return the step that evaluates an expression."""
    return Step(label, lambda launches: launches.elementwise(expression, inputs, result))


def even_out(problem: ConvProblem) -> Geometry:
    """Return the geometry, with equal padding on both sides where that reads the same elements."""
    geometry = problem.geometry
    even = dataclasses.replace(geometry, padding=tuple((p, p) for p, _ in geometry.padding))
    same = even.output_size(problem.x.shape[2:], problem.w.shape[2:]) == problem.y.shape[2:]
    return even if same else geometry
