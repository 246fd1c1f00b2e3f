"""GPU time of layers from common networks."""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch

import dnnbind as db
from benchmarks.measure import FORMATS, gpu_microseconds, heading, line, planned, pytorch, verdict

# x, w, padding, stride
LAYERS = {
    "stem": ((32, 3, 224, 224), (64, 3, 7, 7), 3, 2),
    "res2 3x3": ((32, 64, 56, 56), (64, 64, 3, 3), 1, 1),
    "res2 1x1": ((32, 64, 56, 56), (256, 64, 1, 1), 0, 1),
    "res3 strided": ((32, 128, 56, 56), (128, 128, 3, 3), 1, 2),
    "res4 3x3": ((32, 256, 14, 14), (256, 256, 3, 3), 1, 1),
    "res5 1x1": ((32, 2048, 7, 7), (512, 2048, 1, 1), 0, 1),
    "vgg": ((16, 256, 56, 56), (256, 256, 3, 3), 1, 1),
    "depthwise": ((32, 144, 56, 56), (144, 1, 3, 3), 1, 1),
    "grouped": ((32, 256, 28, 28), (256, 8, 3, 3), 1, 1),
    "unet": ((2, 320, 64, 64), (320, 320, 3, 3), 1, 1),
    "batch 1": ((1, 128, 28, 28), (128, 128, 3, 3), 1, 1),
}
DTYPES = ("float16", "bfloat16", "float32")


class Layer(NamedTuple):
    """Random operands, and the keywords that PyTorch and dnnbind share."""

    x: torch.Tensor
    w: torch.Tensor
    bias: torch.Tensor
    keywords: dict[str, int]

    @classmethod
    def make(cls, name: str, dtype: str, layout: str) -> "Layer":
        """Return the layer of that name."""
        x_shape, w_shape, padding, stride = LAYERS[name]
        x, w, bias = (
            torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))
            for shape in (x_shape, w_shape, w_shape[:1])
        )
        keywords = {"padding": padding, "stride": stride, "groups": x_shape[1] // w_shape[1]}
        return cls(*(t.to(memory_format=FORMATS[layout]) for t in (x, w)), bias, keywords)

    def exact(self) -> torch.Tensor:
        """Return the plain convolution in float64."""
        return torch.conv2d(self.x.double(), self.w.double(), **self.keywords)

    def ours(
        self, exact: torch.Tensor, activation: str | None = None, **operands: torch.Tensor
    ) -> torch.cuda.CUDAGraph:
        """Return dnnbind's graph of the forward pass."""
        arrays = {"x": self.x, "w": self.w, **operands}
        return planned(db.conv2d, arrays, exact, activation=activation, **self.keywords)


def forward() -> None:
    """Time plain convolutions, in every dtype and layout."""
    _tables("Forward", _forward)


def gradients() -> None:
    """Time both gradients, in every dtype and layout."""
    _tables("Input's gradient", functools.partial(_gradient, 0))
    _tables("Filter's gradient", functools.partial(_gradient, 1))


def _tables(title: str, graphs: Callable[[Layer], list[torch.cuda.CUDAGraph]]) -> None:
    for dtype in DTYPES:
        for layout in FORMATS:
            columns = "dnnbind", "tuned", "PyTorch", "tuned", "ratio", "tuned"
            heading(f"{title}, {dtype} {layout} (µs)", *columns)
            rows = []
            for name in LAYERS:
                layer = Layer.make(name, dtype, layout)
                times = gpu_microseconds(graphs(layer))
                rows.append((*times, *(min(times[2:]) / ours for ours in times[:2])))
                line(name, *rows[-1])
            means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
            line("geometric mean", *means)
            verdict("mean, against PyTorch's better mode", means[-2], 0.97)
            verdict("worst layer", min(row[-2] for row in rows), 0.85)
            verdict("tuned mean", means[-1], 1.02)
            verdict("tuned worst layer", min(row[-1] for row in rows), 0.85)


def _untuned_and_tuned(graph: Callable[[], torch.cuda.CUDAGraph]) -> list[torch.cuda.CUDAGraph]:
    untuned = graph()
    with db.options(autotune=True):
        return [untuned, graph()]


def _forward(layer: Layer) -> list[torch.cuda.CUDAGraph]:
    theirs = pytorch(lambda: torch.conv2d(layer.x, layer.w, **layer.keywords))
    return [*_untuned_and_tuned(functools.partial(layer.ours, layer.exact())), *theirs]


def _gradient(which: int, layer: Layer) -> list[torch.cuda.CUDAGraph]:
    x, w, _, keywords = layer
    dy = torch.randn_like(torch.conv2d(x, w, **keywords))
    stride, padding = ([keywords[name]] * 2 for name in ("stride", "padding"))
    window = stride, padding, [1, 1], False, [0, 0], keywords["groups"]

    def backward(*tensors: torch.Tensor) -> torch.Tensor:
        wanted = [which == 0, which == 1, False]
        return torch.ops.aten.convolution_backward(*tensors, None, *window, wanted)[which]

    exact = backward(dy.double(), x.double(), w.double())
    operation, arrays, shape = (
        (db.conv_backward_data, {"dy": dy, "w": w}, {"x_shape": x.shape}),
        (db.conv_backward_filter, {"x": x, "dy": dy}, {"w_shape": w.shape}),
    )[which]
    ours = _untuned_and_tuned(lambda: planned(operation, arrays, exact, **shape, **keywords))
    return [*ours, *pytorch(lambda: backward(dy, x, w))]


def fused() -> None:
    """Time convolutions with bias and ReLU."""
    title = "With bias and ReLU, float16 NHWC (µs)"
    heading(title, "dnnbind", "unfused", "PyTorch", "ratio")
    rows = [_fused(name, Layer.make(name, "float16", "NHWC")) for name in LAYERS]
    means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
    line("geometric mean", *means)
    verdict("mean, against conv2d(bias).relu_()", means[-1], 1.7)
    verdict("worst layer, against cuDNN unfused", min(r[1] / r[0] for r in rows), 0.99)


def _fused(name: str, layer: Layer) -> tuple[float, ...]:
    x, w, bias, keywords = layer
    exact = layer.exact() + bias[:, None, None]
    # cuDNN never fuses a leaky ReLU, which costs the epilogue kernel the same as a ReLU.
    with db.options(engine="cudnn"):
        apart = layer.ours(torch.nn.functional.leaky_relu(exact), "leaky_relu", bias=bias)
    graphs = [
        layer.ours(exact.relu(), "relu", bias=bias),
        apart,
        *pytorch(lambda: torch.conv2d(x, w, bias, **keywords).relu_()),
    ]
    ours, unfused, *theirs = gpu_microseconds(graphs)
    row = ours, unfused, min(theirs), min(theirs) / ours
    line(name, *row)
    return row
