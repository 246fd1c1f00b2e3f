"""How a convolution is shown to cuDNN, and the copies around it that make that true."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from dnnbind._backends.cuda.elementwise import copy_kernel, epilogue_kernel, fill_kernel
from dnnbind._backends.cuda.launch import Compiler, Launch
from dnnbind._backends.cuda.steps import Place, aligned
from dnnbind._core.conv import ConvProblem, Geometry
from dnnbind._core.layout import axis_order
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
    #: Whether `x` is copied into a border of zeros, so that cuDNN sees no padding.
    padded: bool = False

    def __str__(self) -> str:
        traits = [name for name in ("fused", "pitched", "padded") if getattr(self, name)]
        return " ".join(["NHWC" if self.channels_last else "NCHW", *traits])


class Step(NamedTuple):
    """An elementwise launch before or after cuDNN's, not yet compiled."""

    label: str
    build: Callable[[Compiler], Launch]
    places: tuple[Place, ...]


class Arrangement:
    """The tensors that cuDNN gets for a problem in one form, and the steps on either side."""

    def __init__(self, problem: ConvProblem, form: Form) -> None:
        self.problem = problem
        self.form = form
        self.staging_bytes = 0
        self.before: list[Step] = []
        self.after: list[Step] = []
        self.tensors: dict[str, Place] = {}
        self.geometry = _even_out(problem)
        self._given = {
            name: Place(slot, spec) for slot, (name, spec) in enumerate(problem.operands.items())
        }
        if not problem.result.size:
            return
        if not problem.x.size:  # every sum is empty or all padding
            self._finish(None)
            return
        self.tensors["x"] = self._padded_x() if form.padded else self._input("x", self._given["x"])
        self.tensors["w"] = self._input("w", self._given["w"])
        if form.fused:
            self._fuse()
        result = self._given["result"]
        direct = self._fits(result.spec)
        self.tensors["result"] = result if direct else self._stage(result.spec)
        if not direct or (problem.has_epilogue and not form.fused):
            self._finish(self.tensors["result"])

    def graph(self, target: Handle | Descriptor) -> Graph:
        """Describe the work between the steps. It takes its pointers in the order of `tensors`."""
        graph = Graph(target, self.problem.x.dtype)
        specs = {name: self._as_seen(place.spec) for name, place in self.tensors.items()}
        tensors = {name: graph.tensor(spec) for name, spec in specs.items()}
        # This order is the pattern that cuDNN has precompiled engines for.
        chain: list[str] = [name for name in ("residual", "bias") if name in tensors]
        chain += ["relu"] if self.form.fused and self.problem.activation else []

        def output(position: int) -> Descriptor:
            last = position == len(chain)
            return tensors["result"] if last else graph.intermediate(specs["result"])

        value = output(0)
        graph.convolve(tensors["x"], tensors["w"], value, _lift(self.geometry))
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
        place = Place(len(self._given), spec, self.staging_bytes)
        self.staging_bytes += aligned(spec.nbytes)
        return place

    def _input(self, name: str, given: Place) -> Place:
        if self._fits(given.spec) or (name == "x" and self.form.pitched):
            return given
        staged = self._stage(given.spec)
        self.before.append(_copy(f"repack {name}", staged, given))
        return staged

    def _zeros(self, label: str, like: Spec, shape: tuple[int, ...]) -> Place:
        place = self._stage(like, shape)
        self.before.append(Step(label, functools.partial(fill_kernel, dst=place.spec), (place,)))
        return place

    def _padded_x(self) -> Place:
        x, geometry = self._given["x"], self.geometry
        shape = x.spec.shape
        padded = self._zeros("clear a border", x.spec, (*shape[:2], *geometry.padded(shape[2:])))
        axes = zip(geometry.padding, padded.spec.strides[2:], strict=True)
        inside, offset = padded.spec.part(shape, sum(pad[0] * stride for pad, stride in axes))
        self.before.append(_copy("pad x", Place(padded.slot, inside, padded.offset + offset), x))
        self.geometry = dataclasses.replace(geometry, padding=((0, 0),) * len(shape[2:]))
        return padded

    def _fuse(self) -> None:
        if self.problem.residual:
            self.tensors["residual"] = self._input("residual", self._given["residual"])
        result = self.problem.result
        shape = (1, result.shape[1], *[1] * len(result.shape[2:]))
        if self.problem.bias:
            self.tensors["bias"] = self._input("bias", self._bias(shape))
        else:  # the precompiled engines all take one
            self.tensors["bias"] = self._zeros("make a zero bias", result, shape)

    def _bias(self, shape: tuple[int, ...]) -> Place:
        slot, bias, _ = self._given["bias"]
        strides = (0, bias.strides[0], *[0] * len(shape[2:]))
        return Place(slot, make_spec(shape, strides, bias.dtype, bias.device, bias.alignment))

    def _finish(self, sums: Place | None) -> None:
        problem, result = self.problem, self._given["result"]
        if sums and (self.form.fused or not problem.has_epilogue):
            self.after.append(_copy("repack the result", result, sums))
            return
        terms = [sums] if sums else []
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


def _even_out(problem: ConvProblem) -> Geometry:
    """Return the geometry, with equal padding on both sides where that reads the same cells."""
    geometry = problem.geometry
    even = dataclasses.replace(geometry, padding=tuple((p, p) for p, _ in geometry.padding))
    same = even.output_size(problem.x.shape[2:], problem.w.shape[2:]) == problem.result.shape[2:]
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
