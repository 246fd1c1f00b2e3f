"""The four norms and their gradients, on float16, beside PyTorch."""

import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

import dnnbind as db
from benchmarks.cases import Case, normal, table
from benchmarks.measure import FORMATS, verdict

Shape = tuple[int, ...]

aten = torch.ops.aten
_ROWS = (36_928, 1024), (401_408, 96), (6304, 768), (8192, 4096), (2048, 12_288), (197, 768)
_IMAGES = (8, 128, 256, 256), (2, 320, 64, 64), (32, 256, 56, 56), (32, 512, 7, 7)
_GROUPS, _EPS = 32, 1e-5


def run() -> None:
    """Time the forward passes, then the gradients."""
    cases = list(forward_cases())
    times = dict(zip((case.label for case in cases), table("Norms", cases), strict=True))
    targets = {_label("layer", shape): 0.85 for shape in _ROWS[:2]}
    for layout in FORMATS:
        targets |= {_label(kind, _IMAGES[0], layout): 0.55 for kind in ("group+silu", "batch")}
    for label, target in targets.items():
        verdict(f"{label}, against a copy", times[label].share_of_copy, target)
    speedups = [each.speedup for each in table("Their gradients", gradient_cases())]
    verdict("geometric mean", statistics.geometric_mean(speedups), 1.2)
    verdict("the worst", min(speedups), 0.9)


def forward_cases() -> Iterator[Case]:
    """Yield each norm on each of its shapes."""
    for shape in _ROWS:
        yield Case(
            _label("layer", shape),
            functools.partial(_operands, shape, 1),
            lambda x, scale, bias: db.layer_norm(x, scale=scale, bias=bias),
            lambda x, scale, bias: functional.layer_norm(x, scale.shape, scale, bias),
        )
    yield Case(
        _label("rms", _ROWS[3]),
        functools.partial(_operands, _ROWS[3], 1),
        lambda x, scale, _: db.rms_norm(x, scale=scale),
        lambda x, scale, _: functional.rms_norm(x, scale.shape, scale, 1e-6),
    )
    for shape in _IMAGES:
        for layout in FORMATS:
            yield Case(
                _label("group+silu", shape, layout),
                functools.partial(_operands, shape, 1, layout),
                lambda x, w, b: db.group_norm(x, _GROUPS, scale=w, bias=b, activation="silu"),
                lambda x, w, b: functional.silu(functional.group_norm(x, _GROUPS, w, b)),
            )
            yield Case(
                _label("batch", shape, layout),
                functools.partial(_operands, shape, 1, layout, torch.float32),
                lambda x, w, b: db.batch_norm_training(x, scale=w, bias=b),
                lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
            )


def gradient_cases() -> Iterator[Case]:
    """Yield the gradients. PyTorch has its statistics from the forward pass, which is not timed."""
    wanted = [True] * 3
    for shape in _ROWS:
        yield Case(
            _label("layer", shape),
            functools.partial(_operands, shape, 2),
            lambda dy, x, w, b: db.layer_norm_backward(dy, x, scale=w, bias=b),
            lambda dy, x, w, b, *kept: aten.native_layer_norm_backward(
                dy, x, w.shape, *kept, w, b, wanted
            ),
            lambda dy, x, w, b: aten.native_layer_norm(x, w.shape, w, b, _EPS)[1:],
        )
    yield Case(
        _label("rms", _ROWS[3]),
        functools.partial(_operands, _ROWS[3], 2),
        lambda dy, x, w, _: db.rms_norm_backward(dy, x, scale=w),
        lambda dy, x, w, _, rstd: aten._fused_rms_norm_backward(
            dy, x, w.shape, rstd, w, wanted[1:]
        ),
        lambda dy, x, w, _: aten._fused_rms_norm(x, w.shape, w, 1e-6)[1:],
    )
    for shape in _IMAGES:
        for layout in FORMATS:
            yield Case(
                _label("group+silu", shape, layout),
                functools.partial(_operands, shape, 2, layout),
                lambda dy, x, w, b: db.group_norm_backward(
                    dy, x, _GROUPS, scale=w, bias=b, activation="silu"
                ),
                lambda dy, x, w, b, y, *kept: aten.native_group_norm_backward(
                    aten.silu_backward(dy, y).contiguous(), *kept, w, *_sizes(x), wanted
                ),
                _kept_by_group_norm,
            )
            yield Case(
                _label("batch", shape, layout),
                functools.partial(_operands, shape, 2, layout, torch.float32),
                lambda dy, x, w, b: db.batch_norm_training_backward(dy, x, scale=w, bias=b),
                lambda dy, x, w, b, mean, rstd, reserve: aten.cudnn_batch_norm_backward(
                    x, dy, w, None, None, mean, rstd, _EPS, reserve
                ),
                lambda dy, x, w, b: aten.cudnn_batch_norm(x, w, b, None, None, True, 0, _EPS)[1:],
            )


def _kept_by_group_norm(dy: Any, x: torch.Tensor, w: Any, b: Any) -> tuple[torch.Tensor, ...]:
    y, mean, rstd = aten.native_group_norm(x := x.contiguous(), w, b, *_sizes(x), _EPS)
    return y, x, mean, rstd


def _sizes(x: torch.Tensor) -> Shape:
    return *x.shape[:2], math.prod(x.shape[2:]), _GROUPS


def _operands(
    shape: Shape, count: int, layout: str = "NCHW", parameters: Any = torch.float16
) -> list[torch.Tensor]:
    vectors = [normal(shape[1:2], dtype=parameters) for _ in range(2)]
    return [normal(shape, layout) for _ in range(count)] + vectors


def _label(kind: str, shape: Shape, layout: str = "") -> str:
    return f"{kind} {'x'.join(map(str, shape))} {layout}".strip()
