"""A small framework's convolution layer, on CuPy's arrays, CuPy's stream and CuPy's pool.

It learns the Laplacian filter from examples. Nothing synchronises by hand, and dnnbind holds no
GPU memory of its own.
"""

from __future__ import annotations

import sys
from typing import Any

import dnnbind as db
from dnnbind.integrations.cupy import allocator

try:
    import cupy
except ImportError:
    sys.exit("embed_cupy.py needs a GPU and CuPy: pip install cupy-cuda13x")

STEPS = 200


class Conv2d:
    """A layer with a bias. Its gradients add up until `step`."""

    def __init__(self, channels: int, filters: int, size: int, **window: Any) -> None:
        self.window = window
        self.w = 0.1 * cupy.random.standard_normal((filters, channels, size, size), "float32")
        self.b = cupy.zeros(filters, "float32")
        self.dw, self.db = cupy.zeros_like(self.w), cupy.zeros_like(self.b)

    def forward(self, x: cupy.ndarray) -> cupy.ndarray:
        """Return the layer's result, which CuPy views without a copy."""
        self.x = x
        return cupy.from_dlpack(db.conv2d(x, self.w, bias=self.b, **self.window))

    def backward(self, dy: cupy.ndarray) -> cupy.ndarray:
        """Add to the parameters' gradients, and return the input's."""
        db.conv_backward_filter(self.x, dy, self.w.shape, beta=1, out=self.dw, **self.window)
        self.db += dy.sum((0, 2, 3))
        dx = cupy.empty_like(self.x)
        return db.conv_backward_data(dy, self.w, dx.shape, out=dx, **self.window)

    def step(self, rate: float) -> None:
        """Move the parameters down their gradients, and clear the gradients."""
        self.w -= rate * self.dw
        self.b -= rate * self.db
        self.dw.fill(0)
        self.db.fill(0)


def main() -> None:
    """Train two layers, whose composition should become the Laplacian."""
    db.configure(allocator=allocator)
    cupy.random.seed(0)
    with cupy.cuda.Stream(non_blocking=True):  # calls on CuPy's arrays follow its current stream
        laplacian = cupy.from_dlpack(db.laplacian_filter(1)) / 8
        layers = Conv2d(1, 8, 3, padding=1), Conv2d(8, 1, 1)
        for step in range(1, STEPS + 1):
            y = x = cupy.random.standard_normal((16, 1, 32, 32), "float32")
            for layer in layers:
                y = layer.forward(y)
            error = y - cupy.from_dlpack(db.conv2d(x, laplacian, padding=1))
            gradient = error / error.size
            for layer in reversed(layers):
                gradient = layer.backward(gradient)
                layer.step(0.1)
            if step == 1 or step % 50 == 0:
                print(f"step {step:3}: mean squared error {float((error**2).mean()):.1e}")
        learnt = 8 * cupy.tensordot(layers[1].w.ravel(), layers[0].w[:, 0], 1)
        print(db.asarray(learnt).format("%5.2f"))
    print(f"CuPy's pool holds {cupy.get_default_memory_pool().total_bytes():,} bytes,", end=" ")
    print(f"and dnnbind's {db.memory_info().reserved:,}.")


if __name__ == "__main__":
    try:
        main()
    except (db.DnnbindError, cupy.cuda.runtime.CUDARuntimeError) as error:
        sys.exit(f"embed_cupy.py needs a GPU and cuDNN: {error}")
