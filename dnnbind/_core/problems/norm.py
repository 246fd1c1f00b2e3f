"""Layer, RMS, group and batch norm. They differ only in their axes."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dnnbind._core.arguments import Shape
from dnnbind._core.elementwise.activations import Activation
from dnnbind._core.problems.base import Problem
from dnnbind._core.spec import Spec

# The operands of the shape of `x`. All others have that of the parameters.
_DATA = ("dy", "x", "residual", "result", "total")


@dataclass(frozen=True)
class Norm:
    """``activation((x - mean) / sqrt(variance + eps) * scale + bias)``.

    A *slice* is the elements that share a mean and a variance. A group norm's axis of channels
    counts as two axes here: the groups, and the channels of a group.
    """

    shape: Shape
    #: Those of a slice.
    axes: Shape
    #: Those of the scale and the bias.
    parameter_axes: Shape
    #: Whether the mean is subtracted. Without that, the mean square stands for the variance.
    centered: bool = True
    activation: Activation | None = None

    @property
    def length(self) -> int:
        """The number of elements in a slice."""
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def kept_axes(self) -> Shape:
        return self.other_axes(self.axes)

    @property
    def is_layer_norm(self) -> bool:
        """Whether each element of a slice has parameters of its own, which all slices share."""
        return self.axes == self.parameter_axes

    @property
    def is_batch_norm(self) -> bool:
        """Whether each slice has parameters of its own, so that its sums are their gradients."""
        return self.kept_axes == self.parameter_axes

    def other_axes(self, axes: Shape) -> Shape:
        return tuple(axis for axis in range(len(self.shape)) if axis not in axes)

    def shape_of(self, axes: Shape) -> Shape:
        """Return the shape that has size 1 on all but these axes."""
        return tuple(size if axis in axes else 1 for axis, size in enumerate(self.shape))

    def operands_of(self, problem: Problem) -> dict[str, Spec]:
        """Return a problem's operands with this norm's axes. Those that they lack have size 1."""
        return {
            name: _regrouped(spec, self.shape, 1) if name in _DATA else self._parameter(spec)
            for name, spec in problem.operands.items()
        }

    def _parameter(self, spec: Spec) -> Spec:
        axes = self.parameter_axes
        own = _regrouped(spec, tuple(self.shape[axis] for axis in axes), 0)
        strides = dict(zip(axes, own.strides, strict=True))
        steps = tuple(strides.get(axis, 0) for axis in range(len(self.shape)))
        return own.restrided(self.shape_of(axes), steps)


@dataclass(frozen=True)
class NormProblem(Problem):
    """Its scalar is eps."""

    works_in_place = True

    norm: Norm
    x: Spec
    scale: Spec | None
    bias: Spec | None
    result: Spec


@dataclass(frozen=True)
class BatchNormProblem(NormProblem):
    """A norm that also returns each slice's mean and biased variance: NaN if it is empty."""

    outputs = ("result", "mean", "var")
    works_in_place = False

    mean: Spec
    var: Spec


@dataclass(frozen=True)
class AddNormProblem(NormProblem):
    """The norm of ``x + residual``, which is rounded to the dtype of `x` first."""

    outputs = ("result", "total")
    works_in_place = False

    #: Of the shape and dtype of `x`.
    residual: Spec
    #: The rounded sum, if it is wanted too.
    total: Spec | None

    @property
    def operands(self) -> dict[str, Spec]:
        return dict(sorted(super().operands.items(), key=lambda item: item[0] in self.outputs))


@dataclass(frozen=True)
class NormGradientProblem(Problem):
    """The gradients of `x`, which is the `result`, and of the parameters. Its scalar is eps."""

    norm: Norm
    dy: Spec
    x: Spec
    scale: Spec | None
    bias: Spec | None
    result: Spec
    dscale: Spec | None
    dbias: Spec | None

    @property
    def outputs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("result", "dscale", "dbias") if self.norm.centered else ("result", "dscale")


def _regrouped(spec: Spec, shape: Shape, channels: int) -> Spec:
    """Split the axis of channels in two, if `shape` has one axis more."""
    if len(shape) == len(spec.shape):
        return spec
    between_groups = spec.strides[channels] * shape[channels + 1]
    strides = *spec.strides[:channels], between_groups, *spec.strides[channels:]
    return spec.restrided(shape, strides)
