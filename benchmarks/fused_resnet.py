"""ResNet fused by hand, for plain calls and `capture`: folded batch norms, channels-last filters.

The weights are named as in examples/resnet.py. This module does not import PyTorch.
"""

import itertools
from typing import NamedTuple

import numpy as np

import dnnbind as db

_EPS = 1e-5

Weights = dict[str, np.ndarray]


class Layer(NamedTuple):
    """A convolution, with its batch norm folded into the filter and the bias."""

    w: db.Tensor
    bias: db.Tensor
    stride: int
    padding: int

    def __call__(
        self, x: db.Tensor, residual: db.Tensor | None = None, activation: str | None = "relu"
    ) -> db.Tensor:
        """Convolve, add and activate in one call."""
        return db.conv2d(
            x,
            self.w,
            stride=self.stride,
            padding=self.padding,
            bias=self.bias,
            residual=residual,
            activation=activation,
        )


class Block(NamedTuple):
    """Two or three layers, to whose result the input is added."""

    layers: list[Layer]
    #: For an input whose shape differs from the result's.
    shortcut: Layer | None

    def __call__(self, x: db.Tensor) -> db.Tensor:
        """Run the layers. The last one adds the residual before its ReLU."""
        residual = self.shortcut(x, activation=None) if self.shortcut else x
        for layer in self.layers[:-1]:
            x = layer(x)
        return self.layers[-1](x, residual)


class FusedResNet:
    """The network that the names of the weights spell out, on the default device."""

    def __init__(self, weights: Weights, dtype: str) -> None:
        self.dtype = dtype
        self.stem = _layer(weights, "conv1", "bn1", 2, dtype)
        self.blocks = []
        for stage in (1, 2, 3, 4):
            for i in itertools.count():
                if f"layer{stage}.{i}.conv1.weight" not in weights:
                    break
                stride = 2 if stage > 1 and not i else 1
                self.blocks.append(_block(weights, f"layer{stage}.{i}", stride, dtype))
        self.fc = db.asarray(weights["fc.weight"], dtype=dtype).T
        self.fc_bias = db.asarray(weights["fc.bias"], dtype=dtype)

    def __call__(self, x: db.Tensor) -> db.Tensor:
        """Return the logits for normalized images, (N, 3, H, W). Channels last is the fastest."""
        x = db.max_pool(self.stem(x), 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return db.matmul(db.mean(x, (2, 3)), self.fc, bias=self.fc_bias)


def _block(weights: Weights, name: str, stride: int, dtype: str) -> Block:
    strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
    layers = [
        _layer(weights, f"{name}.conv{i}", f"{name}.bn{i}", each, dtype)
        for i, each in enumerate(strides, 1)
    ]
    if f"{name}.downsample.0.weight" not in weights:
        return Block(layers, None)
    shortcut = _layer(weights, f"{name}.downsample.0", f"{name}.downsample.1", stride, dtype)
    return Block(layers, shortcut)


def _layer(weights: Weights, conv: str, norm: str, stride: int, dtype: str) -> Layer:
    w = weights[f"{conv}.weight"]
    scale, shift, mean, var = (
        weights[f"{norm}.{name}"] for name in ("weight", "bias", "running_mean", "running_var")
    )
    factor = scale / np.sqrt(var + _EPS)
    folded = db.multiply(w, factor[:, None, None, None]).to(dtype=dtype, layout="NHWC")
    bias = db.asarray(shift - mean * factor, dtype=dtype)
    return Layer(folded, bias, stride, padding=w.shape[2] // 2)
