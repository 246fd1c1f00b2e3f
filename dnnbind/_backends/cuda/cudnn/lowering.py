"""How a convolution is shown to cuDNN, and the copies around it that make that true."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dnnbind._backends.cuda.jit.elementwise import (
    accumulate_kernel,
    copy_kernel,
    epilogue_kernel,
    fill_kernel,
)
from dnnbind._backends.cuda.jit.launch import Compiler, Launch
from dnnbind._backends.cuda.planning.launch_list import WORKSPACE, Place, aligned, named_places
from dnnbind._core.geometry import Geometry
from dnnbind._core.layout import axis_order
from dnnbind._core.problems.conv import ConvProblem
from dnnbind._core.spec import FULL_ALIGNMENT, Spec, make_spec, packed_spec
from dnnbind.bindings.cudnn._graph import Descriptor, Graph
from dnnbind.bindings.cudnn._handle import Handle

#: Some engines count bytes in 32 bits without saying so; cuDNN gets no tensor that spans more.
LARGEST_TENSOR = 2**31 - 1


@dataclass(frozen=True)
class Form:
    """The choices that make up an arrangement."""

    channels_last: bool
    #: Whether cuDNN also adds the bias and the residual, and applies the ReLU.
    fused: bool = False
    #: Whether cuDNN reads `x` with the gaps that it has.
    pitched: bool = False
    #: Whether `x`, or its gradient, gets a border in memory, so that cuDNN sees no padding.
    padded: bool = False

    def __str__(self) -> str:
        traits = [name for name in ("fused", "pitched", "padded") if getattr(self, name)]
        return " ".join(["NHWC" if self.channels_last else "NCHW", *traits])


class Step(NamedTuple):
    """An elementwise launch before or after cuDNN's, not yet compiled."""

    label: str
    build: Callable[[Compiler], Launch]
    places: tuple[Place, ...]
    #: Those of the call's scalars that it takes.
    scalars: slice = slice(0)


class Arrangement:
    """The tensors that cuDNN gets for a problem in one form, and the steps on either side."""

    def __init__(self, problem: ConvProblem, form: Form) -> None:
        self.problem = problem
        self.form = form
        self.staging_bytes = 0
        self.before: list[Step] = []
        self.after: list[Step] = []
        self.tensors: dict[str, Place] = {}
        self.geometry = even_out(problem)
        self._given = named_places(problem.operands)
        self._result = self._given[problem.direction.target]
        if problem.has_products:
            self._arrange()
        elif problem.result.size:
            self._finish(None)

    def _arrange(self) -> None:
        problem, form, target = self.problem, self.form, self.problem.direction.target
        for name in problem.direction.inputs:
            padded = name == "x" and form.padded
            self.tensors[name] = (
                self._padded_x() if padded else self._input(name, self._given[name])
            )
        if form.fused:
            self._fuse()
        if target == "x" and form.padded:
            self.tensors["x"], sums = self._bordered()
        elif self._fits(problem.result) and not problem.has_beta:
            self.tensors[target] = sums = self._result
        else:
            self.tensors[target] = sums = self._stage(problem.result)
        if problem.has_epilogue and not form.fused:
            self._finish(sums)
        elif sums is not self._result:
            self.after.append(_copy("repack the result", self._result, sums))

    def graph(self, target: Handle | Descriptor) -> Graph:
        """Describe the work between the steps. It takes its pointers in the order of `tensors`."""
        graph, direction = Graph(target, self.problem.x.dtype), self.problem.direction
        specs = {name: self._as_seen(place.spec) for name, place in self.tensors.items()}
        tensors = {name: graph.tensor(spec) for name, spec in specs.items()}
        # This order is the pattern that cuDNN has precompiled engines for.
        chain: list[str] = [name for name in ("residual", "bias") if name in tensors]
        chain += ["relu"] if self.form.fused and self.problem.activation else []

        def output(position: int) -> Descriptor:
            last = position == len(chain)
            return tensors[direction.target] if last else graph.intermediate(specs["y"])

        value = output(0)
        graph.convolve(direction, tensors | {direction.target: value}, _lift(self.geometry))
        for position, name in enumerate(chain, 1):
            previous, value = value, output(position)
            if name == "relu":
                graph.relu(previous, value)
            else:
                graph.add(previous, tensors[name], value)
        return graph

    def _fits(self, spec: Spec) -> bool:
        return spec.alignment == FULL_ALIGNMENT and spec.is_packed(self.form.channels_last)

    def _stage(self, like: Spec, shape: tuple[int, ...] | None = None) -> Place:
        spec = packed_spec(shape or like.shape, like.dtype, like.device, self.form.channels_last)
        place = Place(WORKSPACE, spec, self.staging_bytes)
        self.staging_bytes += aligned(spec.nbytes)
        return place

    def _input(self, name: str, given: Place) -> Place:
        if self._fits(given.spec) or (name == "x" and self.form.pitched):
            return given
        staged = self._stage(given.spec)
        self.before.append(_copy(f"repack {self.problem.label(name)}", staged, given))
        return staged

    def _zeros(self, label: str, place: Place) -> Place:
        self.before.append(Step(label, functools.partial(fill_kernel, dst=place.spec), (place,)))
        return place

    def _bordered(self) -> tuple[Place, Place]:
        """Return room for `x` with its padding, and the part of it that is `x`."""
        x, geometry = self.problem.x, self.geometry
        whole = self._stage(x, (*x.shape[:2], *geometry.padded(x.shape[2:])))
        axes = zip(geometry.padding, whole.spec.strides[2:], strict=True)
        inside, offset = whole.spec.part(x.shape, sum(pad[0] * stride for pad, stride in axes))
        self.geometry = dataclasses.replace(geometry, padding=((0, 0),) * len(x.shape[2:]))
        return whole, Place(whole.slot, inside, whole.offset + offset)

    def _padded_x(self) -> Place:
        whole, inside = self._bordered()
        self._zeros("clear a border", whole)
        self.before.append(_copy("pad x", inside, self._given["x"]))
        return whole

    def _fuse(self) -> None:
        if self.problem.residual:
            self.tensors["residual"] = self._input("residual", self._given["residual"])
        result = self.problem.result
        shape = (1, result.shape[1], *[1] * len(result.shape[2:]))
        if self.problem.bias:
            self.tensors["bias"] = self._input("bias", self._bias(shape))
        else:  # the precompiled engines all take one
            self.tensors["bias"] = self._zeros("make a zero bias", self._stage(result, shape))

    def _bias(self, shape: tuple[int, ...]) -> Place:
        slot, bias, _ = self._given["bias"]
        return Place(slot, bias.along_channels(shape))

    def _finish(self, sums: Place | None) -> None:
        problem, result = self.problem, self._result
        terms = [sums] if sums else []
        if problem.has_beta:
            specs = [term.spec for term in terms]
            build = functools.partial(accumulate_kernel, dst=result.spec, terms=specs)
            self.after.append(Step("add to out", build, (result, result, *terms), slice(1)))
            return
        terms += [self._bias(result.spec.shape)] if problem.bias else []
        terms += [self._given["residual"]] if problem.residual else []
        build = functools.partial(
            epilogue_kernel,
            dst=result.spec,
            terms=[term.spec for term in terms],
            activation=problem.activation,
        )
        self.after.append(Step("epilogue kernel", build, (result, *terms)))

    def _as_seen(self, spec: Spec) -> Spec:
        """Return a spec of at least two spatial axes whose size-1 axes agree with the layout.

        Their strides mean nothing, but cuDNN reads the layout from them.
        """
        shape, strides = list(spec.shape), list(spec.strides)
        if len(shape) == 3:
            shape.insert(2, 1)
            strides.insert(2, 0)
        step = 1
        for axis in reversed(axis_order(len(shape), self.form.channels_last)):
            if shape[axis] == 1:
                strides[axis] = step
            step = strides[axis] * shape[axis]
        return make_spec(tuple(shape), tuple(strides), spec.dtype, spec.device, spec.alignment)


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


def _copy(label: str, dst: Place, src: Place) -> Step:
    return Step(label, functools.partial(copy_kernel, dst=dst.spec, src=src.spec), (dst, src))


def even_out(problem: ConvProblem) -> Geometry:
    """Return the geometry, with equal padding on both sides where that reads the same cells."""
    geometry = problem.geometry
    even = dataclasses.replace(geometry, padding=tuple((p, p) for p, _ in geometry.padding))
    same = even.output_size(problem.x.shape[2:], problem.w.shape[2:]) == problem.y.shape[2:]
    return even if same else geometry


def _lift(geometry: Geometry) -> Geometry:
    """Return a 1-D geometry as that of a single row, which has far more engines."""
    if len(geometry.stride) > 1:
        return geometry
    return dataclasses.replace(
        geometry,
        stride=(1, *geometry.stride),
        padding=((0, 0), *geometry.padding),
        dilation=(1, *geometry.dilation),
    )
