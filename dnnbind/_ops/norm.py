"""The norms that take their statistics from the data, and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dnnbind._core.arguments import Shape, epsilon, integer, integers
from dnnbind._core.dtypes import accumulator_dtype
from dnnbind._core.elementwise.activations import Activation, as_activation
from dnnbind._core.problems.norm import BatchNormProblem, Norm, NormGradientProblem, NormProblem
from dnnbind._core.spec import Spec, packed_spec
from dnnbind._dispatch.plan import dispatch
from dnnbind._dispatch.schema import BIAS, FLOAT, STATISTIC, Operation
from dnnbind._ops.checks import check_gradient, resolve_axis


def layer_norm(
    x: Any,
    *,
    axis: int | Sequence[int] = -1,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``(x - mean) / sqrt(var + eps) * scale + bias``, with the statistics over `axis`.

    The variance is the biased one, and a large mean costs it no precision. A slice with a NaN or
    an infinity is all NaN. The result is deterministic, and has the dtype and memory order of `x`.
    On a GPU the sum of the squared deviations must fit float32, or float64 for float64.

    Args:
        x: float16, bfloat16, float32 or float64.
        axis: An int or a tuple. ``axis=1`` normalizes each pixel of an image, in either layout.
        scale: Has the shape of those axes, in their order in `x`. It may be float32 for half data.
        bias: Likewise.
        eps: At least 0.
        out: Any writable array, `x` included, to be filled and returned instead of a new `Tensor`.
        stream: Where the work is queued.

    >>> db.layer_norm([[1.0, 3.0], [20.0, 10.0]], eps=0).tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """
    arguments = (integers("axis", axis),)
    return dispatch(_LAYER, (x, scale, bias), arguments, (epsilon(eps),), out, stream)


def rms_norm(
    x: Any,
    *,
    axis: int | Sequence[int] = -1,
    scale: Any = None,
    eps: float = 1e-6,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``x / sqrt(mean(x * x) + eps) * scale``, with the operands of `layer_norm`.

    >>> db.rms_norm([2.0, -2.0], scale=[1.0, 3.0], eps=0).tolist()
    [1.0, -3.0]
    """
    arguments = (integers("axis", axis),)
    return dispatch(_RMS, (x, scale, None), arguments, (epsilon(eps),), out, stream)


def group_norm(
    x: Any,
    groups: int,
    *,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Normalize each group of channels of each sample, by the rules of `layer_norm`.

    `x` is (N, C, ...) in either layout, and `scale` and `bias` are (C,). `groups` divides C;
    ``groups=C`` is instance norm. The `activation` is applied last, in the same pass.

    >>> db.group_norm([[1.0, 3.0, 20.0, 10.0]], 2, eps=0, activation="relu").tolist()
    [[0.0, 1.0, 1.0, 0.0]]
    """
    arguments = integer("groups", groups, 1), _activation(activation)
    return dispatch(_GROUP, (x, scale, bias), arguments, (epsilon(eps),), out, stream)


def batch_norm_training(
    x: Any,
    *,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Normalize each channel over the batch, and return ``(y, mean, var)``. `out` is a triple.

    The arguments are as for `group_norm`. `mean` and the biased `var` are (C,), in float32, or in
    float64 for float64; those of an empty batch are NaN. `batch_norm` takes their running averages.

    >>> y, mean, var = db.batch_norm_training([[1.0], [5.0]], eps=0)
    >>> y.tolist(), mean.tolist(), var.tolist()
    ([[-1.0], [1.0]], [3.0], [4.0])
    """
    arguments = (_activation(activation),)
    return dispatch(_BATCH, (x, scale, bias), arguments, (epsilon(eps),), out, stream)


def layer_norm_backward(
    dy: Any,
    x: Any,
    *,
    axis: int | Sequence[int] = -1,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``(dx, dscale, dbias)`` for `layer_norm`, given its result's gradient.

    The other arguments are those of the forward call, whose statistics are computed again. A
    parameter that is not given has the gradient ``None``, and so has its place in `out`. `dx` has
    the memory order of `dy`, and the others their parameter's dtype. All are deterministic.

    >>> dx, dscale, dbias = db.layer_norm_backward([5.0, 7.0], [1.0, 3.0], scale=[1.0, 1.0], eps=0)
    >>> dx.tolist(), dscale.tolist(), dbias
    ([0.0, 0.0], [-5.0, 7.0], None)
    """
    arguments = (integers("axis", axis),)
    return dispatch(_LAYER_BACKWARD, (dy, x, scale, bias), arguments, (epsilon(eps),), out, stream)


def rms_norm_backward(
    dy: Any,
    x: Any,
    *,
    axis: int | Sequence[int] = -1,
    scale: Any = None,
    eps: float = 1e-6,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``(dx, dscale)`` for `rms_norm`, by the rules of `layer_norm_backward`.

    >>> db.rms_norm_backward([4.0, 0.0], [2.0, 2.0], eps=0)[0].tolist()
    [1.0, -1.0]
    """
    arguments = (integers("axis", axis),)
    return dispatch(_RMS_BACKWARD, (dy, x, scale, None), arguments, (epsilon(eps),), out, stream)


def group_norm_backward(
    dy: Any,
    x: Any,
    groups: int,
    *,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``(dx, dscale, dbias)`` for `group_norm`, by the rules of `layer_norm_backward`.

    `dy` is the gradient after the `activation`.

    >>> db.group_norm_backward([[5.0, 7.0]], [[1.0, 3.0]], 1, bias=[0.0, 0.0])[2].tolist()
    [5.0, 7.0]
    """
    arguments = integer("groups", groups, 1), _activation(activation)
    return dispatch(_GROUP_BACKWARD, (dy, x, scale, bias), arguments, (epsilon(eps),), out, stream)


def batch_norm_training_backward(
    dy: Any,
    x: Any,
    *,
    scale: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    activation: Activation | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Return ``(dx, dscale, dbias)`` for the `y` of `batch_norm_training`, as for a group norm.

    >>> db.batch_norm_training_backward([[5.0], [7.0]], [[1.0], [3.0]], bias=[0.0])[2].tolist()
    [12.0]
    """
    arguments = (_activation(activation),)
    return dispatch(_BATCH_BACKWARD, (dy, x, scale, bias), arguments, (epsilon(eps),), out, stream)


def _activation(activation: Any) -> Activation | None:
    return None if activation is None else as_activation("activation", activation)


# Each of these returns a norm, and the shape of its parameters.
_Geometry = tuple[Norm, Shape]


def _layer(x: Spec, given: Shape, centered: bool = True) -> _Geometry:
    axes = tuple(sorted(resolve_axis(axis, x) for axis in given))
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"axis {given} must name axes of shape {x.shape}, each once")
    return Norm(x.shape, axes, axes, centered), tuple(x.shape[axis] for axis in axes)


def _rms(x: Spec, given: Shape) -> _Geometry:
    return _layer(x, given, centered=False)


def _group(x: Spec, groups: int, activation: Activation | None) -> _Geometry:
    if (channels := _channels(x)) % groups:
        raise ValueError(f"x has {channels} channels, which do not divide into groups={groups}")
    shape = (x.shape[0], groups, channels // groups, *x.shape[2:])
    return Norm(shape, tuple(range(2, len(shape))), (1, 2), activation=activation), (channels,)


def _batch(x: Spec, activation: Activation | None) -> _Geometry:
    axes = (0, *range(2, len(x.shape)))
    return Norm(x.shape, axes, (1,), activation=activation), (_channels(x),)


def _channels(x: Spec) -> int:
    if len(x.shape) < 2:
        raise ValueError(f"x must be (N, C, ...), not of shape {x.shape}")
    return x.shape[1]


def _schemas(name: str, geometry: Callable[..., _Geometry]) -> tuple[Operation, Operation]:
    """Return the schemas of a norm and of its gradient."""

    def checked(x: Spec, scale: Spec | None, bias: Spec | None, arguments: Any) -> Norm:
        norm, shape = geometry(x, *arguments)
        for role, parameter in (("scale", scale), ("bias", bias)):
            if parameter and parameter.shape != shape:
                axes = f"the axes {norm.axes}" if norm.is_layer_norm else "the channels, axis 1,"
                raise ValueError(
                    f"{role} has shape {parameter.shape}, but must have {shape}: "
                    f"that of {axes} of x {x.shape}"
                )
        return norm

    def describe(x: Spec, scale: Spec | None, bias: Spec | None, *arguments: Any) -> NormProblem:
        fields = checked(x, scale, bias, arguments), x, scale, bias, x.packed(x.device)
        if geometry is not _batch:
            return NormProblem(*fields)
        statistic = packed_spec(x.shape[1:2], accumulator_dtype(x.dtype), x.device)
        return BatchNormProblem(*fields, statistic, statistic)

    def describe_gradient(
        dy: Spec, x: Spec, scale: Spec | None, bias: Spec | None, *arguments: Any
    ) -> NormGradientProblem:
        norm = checked(x, scale, bias, arguments)
        check_gradient(dy, x.shape, "x has")
        dscale, dbias = (each and each.packed(each.device) for each in (scale, bias))
        return NormGradientProblem(norm, dy, x, scale, bias, dy.packed(dy.device), dscale, dbias)

    operands = {"x": FLOAT, "scale": STATISTIC, "bias": BIAS}
    shared = ("scale", "bias"), {"eps": float}
    return (
        Operation(name, describe, operands, *shared),
        Operation(f"{name}_backward", describe_gradient, {"dy": FLOAT} | operands, *shared),
    )


_LAYER, _LAYER_BACKWARD = _schemas("layer_norm", _layer)
_RMS, _RMS_BACKWARD = _schemas("rms_norm", _rms)
_GROUP, _GROUP_BACKWARD = _schemas("group_norm", _group)
_BATCH, _BATCH_BACKWARD = _schemas("batch_norm_training", _batch)
