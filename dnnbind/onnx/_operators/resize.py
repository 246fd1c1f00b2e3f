"""Resizing and sampling."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import dnnbind as db
from dnnbind import Tensor
from dnnbind.onnx._operators.axes import along
from dnnbind.onnx._operators.casts import converted
from dnnbind.onnx._operators.table import Host, Ints, Own, operator
from dnnbind.onnx._values import FLOAT32, INT64, Array, Shape, is_integer, widened

_Mode = Literal["nearest", "linear", "cubic"]
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
_PYTORCH_CUBIC = -0.75
# As in ONNX Runtime, a position that is almost halfway between two inputs counts as that.
_TIE = 0.5 + 1e-6


class _Axis(NamedTuple):
    """An axis that is resampled."""

    inputs: int
    outputs: int
    scale: float
    #: The part of the input that ``tf_crop_and_resize`` takes, from 0 to 1.
    region: tuple[float, float] = (0, 1)

    def positions(self, transformation: _Transformation, dtype: Any = np.float64) -> Any:
        """Return where each output lies in the input."""
        n, m, scale = self.inputs, self.outputs, dtype(self.scale)
        x = np.arange(m, dtype=dtype)
        match transformation:
            case "asymmetric":
                return x / scale
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / scale
            case "align_corners":
                return x * (n - 1) / max(m - 1, 1)
            case "tf_crop_and_resize":
                start, end = map(dtype, self.region)
                steps, count = (x, m - 1) if m > 1 else (x + 1, 2)  # a lone output is in the middle
                return start * (n - 1) + steps * (end - start) * (n - 1) / count
            case "pytorch_half_pixel" if m == 1:
                return x
            case "half_pixel_symmetric":
                return (n - m / scale) / 2 + (x + 0.5) / scale - 0.5
        return (x + 0.5) / scale - 0.5


class _Filter(NamedTuple):
    """The attributes that say how an axis is resampled."""

    mode: _Mode
    transformation: _Transformation
    #: ``None`` is the rule before opset 11: down when enlarging, and up when shrinking.
    rounding: _Rounding | None = None
    cubic: float = _PYTORCH_CUBIC
    excludes_outside: bool = False
    antialias: bool = False

    def nearest(self, axis: _Axis) -> Any:
        """Return the input of each output. The position is rounded as in ONNX Runtime."""
        dtype = np.float64 if self.transformation == "half_pixel_symmetric" else np.float32
        x = axis.positions(self.transformation, dtype).astype(np.float64)
        rounding = self.rounding or ("ceil" if axis.scale < 1 else "floor")
        x += {"round_prefer_floor": -_TIE, "round_prefer_ceil": _TIE}.get(rounding, 0)
        is_up = rounding in ("ceil", "round_prefer_floor")
        return (np.ceil(x) if is_up else np.floor(x)).astype(INT64).clip(0, axis.inputs - 1)

    def taps(self, axis: _Axis) -> tuple[Array, Array]:
        """Return the inputs of each output and their weights, as (taps, outputs)."""
        x, a = axis.positions(self.transformation), self.cubic
        squeeze = min(axis.scale, 1) if self.antialias else 1
        radius = math.ceil((2 if self.mode == "cubic" else 1) / squeeze)
        inputs = np.floor(x).astype(INT64) + np.arange(1 - radius, radius + 1)[:, None]
        d = abs(inputs - x) * squeeze
        if self.mode == "linear":
            weights = np.maximum(1 - d, 0)
        else:
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            weights = np.select([d <= 1, d < 2], [near, far])
        if self.excludes_outside:
            weights *= (inputs >= 0) & (inputs < axis.inputs)
        totals = weights.sum(0)
        return inputs.clip(0, axis.inputs - 1), weights / np.where(totals, totals, 1)

    def as_own(self, axes: list[_Axis]) -> dict[str, Any] | None:
        """Return the keywords with which `dnnbind.resize` does the same to these axes, if any."""
        even = [_Axis(n, m, m / n) for n, m, *_ in axes]
        if self.mode == "nearest":
            for mode, shift in (("nearest", 0), ("nearest-exact", 0.5)):
                own = (_pytorch_nearest(each, shift) for each in even)
                if all(map(np.array_equal, map(self.nearest, axes), own)):
                    return {"mode": mode}
            return None
        is_widened = self.antialias and any(each.scale < 1 for each in axes)
        is_other_cubic = self.cubic != _PYTORCH_CUBIC or self.excludes_outside
        if is_widened or (self.mode == "cubic" and is_other_cubic):
            return None
        for own_rule in ("half_pixel", "align_corners"):
            gaps = (
                abs(axis.positions(self.transformation) - other.positions(own_rule)).max()
                for axis, other in zip(axes, even, strict=True)
            )
            if max(gaps) < 1e-5:
                return {"mode": self.mode, "align_corners": own_rule == "align_corners"}
        return None


def _pytorch_nearest(axis: _Axis, shift: float) -> Any:
    ratio = np.float32(axis.inputs) / np.float32(axis.outputs)
    x = (np.arange(axis.outputs, dtype=FLOAT32) + shift) * ratio
    return np.minimum(x.astype(INT64), axis.inputs - 1)


@operator("Resize")
def _resize(
    x: Tensor,
    roi: Host | None = None,
    scales: Host | None = None,
    sizes: Ints | None = None,
    *,
    mode: _Mode,
    antialias: int = 0,
    axes: Shape | None = None,
    coordinate_transformation_mode: _Transformation = "asymmetric",
    cubic_coeff_a: float = _PYTORCH_CUBIC,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    nearest_mode: _Rounding = "floor",
    version: int,
) -> Any:
    if version < 11:  # there the second input is the scales
        assert roi is not None
        return _upsample(x, roi, mode=mode)
    chosen = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    given = _axes([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops and roi is not None and roi.size:
        regions = roi.reshape(2, len(chosen)).T.tolist()
        given = [each._replace(region=(*r,)) for each, r in zip(given, regions, strict=True)]
    flags = bool(exclude_outside), bool(antialias)
    method = _Filter(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, *flags)
    y = _resampled(x, dict(zip(chosen, given, strict=True)), method)
    for axis, each in zip(chosen, given, strict=True) if crops else ():
        positions = each.positions("tf_crop_and_resize", np.float32)
        if (outside := (positions < 0) | (positions > each.inputs - 1)).any():
            filler = db.full((), extrapolation_value, dtype=y.dtype)
            y = db.where(along(outside, axis, y.ndim), filler, y)
    return y


@operator("Upsample")
def _upsample(x: Tensor, scales: Host, *, mode: Literal["nearest", "linear", "cubic"]) -> Any:
    axes = _axes(list(x.shape), scales, None, "stretch")
    return _resampled(x, dict(enumerate(axes)), _Filter(mode, "asymmetric"))


def _axes(inputs: list[int], scales: Array | None, sizes: Shape | None, policy: str) -> list[_Axis]:
    given = sizes or (() if scales is None else scales.ravel().tolist())
    if len(given) != len(inputs) or min(given) < 0:
        raise ValueError(f"the scales or sizes {given} do not fit the sizes {tuple(inputs)}")
    pairs = list(zip(inputs, given, strict=True))
    if not sizes:
        return [_Axis(n, int(np.float32(n) * np.float32(scale)), scale) for n, scale in pairs]
    if policy == "stretch":
        return [_Axis(n, m, m / n if n else 1) for n, m in pairs]
    scale = (min if policy == "not_larger" else max)(m / n for n, m in pairs)
    return [_Axis(n, int(n * scale + 0.5), scale) for n in inputs]


def _resampled(x: Tensor, axes: dict[int, _Axis], method: _Filter) -> Any:
    shape = tuple(axes[axis].outputs if axis in axes else n for axis, n in enumerate(x.shape))
    same = {axis: _Axis(n, n, 1) for axis, n in enumerate(x.shape)}
    axes = {axis: each for axis, each in axes.items() if each != same[axis]}
    if not (axes and math.prod(shape)):
        return db.empty(shape, dtype=x.dtype) if axes else x
    is_image = 3 <= x.ndim <= 5 and min(axes) >= 2 and x.dtype.kind not in "biu"
    if is_image and (keywords := method.as_own(list(axes.values()))):
        return db.resize(x, shape[2:], **keywords)
    if method.mode == "nearest":
        for axis, each in axes.items():
            x = db.take(x, method.nearest(each), axis=axis, mode="clip")
        return x
    y = x.to(dtype=np.result_type(x.dtype, FLOAT32)) if is_integer(x.dtype) else widened(x)
    for axis, each in sorted(axes.items(), key=lambda item: item[1].scale):
        inputs, weights = method.taps(each)
        taps = db.take(y, inputs, axis=axis, mode="clip")
        y = db.sum(taps * along(weights.astype(y.dtype), axis + 1, taps.ndim), axis)
    return y.to(dtype=x.dtype)


@operator("GridSample")
def _grid_sample(
    x: Tensor,
    grid: Own,
    *,
    align_corners: int,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
) -> Any:
    real = x.to(dtype=FLOAT32) if x.dtype.kind in "biu" else x
    y = db.grid_sample(
        real,
        grid if grid.dtype == real.dtype else grid.to(dtype=widened(real).dtype),
        mode=mode.removeprefix("bi"),
        padding_mode=padding_mode,
        align_corners=bool(align_corners),
    )
    return converted(y, x.dtype)
