"""The norms and their gradients. Sums are taken in float64."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dnnbind._backends.cpu.elementwise import activated, evaluate
from dnnbind._core.arguments import Shape
from dnnbind._core.dtypes import FLOAT64, Array, convert, widen
from dnnbind._core.elementwise.activations import activation_gradient
from dnnbind._core.elementwise.expression import Input
from dnnbind._core.problems.base import Scalars
from dnnbind._core.problems.norm import Norm, NormGradientProblem, NormProblem
from dnnbind._core.view import View


def norm(problem: NormProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Add any residual, normalize, and store a batch's statistics."""
    arrays = _arrays(problem, views)
    x = arrays["x"]
    if "residual" in arrays:
        x = convert(widen(x) + widen(arrays["residual"]), x.dtype)
    normalized, mean, variance = _normalized(problem.norm, x, scalars[0])
    y = activated(problem.norm.activation, _affine(normalized, arrays))
    _store(arrays, result=y, total=x, mean=mean, var=variance)


def norm_gradient(problem: NormGradientProblem, views: Sequence[View], scalars: Scalars) -> None:
    """Remove from the scaled `dy` its mean, and its projection on the normalized `x`."""
    arrays, norm = _arrays(problem, views), problem.norm
    normalized, _, variance = _normalized(norm, arrays["x"], scalars[0])
    dy = widen(arrays["dy"])
    if norm.activation:
        gradient = activation_gradient(norm.activation, Input(0, dy.dtype), Input(1, dy.dtype))
        dy = evaluate(gradient, [dy, _affine(normalized, arrays)])
    shared = norm.other_axes(norm.parameter_axes)
    dscale, dbias = _total(dy * normalized, shared), _total(dy, shared)
    scaled = dy * widen(arrays["scale"]) if problem.scale else dy
    dx = scaled - normalized * _mean(scaled * normalized, norm).astype(dy.dtype)
    if norm.centered:
        dx -= _mean(scaled, norm)
    dx /= np.sqrt(variance + scalars[0])
    _store(arrays, result=dx, dscale=dscale, dbias=dbias)


def _arrays(problem: NormProblem | NormGradientProblem, views: Sequence[View]) -> dict[str, Array]:
    specs = problem.norm.operands_of(problem).items()
    return {name: view.seen_as(s).numpy() for (name, s), view in zip(specs, views, strict=True)}


def _normalized(norm: Norm, x: Array, eps: float) -> tuple[Array, Array, Array]:
    """Return ``(x - mean) / sqrt(variance + eps)`` as a new array, the mean and the variance."""
    x = widen(x)
    mean = _mean(x, norm) if norm.centered else np.zeros(())
    centered = np.subtract(x, mean, out=np.empty_like(x), dtype=FLOAT64)
    variance = _mean(np.square(centered, dtype=FLOAT64), norm)
    centered *= (1 / np.sqrt(variance + eps)).astype(x.dtype)
    return centered, mean, variance


def _affine(values: Array, arrays: dict[str, Array]) -> Array:
    values = values * widen(arrays["scale"]) if "scale" in arrays else values
    return values + widen(arrays["bias"]) if "bias" in arrays else values


def _total(values: Array, axes: Shape) -> Array:
    return np.asarray(values.sum(axes, FLOAT64, keepdims=True))


def _mean(values: Array, norm: Norm) -> Array:
    return _total(values, norm.axes) / norm.length


def _store(arrays: dict[str, Array], **results: Array) -> None:
    for name in results.keys() & arrays.keys():
        arrays[name][...] = convert(results[name], arrays[name].dtype)
