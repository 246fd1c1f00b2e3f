"""Two convolutions through cuDNN's graph API, each one launch, checked against float64 and timed.

The first is a gated convolution's epilogue, ``silu(conv(x, w) + bias) * gate``. The second is an
int8 convolution with a scale for each filter, a bias and a ReLU, whose result is int8 again.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import dnnbind as db
from dnnbind.bindings import cuda, cudnn

X_SHAPE, W_SHAPE, PER_FILTER = (32, 128, 56, 56), (128, 128, 3, 3), (1, 128, 1, 1)
CALLS = 50

rng = np.random.default_rng(0)


def upload(values: np.ndarray, dtype: str) -> db.Tensor:
    """Return the values on the GPU, channels last, as cuDNN's fused engines want them."""
    return db.asarray(values, dtype=dtype, device="cuda").to(layout="NHWC")


def declare(graph: cudnn.OperationGraph, *arrays: db.Tensor) -> list[cudnn.GraphTensor]:
    """Declare an input of the graph for each array."""
    return [graph.tensor(each.shape, each.dtype, layout="NHWC") for each in arrays]


def exact(array: db.Tensor) -> np.ndarray:
    """Return an array's values in float64, on the host."""
    return np.asarray(array).astype("float64")


def exact_convolution(x: db.Tensor, w: db.Tensor) -> np.ndarray:
    """Convolve in float64, with NumPy."""
    padded = np.pad(exact(x), ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, W_SHAPE[2:], axis=(2, 3))
    return np.einsum("nchwrs,kcrs->nkhw", windows, exact(w), optimize=True)


def microseconds(launch: Callable[[], Any]) -> float:
    """Return the GPU's time for a call."""
    start, end = cuda.Event(), cuda.Event()
    for _ in range(CALLS):
        launch()
    start.record()
    for _ in range(CALLS):
        launch()
    end.record()
    end.synchronize()
    return start.elapsed_ms(end) * 1e3 / CALLS


def gated(handle: cudnn.Handle) -> None:
    """Fuse a product that `conv2d` cannot, and time it beside the two calls that it replaces."""
    x, gate = (upload(rng.standard_normal(X_SHAPE, "float32"), "float16") for _ in range(2))
    w = upload(rng.normal(0, 0.03, W_SHAPE), "float16")
    bias = upload(rng.normal(0, 1, PER_FILTER), "float16")

    g = cudnn.OperationGraph(handle)
    gx, gw, gbias, ggate = declare(g, x, w, bias, gate)
    y = g.pointwise("SWISH_FWD", g.pointwise("ADD", g.convolution(gx, gw, padding=1), gbias))
    y = g.output(g.pointwise("MUL", y, ggate), "float16")
    plan = g.build()

    out = db.empty(y.shape, dtype=y.dtype, layout=y.layout, device="cuda")
    buffers = {gx: x, gw: w, gbias: bias, ggate: gate, y: out}
    fused = microseconds(lambda: plan.execute(buffers))
    sums = exact_convolution(x[-2:], w) + exact(bias)
    expected = sums / (1 + np.exp(-sums)) * exact(gate[-2:])
    error = np.abs(exact(out[-2:]) - expected).max() / np.abs(expected).max()
    if not error < 2e-3:
        sys.exit(f"the gated convolution is wrong, by {error:.1e} of the largest value")

    flat = bias.reshape(-1)
    apart = microseconds(lambda: db.conv2d(x, w, padding=1, bias=flat, activation="silu") * gate)
    print(f"gated float16: {fused:.0f} us, against {apart:.0f} us in two calls; error {error:.1e}")


def quantized(handle: cudnn.Handle) -> None:
    """Convolve int8 values, which stand for ``value * scale``, and quantize the result."""
    x = upload(rng.integers(-127, 128, X_SHAPE, "int8"), "int8")
    w = upload(rng.integers(-127, 128, W_SHAPE, "int8"), "int8")
    x_scale, w_scale, y_scale = 0.02, rng.uniform(2e-4, 6e-4, PER_FILTER), 0.04
    # cuDNN sums in int32. One factor for each filter takes a sum to the result's scale.
    scale = upload(x_scale * w_scale / y_scale, "float32")
    bias = upload(rng.normal(0, 0.5, PER_FILTER) / y_scale, "float32")

    g = cudnn.OperationGraph(handle)
    gx, gw, gscale, gbias = declare(g, x, w, scale, bias)
    y = g.pointwise("ADD", g.pointwise("MUL", g.convolution(gx, gw, padding=1), gscale), gbias)
    y = g.output(g.pointwise("RELU_FWD", y), "int8")  # which rounds and saturates
    plan = g.build()

    out = db.empty(y.shape, dtype=y.dtype, layout=y.layout, device="cuda")
    buffers = {gx: x, gw: w, gscale: scale, gbias: bias, y: out}
    fused = microseconds(lambda: plan.execute(buffers))
    expected = np.clip(exact_convolution(x[-2:], w) * exact(scale) + exact(bias), 0, 127)
    error = np.abs(exact(out[-2:]) - expected).max()
    if not error < 0.501:
        sys.exit(f"the int8 convolution is wrong, by {error:.2f} steps")

    x, w, flat = x.to(dtype="float16"), w.to(dtype="float16"), bias.reshape(-1).to(dtype="float16")
    half = microseconds(lambda: db.conv2d(x, w, padding=1, bias=flat, activation="relu"))
    print(f"int8: {fused:.0f} us, against {half:.0f} us in float16; error {error:.2f} steps")


if __name__ == "__main__":
    try:
        with cudnn.Handle() as shared:
            gated(shared)
            quantized(shared)
    except db.DnnbindError as problem:
        sys.exit(f"fused_graph.py needs a GPU and cuDNN: {problem}")
