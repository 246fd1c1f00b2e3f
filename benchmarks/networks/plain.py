"""The networks in dnnbind, one call for each layer, with nothing fused or folded by hand.

Each takes the weights under the names of its PyTorch module's ``state_dict``.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import dnnbind as db

Weights = dict[str, db.Tensor]

UNET_WIDTHS, UNET_GROUPS = (32, 64, 128, 256), 8
_VIT_HEADS = 12
# timm's, for the layer norms of ConvNeXt and ViT.
_LAYER_NORM_EPS = 1e-6


def mobilenet(w: Weights, x: db.Tensor) -> db.Tensor:
    """MobileNetV3-Large."""
    x = db.activation(_batch_norm(w, "bn1", _conv(w, "conv_stem", x, 2)), "hardswish")
    for stage, first_stride in enumerate((1, 2, 2, 2, 1, 2)):
        activation = "relu" if stage < 3 else "hardswish"
        for block, stride in _blocks(w, f"blocks.{stage}", first_stride):
            x = _inverted_residual(w, block, x, stride, activation, gate=("relu", "hardsigmoid"))
    x = _batch_norm(w, "blocks.6.0.bn1", _conv(w, "blocks.6.0.conv", x))
    x = db.mean(db.activation(x, "hardswish"), (2, 3), keepdims=True)
    x = db.activation(_conv(w, "conv_head", x), "hardswish")
    return _linear(w, "classifier", x.reshape(x.shape[:2]))


def efficientnet(w: Weights, x: db.Tensor) -> db.Tensor:
    """EfficientNet-B0."""
    x = db.activation(_batch_norm(w, "bn1", _conv(w, "conv_stem", x, 2)), "silu")
    for stage, first_stride in enumerate((1, 2, 2, 2, 1, 2, 1)):
        for block, stride in _blocks(w, f"blocks.{stage}", first_stride):
            x = _inverted_residual(w, block, x, stride, "silu", gate=("silu", "sigmoid"))
    x = db.activation(_batch_norm(w, "bn2", _conv(w, "conv_head", x)), "silu")
    return _linear(w, "classifier", db.mean(x, (2, 3)))


def _inverted_residual(
    w: Weights, block: str, x: db.Tensor, stride: int, activation: str, gate: tuple[str, str]
) -> db.Tensor:
    """Run an MBConv block. A network's first block has no expansion, and so other names."""
    expands = f"{block}.conv_pwl.weight" in w
    norms = (f"{block}.bn{i}" for i in itertools.count(1))
    y = x
    if expands:
        y = db.activation(_batch_norm(w, next(norms), _conv(w, f"{block}.conv_pw", y)), activation)
    y = _conv(w, f"{block}.conv_dw", y, stride)
    y = db.activation(_batch_norm(w, next(norms), y), activation)
    if f"{block}.se.conv_reduce.weight" in w:
        y = _squeeze_excite(w, f"{block}.se", y, *gate)
    y = _conv(w, f"{block}.conv_pwl" if expands else f"{block}.conv_pw", y)
    y = _batch_norm(w, next(norms), y)
    return x + y if stride == 1 and y.shape == x.shape else y


def _squeeze_excite(w: Weights, name: str, x: db.Tensor, inner: str, outer: str) -> db.Tensor:
    gate = db.mean(x, (2, 3), keepdims=True)
    gate = db.activation(_conv(w, f"{name}.conv_reduce", gate), inner)
    gate = db.activation(_conv(w, f"{name}.conv_expand", gate), outer)
    return x * gate


def convnext(w: Weights, x: db.Tensor) -> db.Tensor:
    """ConvNeXt."""
    x = _layer_norm(w, "stem.1", _patch_conv(w, "stem.0", x), axis=1)
    for stage in _children(w, "stages"):
        if f"{stage}.downsample.1.weight" in w:
            x = _layer_norm(w, f"{stage}.downsample.0", x, axis=1)
            x = _patch_conv(w, f"{stage}.downsample.1", x)
        for block in _children(w, f"{stage}.blocks"):
            y = _conv(w, f"{block}.conv_dw", x).permute(0, 2, 3, 1)
            y = _mlp(w, f"{block}.mlp", _layer_norm(w, f"{block}.norm", y))
            x = x + (y * w[f"{block}.gamma"]).permute(0, 3, 1, 2)
    return _linear(w, "head.fc", _layer_norm(w, "head.norm", db.mean(x, (2, 3))))


def vit(w: Weights, x: db.Tensor) -> db.Tensor:
    """ViT-Base."""
    patches = _patch_conv(w, "patch_embed.proj", x)
    batch, width = patches.shape[:2]
    patches = patches.permute(0, 2, 3, 1).reshape(batch, -1, width)
    x = db.concat([db.broadcast_to(w["cls_token"], (batch, 1, width)), patches], axis=1)
    x = x + w["pos_embed"]
    for block in _children(w, "blocks"):
        x = x + _self_attention(w, f"{block}.attn", _layer_norm(w, f"{block}.norm1", x))
        x = x + _mlp(w, f"{block}.mlp", _layer_norm(w, f"{block}.norm2", x))
    return _linear(w, "head", _layer_norm(w, "norm", x)[:, 0])


def _self_attention(w: Weights, name: str, x: db.Tensor) -> db.Tensor:
    qkv = _linear(w, f"{name}.qkv", x).reshape(*x.shape[:2], 3, _VIT_HEADS, -1)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    return _linear(w, f"{name}.proj", db.attention(q, k, v).permute(0, 2, 1, 3).reshape(x.shape))


def _mlp(w: Weights, name: str, x: db.Tensor) -> db.Tensor:
    return _linear(w, f"{name}.fc2", db.activation(_linear(w, f"{name}.fc1", x), "gelu"))


def unet(w: Weights, x: db.Tensor) -> db.Tensor:
    """U-Net with group norm, SiLU and bilinear upsampling."""
    skips = []
    for level, block in enumerate(_children(w, "down")):
        x = _double_conv(w, block, db.max_pool(x, 2) if level else x)
        skips.append(x)
    for block, skip in zip(_children(w, "up"), reversed(skips[:-1]), strict=True):
        x = _double_conv(w, block, db.concat([db.resize(x, skip.shape[2:]), skip], axis=1))
    return _conv(w, "head", x)


def _double_conv(w: Weights, block: str, x: db.Tensor) -> db.Tensor:
    for layer in _children(w, block):
        scale, bias = w[f"{layer}.norm.weight"], w[f"{layer}.norm.bias"]
        x = db.group_norm(_conv(w, f"{layer}.conv", x), UNET_GROUPS, scale=scale, bias=bias)
        x = db.activation(x, "silu")
    return x


def resnet(w: Weights, x: db.Tensor) -> db.Tensor:
    """ResNet with bottleneck blocks."""
    x = db.activation(_batch_norm(w, "bn1", _conv(w, "conv1", x, 2)), "relu")
    x = db.max_pool(x, 3, stride=2, padding=1)
    for stage, first_stride in enumerate((1, 2, 2, 2), 1):
        for block, stride in _blocks(w, f"layer{stage}", first_stride):
            x = _bottleneck(w, block, x, stride)
    return _linear(w, "fc", db.mean(x, (2, 3)))


def _bottleneck(w: Weights, block: str, x: db.Tensor, stride: int) -> db.Tensor:
    y = _batch_norm(w, f"{block}.bn1", _conv(w, f"{block}.conv1", x))
    y = db.activation(y, "relu")
    y = _batch_norm(w, f"{block}.bn2", _conv(w, f"{block}.conv2", y, stride))
    y = db.activation(y, "relu")
    y = _batch_norm(w, f"{block}.bn3", _conv(w, f"{block}.conv3", y))
    if f"{block}.downsample.0.weight" in w:
        x = _batch_norm(w, f"{block}.downsample.1", _conv(w, f"{block}.downsample.0", x, stride))
    return db.activation(x + y, "relu")


def _children(w: Weights, name: str) -> list[str]:
    """Return the names of a numbered container's modules, in order."""
    prefix = f"{name}."
    numbers = {key.removeprefix(prefix).split(".")[0] for key in w if key.startswith(prefix)}
    return [f"{name}.{i}" for i in range(len(numbers))]


def _blocks(w: Weights, stage: str, first_stride: int) -> Iterator[tuple[str, int]]:
    """Yield the name and the stride of each block of a stage."""
    for i, block in enumerate(_children(w, stage)):
        yield block, 1 if i else first_stride


def _conv(w: Weights, name: str, x: db.Tensor, stride: int = 1) -> db.Tensor:
    """Convolve with half a filter of padding, in as many groups as the filter's shape implies."""
    weight, bias = w[f"{name}.weight"], w.get(f"{name}.bias")
    padding, groups = weight.shape[2] // 2, x.shape[1] // weight.shape[1]
    return db.conv2d(x, weight, stride=stride, padding=padding, groups=groups, bias=bias)


def _patch_conv(w: Weights, name: str, x: db.Tensor) -> db.Tensor:
    """Convolve with windows that do not overlap."""
    weight = w[f"{name}.weight"]
    return db.conv2d(x, weight, stride=weight.shape[2:], bias=w[f"{name}.bias"])


def _batch_norm(w: Weights, name: str, x: db.Tensor) -> db.Tensor:
    mean, var = w[f"{name}.running_mean"], w[f"{name}.running_var"]
    return db.batch_norm(x, mean=mean, var=var, scale=w[f"{name}.weight"], bias=w[f"{name}.bias"])


def _layer_norm(w: Weights, name: str, x: db.Tensor, axis: int = -1) -> db.Tensor:
    scale, bias = w[f"{name}.weight"], w[f"{name}.bias"]
    return db.layer_norm(x, axis=axis, scale=scale, bias=bias, eps=_LAYER_NORM_EPS)


def _linear(w: Weights, name: str, x: db.Tensor) -> db.Tensor:
    return db.linear(x, w[f"{name}.weight"], bias=w[f"{name}.bias"])


class Network(NamedTuple):
    """A network's function, and the images that it is measured on."""

    forward: Callable[[Weights, db.Tensor], db.Tensor]
    size: int = 224
    #: False where the weights fix the size of the image.
    takes_any_size: bool = True

    def bind(self, weights: Weights) -> Callable[[db.Tensor], db.Tensor]:
        """Return the network as a function of the images alone."""
        return lambda x: self.forward(weights, x)


#: By timm's names, except for the U-Net.
NETWORKS = {
    "mobilenetv3_large_100": Network(mobilenet),
    "efficientnet_b0": Network(efficientnet),
    "convnext_tiny": Network(convnext),
    "vit_base_patch16_224": Network(vit, takes_any_size=False),
    "unet": Network(unet, size=256),
    "resnet50": Network(resnet),
}
