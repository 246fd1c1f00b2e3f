"""ResNet in PyTorch alone: the peer of `fused_resnet`, and the reference for the tests."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

Weights = dict[str, np.ndarray]
#: Takes the names of a convolution and its batch norm, the input and the stride.
Layer = Callable[[str, str, torch.Tensor, int], torch.Tensor]

_VECTORS = "running_mean", "running_var", "weight", "bias"


def seeded_resnet50(seed: int = 0) -> Weights:
    """Return random weights that keep the activations at a trained network's size."""
    rng, weights = np.random.default_rng(seed), {}

    def add(conv: str, norm: str, filters: int, channels: int, taps: int, gain: float = 1) -> None:
        shape, spread = (filters, channels, taps, taps), math.sqrt(2 / channels) / taps
        weights[f"{conv}.weight"] = spread * rng.standard_normal(shape, "float32")
        (mean, bias), (var, scale) = (
            rng.uniform(*span, (2, filters)) for span in ((-0.1, 0.1), (0.7, 1.3))
        )
        for name, vector in zip(_VECTORS, (mean, var, gain * scale, bias), strict=True):
            weights[f"{norm}.{name}"] = vector

    add("conv1", "bn1", channels := 64, 3, 7)
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        width = 32 << stage
        add(*(f"layer{stage}.0.downsample.{i}" for i in (0, 1)), 4 * width, channels, 1, 0.7)
        for name in (f"layer{stage}.{i}" for i in range(blocks)):
            add(f"{name}.conv1", f"{name}.bn1", width, channels, 1)
            add(f"{name}.conv2", f"{name}.bn2", width, width, 3)
            add(f"{name}.conv3", f"{name}.bn3", channels := 4 * width, width, 1, 0.3)
    weights["fc.weight"] = rng.normal(0, channels**-0.5, (1000, channels))
    weights["fc.bias"] = rng.normal(0, 0.1, 1000)
    return {name: values.astype("float32") for name, values in weights.items()}


def exact(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    """Return the logits in float64, with each batch norm as a step of its own."""
    tensors = {name: torch.tensor(w).to(x.device, torch.float64) for name, w in weights.items()}

    def layer(conv: str, norm: str, x: torch.Tensor, stride: int) -> torch.Tensor:
        w = tensors[f"{conv}.weight"]
        y = functional.conv2d(x, w, None, stride, w.shape[2] // 2)
        return functional.batch_norm(y, *(tensors[f"{norm}.{name}"] for name in _VECTORS))

    return _logits(tensors, layer, x.double())


def folded(weights: Weights, device: str, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """Return the network as it is deployed: channels last, and with the batch norms folded."""
    tensors = {name: torch.from_numpy(w).to(device) for name, w in weights.items()}
    for norm in [name.removesuffix(".running_var") for name in weights if name.endswith("_var")]:
        conv = norm.replace("bn", "conv").replace("downsample.1", "downsample.0")
        mean, var, scale, bias = (tensors.pop(f"{norm}.{name}") for name in _VECTORS)
        factor = scale * torch.rsqrt(var + 1e-5)
        w = tensors[f"{conv}.weight"] * factor[:, None, None, None]
        tensors[f"{conv}.weight"] = w.to(dtype, memory_format=torch.channels_last)
        tensors[f"{conv}.bias"] = bias - mean * factor
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}

    def layer(conv: str, norm: str, x: torch.Tensor, stride: int) -> torch.Tensor:
        w = tensors[f"{conv}.weight"]
        return functional.conv2d(x, w, tensors[f"{conv}.bias"], stride, w.shape[2] // 2)

    return lambda x: _logits(tensors, layer, x)


def _logits(tensors: dict[str, torch.Tensor], layer: Layer, x: torch.Tensor) -> torch.Tensor:
    x = functional.max_pool2d(layer("conv1", "bn1", x, 2).relu_(), 3, 2, 1)
    for stage in range(1, 5):
        block = 0
        while f"{(name := f'layer{stage}.{block}')}.conv1.weight" in tensors:
            stride, shortcut = 2 if stage > 1 and block == 0 else 1, x
            if f"{name}.downsample.0.weight" in tensors:
                shortcut = layer(f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
            last = 3 if f"{name}.conv3.weight" in tensors else 2
            for i in range(1, last + 1):  # the first 3x3 layer has the stride
                x = layer(f"{name}.conv{i}", f"{name}.bn{i}", x, stride if i == last - 1 else 1)
                x = (x.add_(shortcut) if i == last else x).relu_()
            block += 1
    return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])
