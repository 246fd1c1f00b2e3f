"""How well ``engine="auto"`` chooses between the direct kernel and cuDNN, on random layers."""

import functools
import math
import random
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import dnnbind as db
from benchmarks.measure import capture, check, gpu_microseconds, heading, line, queued_microseconds

# The rule was fitted to other seeds than these.
SEEDS = range(300, 600)
_MAX_MACS = 4e9  # multiply-adds
_FORWARD = {1: db.conv1d, 2: db.conv2d, 3: db.conv3d}


class Layer(NamedTuple):
    """One that the direct kernel takes."""

    x: tuple[int, ...]
    w: tuple[int, ...]
    stride: int
    dtype: str
    layout: str
    #: "forward", "fused" with a bias and a ReLU, or the input's "gradient".
    kind: str

    @classmethod
    def draw(cls, seed: int) -> "Layer":
        """Return a few-channel, depthwise, grouped, first or last layer of 2^16 to 2^25 values."""
        rng = random.Random(seed)
        pick = lambda *choices: rng.choice(choices)  # noqa: E731
        few, size = pick(1, 2, 3, 3, 4, 6, 8, 12, 16), pick(2, 4, 8, 16)
        groups, inputs, outputs = pick(
            *[(1, few, pick(few, few, 1, 3, 4, 8, 16))] * 3,
            *[(pick(3, 4, 16, 24, 32, 60, 96, 144, 256, 384, 960), 1, 1)] * 3,
            (pick(4, 16, 32), size, size),
            (1, pick(1, 3, 4, 8), pick(32, 64, 128)),
            (1, pick(32, 64, 128), pick(1, 3, 4, 8)),
        )
        rank, taps, side = pick(
            *[(2, pick(1, 3, 3, 3, 3, 5, 5, 7, 7, 11), pick(7, 14, 28, 56, 112, 224, 500, 1080))]
            * 10,
            (1, pick(3, 4, 9, 31), pick(100, 1000, 16000)),
            (3, pick(3, 3, 5), pick(8, 32, 64)),
        )
        values = min(2 ** rng.uniform(16, 25), _MAX_MACS / min(inputs, outputs) / taps**rank)
        positions = values / groups / max(inputs, outputs)
        side = min(side, max(math.ceil(positions ** (1 / rank)), 7))
        x = (max(round(positions / side**rank), 1), groups * inputs, *[side] * rank)
        dtype = pick("float16", "float16", "bfloat16", "float32", "float32", "float32", "float64")
        rest = dtype, pick("NCHW", "NHWC"), pick("forward", "forward", "fused", "gradient")
        stride = pick(1, 1, 1, 2) if taps > 1 else 1
        return cls(x, (groups * outputs, inputs, *[taps] * rank), stride, *rest)

    def planned(self, engine: str, make: Callable[..., Any]) -> tuple[db.Plan, dict[str, Any]]:
        """Return a plan and its arrays, which `make` gives for a shape, a dtype and a layout."""
        padding = self.w[2] // 2
        window = {"groups": self.x[1] // self.w[1], "stride": self.stride, "padding": padding}
        operation, arrays = _FORWARD[len(self.x) - 2], {"w": make(self.w, self.dtype, self.layout)}
        if self.kind == "gradient":
            size = [(n + 2 * padding - self.w[2]) // self.stride + 1 for n in self.x[2:]]
            arrays["dy"] = make((self.x[0], self.w[0], *size), self.dtype, self.layout)
            operation, window["x_shape"] = db.conv_backward_data, self.x
        else:
            arrays["x"] = make(self.x, self.dtype, self.layout)
        if self.kind == "fused":
            arrays["bias"], window["activation"] = make(self.w[:1], self.dtype, None), "relu"
        with db.options(engine=engine):
            return db.plan(operation, **arrays, **window), arrays


def run() -> None:
    """Time both engines, and sum up what the choice gains and loses."""
    gains: dict[str, list[tuple[float, Layer]]] = {"direct": [], "cudnn": []}
    for layer in map(Layer.draw, SEEDS):
        direct, cudnn = microseconds(layer)
        takes_direct = layer.planned("auto", db.TensorSpec)[0].engine.startswith("direct")
        gain = cudnn / direct if takes_direct else direct / cudnn
        gains["direct" if takes_direct else "cudnn"].append((gain, layer))
    title = "The engine that auto takes, against the other"
    heading(title, "layers", "median", "below 0.9", "worst")
    for engine, rows in gains.items():
        ratios = [gain for gain, _ in rows]
        losses = str(sum(ratio < 0.9 for ratio in ratios))
        line(engine, str(len(rows)), statistics.median(ratios), losses, min(ratios))
        print(f"    the worst: {min(rows)[1]}")


def microseconds(layer: Layer) -> list[float]:
    """Return the times of the direct kernel and of cuDNN, whose results must agree."""
    times, results = [], []
    for engine in ("direct", "cudnn"):
        torch.manual_seed(0)
        plan, arrays = layer.planned(engine, _random)
        results.append(out := torch.from_dlpack(plan(**arrays)))
        work = functools.partial(plan, **arrays, out=out)
        times += queued_microseconds([work], calls=1, repeats=1)
        if times[-1] < 1000:  # or else one call is exact enough
            (times[-1],) = gpu_microseconds([capture(work)], 2)
    check(results[0], results[1].double(), 4 * torch.finfo(out.dtype).eps + 1e-4)
    return times


def _random(shape: tuple[int, ...], dtype: str, layout: str | None) -> torch.Tensor:
    values = torch.randn(shape, dtype=getattr(torch, dtype), device="cuda")
    return values.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "NHWC" else values
