"""The norms and their gradients: in one pass where a slice fits in registers, and else in two."""

from __future__ import annotations

from collections.abc import Mapping

from dnnbind._backends.cuda.ops.norm import resident
from dnnbind._backends.cuda.ops.norm.moments import (
    Coefficients,
    add_coefficients,
    add_moments,
    add_parameter_gradients,
)
from dnnbind._backends.cuda.planning.launch_list import BufferSlice, LaunchList, named_slices
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import FLOAT32, compute_dtype
from dnnbind._core.elementwise.activations import activate_for, activation_gradient
from dnnbind._core.elementwise.expression import Constant, Expression, Input, apply
from dnnbind._core.problems.norm import Norm, NormGradientProblem, NormProblem

_Given = Mapping[str, BufferSlice]


class _Inputs(list[BufferSlice]):
    """The inputs of a launch, collected as its expression is written."""

    def read(self, piece: BufferSlice) -> Expression:
        if piece not in self:
            self.append(piece)
        return Input(self.index(piece), compute_dtype(piece.spec.dtype))

    def deviation(self, x: BufferSlice, planes: Coefficients) -> Expression:
        return apply("subtract", self.read(x), self.read(planes.center))

    def normalized(self, x: BufferSlice, planes: Coefficients) -> Expression:
        """Return `x` normalized, and with whatever parameters the coefficients include."""
        scaled = apply("multiply", self.deviation(x, planes), self.read(planes.gain))
        return apply("add", scaled, self.read(planes.offset))

    def with_parameter(self, row: str, value: Expression, piece: BufferSlice | None) -> Expression:
        return apply(row, value, self.read(piece)) if piece else value


def norm(launches: LaunchList, problem: NormProblem) -> None:
    """Append a norm's forward pass."""
    norm, given = problem.norm, named_slices(problem.norm.operands_of(problem))
    if not problem.x.size:  # only a batch norm gets here
        nan = apply("divide", Constant(0, FLOAT32), Constant(0, FLOAT32))
        for name in ("mean", "var"):
            launches.elementwise(nan, [], given[name])
        return
    if "residual" in given:
        if resident.add_norm(launches, norm, given):
            return
        given = _add_residual(launches, given)
    if not resident.add_norm(launches, norm, given):
        planes, inputs = _add_statistics(launches, norm, given), _Inputs()
        y = inputs.normalized(given["x"], planes)
        if norm.is_layer_norm:
            y = inputs.with_parameter("multiply", y, given.get("scale"))
            y = inputs.with_parameter("add", y, given.get("bias"))
        launches.elementwise(
            activate_for(problem.result.dtype, norm.activation, y), inputs, given["result"]
        )


def norm_gradient(launches: LaunchList, problem: NormGradientProblem) -> None:
    """Append a norm's gradients."""
    norm, given = problem.norm, named_slices(problem.norm.operands_of(problem))
    if not problem.x.size:
        for name in sorted(given.keys() & {"dscale", "dbias"}):
            launches.clear(given[name])
        return
    if norm.is_layer_norm and resident.add_layer_gradient(launches, norm, given):
        return
    if norm.is_batch_norm and resident.add_batch_gradient(launches, norm, given):
        return
    _add_gradient_passes(launches, norm, given)


def _add_residual(launches: LaunchList, given: _Given) -> dict[str, BufferSlice]:
    """Append the sum of `x` and the residual, and return the operands of the norm that is left."""
    left, inputs = dict(given), _Inputs()
    value = apply("add", inputs.read(left["x"]), inputs.read(left.pop("residual")))
    room = given["x"].spec.packed(None)
    left["x"] = left.pop("total") if "total" in left else launches.scratch(room)
    launches.elementwise(value, inputs, left["x"])
    return left


def _add_statistics(launches: LaunchList, norm: Norm, given: _Given) -> Coefficients:
    inputs = _Inputs()
    x = inputs.read(given["x"])
    moments = add_moments(launches, norm, _cell_axes(norm), inputs, x, centered=norm.centered)
    results = given.get("mean"), given.get("var")
    return add_coefficients(launches, norm, moments, *_per_cell(norm, given), results)


def _add_gradient_passes(launches: LaunchList, norm: Norm, given: _Given) -> None:
    # An activation's slope depends on the statistics, so then those take a pass of their own.
    forward = _add_statistics(launches, norm, given) if norm.activation else None

    def gradient(inputs: _Inputs) -> Expression:
        """Return the gradient at the result of the coefficients."""
        dy = inputs.read(given["dy"])
        if forward:
            return activation_gradient(norm.activation, dy, inputs.normalized(given["x"], forward))
        scale = given.get("scale") if norm.is_layer_norm else None
        return inputs.with_parameter("multiply", dy, scale)

    inputs = _Inputs()
    terms = inputs.read(given["x"]), gradient(inputs)
    moments = add_moments(launches, norm, _cell_axes(norm), inputs, *terms, centered=norm.centered)
    results = (given.get("dbias"), given.get("dscale")) if norm.is_batch_norm else (None, None)
    planes = add_coefficients(launches, norm, moments, *_per_cell(norm, given), results)

    inputs = _Inputs()
    along_x = apply("multiply", inputs.deviation(given["x"], planes), inputs.read(planes.slope))
    scaled = apply("multiply", gradient(inputs), inputs.read((forward or planes).gain))
    dx = apply("add", scaled, apply("add", along_x, inputs.read(planes.base)))
    launches.elementwise(dx, inputs, given["result"])

    if norm.is_batch_norm or not given.keys() & {"dscale", "dbias"}:
        return
    if norm.is_layer_norm:
        inputs = _Inputs([given["x"], given["dy"]])
        terms = inputs.normalized(given["x"], planes), inputs.read(given["dy"])
        moments = add_moments(launches, norm, norm.axes, inputs, *terms, centered=False)
    add_parameter_gradients(launches, norm, given, moments)


def _cell_axes(norm: Norm) -> Shape:
    if norm.is_layer_norm:
        return norm.kept_axes
    return tuple(sorted({*norm.kept_axes, *norm.parameter_axes}))


def _per_cell(norm: Norm, given: _Given) -> tuple[BufferSlice | None, BufferSlice | None]:
    """Return the scale and the bias, if the coefficients can include them."""
    return (None, None) if norm.is_layer_norm else (given.get("scale"), given.get("bias"))
