"""`interpolate`. It is linear, so it and its gradient are each other's gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import SymInt, Tensor
from torch.nn import functional

import dnnbind as db
from dnnbind.integrations.torch._arguments import (
    autocast_to_float32,
    is_for_pytorch,
)
from dnnbind.integrations.torch._memory import empty, is_channels_last
from dnnbind.integrations.torch._operator import Operator, Saved, Tensors

#: dnnbind's mode, by PyTorch's and the number of spatial axes.
_MODES = {(mode, rank): mode for mode in ("nearest", "nearest-exact", "area") for rank in (1, 2, 3)}
_MODES |= {("linear", 1): "linear", ("bilinear", 2): "linear", ("trilinear", 3): "linear"}
_MODES |= {("bicubic", 2): "cubic"}


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Like `torch.nn.functional.interpolate`, by the rules of `conv2d`.

    Its gradient is deterministic. PyTorch serves for a `scale_factor` that gives no whole size,
    unless that factor is then recomputed.
    """
    arguments: Any = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    if is_for_pytorch(input):
        return functional.interpolate(input, *arguments)
    own_mode, sizes = _MODES.get((mode, input.ndim - 2)), None
    has_filter = own_mode in ("linear", "cubic")
    is_valid = own_mode and (has_filter or align_corners is None)
    if is_valid and (not antialias or (has_filter and input.ndim == 4)):
        may_round = bool(recompute_scale_factor or align_corners or mode == "area")
        sizes = _sizes(input.shape[2:], size, scale_factor, may_round)
    if not sizes or (recompute_scale_factor and size is not None):
        return functional.interpolate(input, *arguments)
    tensors = (input,) if mode == "area" else autocast_to_float32(input)
    return _FORWARD(tensors, (sizes, own_mode, bool(align_corners), antialias))


def _sizes(old: Sequence[int], size: Any, factor: Any, may_round: bool) -> tuple[int, ...] | None:
    """Return the result's sizes, if the arguments are valid and the scale is a ratio of sizes."""
    given = factor if size is None else size
    values = list(given) if isinstance(given, (tuple, list)) else [given] * len(old)
    if (size is None) == (factor is None) or len(values) != len(old):
        return None
    if size is not None:
        is_valid = all(isinstance(each, (int, SymInt)) and each > 0 for each in values)
        return tuple(values) if is_valid else None
    sizes = []
    for length, scale in zip(old, values, strict=True):
        if not (isinstance(scale, (int, float)) and scale > 0):
            return None
        numerator, denominator = float(scale).as_integer_ratio()
        if length * numerator % denominator == 0:
            sizes.append(length * numerator // denominator)
        elif may_round and isinstance(length, int) and length * scale >= 1:
            sizes.append(int(length * scale))
        else:
            return None
    return tuple(sizes)


def _empty_result(x: Tensor, sizes: Sequence[int], *settings: Any) -> list[Tensor]:
    if any(size == 0 for size in x.shape[1:]):
        raise ValueError(f"input {tuple(x.shape)} has nothing to interpolate")
    return [empty((*x.shape[:2], *sizes), x, is_channels_last(x))]


def _keywords(mode: str, align_corners: bool, antialias: bool) -> dict[str, Any]:
    return {"mode": mode, "align_corners": align_corners, "antialias": antialias}


_SETTINGS = "SymInt[] sizes, str mode, bool align_corners, bool antialias"
_FORWARD = Operator(
    f"resize(Tensor input, {_SETTINGS})",
    _empty_result,
    lambda run, x, sizes, *settings: run(db.resize, x, sizes, **_keywords(*settings)),
    is_linear=True,
)
_BACKWARD = Operator(
    f"resize_backward(Tensor dy, {_SETTINGS})",
    _empty_result,
    lambda run, dy, sizes, *settings: run(
        db.resize_backward, dy, (*dy.shape[:2], *sizes), **_keywords(*settings)
    ),
    is_linear=True,
)


def _transposed(operator: Operator) -> Any:
    def gradient(saved: Saved, dy: Tensor) -> Tensors:
        return [operator((dy,), (saved.shape[2:], *saved.arguments[1:]), saved.options)]

    return gradient


_FORWARD.gradient, _BACKWARD.gradient = _transposed(_BACKWARD), _transposed(_FORWARD)
