"""The networks in PyTorch with seeded weights, their inputs, and the check of a result."""

import copy
import functools
import itertools
from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.measure import check
from benchmarks.networks.plain import NETWORKS, UNET_GROUPS, UNET_WIDTHS

_UNET_CLASSES = 2
# The last scales of residual branches. They are small in trained networks too.
_BRANCH_SCALES, _BRANCH_GAIN = ("bn3.weight", "gamma"), 0.3
# Relative to the largest output.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class UNet(nn.Module):
    """A U-Net with group norm, SiLU and bilinear upsampling."""

    def __init__(self) -> None:
        super().__init__()
        down, up = itertools.pairwise((3, *UNET_WIDTHS)), itertools.pairwise(UNET_WIDTHS[::-1])
        self.down = nn.ModuleList(_double_conv(before, width) for before, width in down)
        self.up = nn.ModuleList(_double_conv(below + width, width) for below, width in up)
        self.head = nn.Conv2d(UNET_WIDTHS[0], _UNET_CLASSES, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the logits of each pixel. The sides of `x` are multiples of 8."""
        skips = []
        for level, block in enumerate(self.down):
            x = block(functional.max_pool2d(x, 2) if level else x)
            skips.append(x)
        skips.pop()
        for block in self.up:
            x = functional.interpolate(x, scale_factor=2, mode="bilinear")
            x = block(torch.cat([x, skips.pop()], 1))
        return self.head(x)


def _double_conv(channels: int, width: int) -> nn.Module:
    def layer(channels: int) -> nn.Module:
        conv, norm = nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(UNET_GROUPS, width)
        return nn.Sequential(OrderedDict(conv=conv, norm=norm, activation=nn.SiLU()))

    return nn.Sequential(layer(channels), layer(width))


def seeded_module(name: str, device: str, dtype: str, size: int) -> nn.Module:
    """Return a channels-last module for inference, whose weights are the same on every device."""
    module = copy.deepcopy(_seeded(name, None if NETWORKS[name].takes_any_size else size))
    return module.to(device, getattr(torch, dtype), memory_format=torch.channels_last)


def weights_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return copies of the weights in row-major order, as a checkpoint has them."""
    return {
        key: w.clone(memory_format=torch.contiguous_format)
        for key, w in module.state_dict().items()
        if w.is_floating_point()
    }


def images(batch: int, size: int, device: str, dtype: str) -> torch.Tensor:
    """Return seeded channels-last images: noise on smooth blotches, which outlast the pooling."""
    generator = torch.Generator().manual_seed(batch)
    blotches = torch.randn(batch, 3, 3, 3, generator=generator)
    x = 0.5 * torch.randn(batch, size, size, 3, generator=generator).movedim(3, 1)
    x += functional.interpolate(blotches, size, mode="bilinear")
    return x.to(device, getattr(torch, dtype))


def reference(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Return the module's result in float32, with TF32 off."""
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
        return copy.deepcopy(module).float()(x.float())


def check_result(actual: Any, expected: torch.Tensor, dtype: str | None = None) -> None:
    """Stop unless an array is as close to the `reference` as `dtype`, or else its own, allows."""
    actual = actual if isinstance(actual, torch.Tensor) else torch.from_dlpack(actual)
    if actual.shape != expected.shape:
        raise SystemExit(f"wrong result: of shape {actual.shape}, not {expected.shape}")
    tolerance = _TOLERANCE[getattr(torch, dtype) if dtype else actual.dtype]
    check(actual.to(expected.device), expected.double(), tolerance)


@functools.cache
def _seeded(name: str, fixed_size: int | None) -> nn.Module:
    if name == "unet":
        module = UNet()
    else:
        import timm  # noqa: PLC0415 - the U-Net and the other suites run without it

        module = timm.create_model(name, **({"img_size": fixed_size} if fixed_size else {}))
    module.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for key, parameter in module.named_parameters():
        if key.endswith("weight") and parameter.ndim > 1:
            parameter.normal_(0, parameter[0].numel() ** -0.5, generator=generator)
        elif key.endswith(("weight", "gamma")):
            gain = _BRANCH_GAIN if key.endswith(_BRANCH_SCALES) else 1
            parameter.uniform_(0.7 * gain, 1.3 * gain, generator=generator)
        else:
            parameter.normal_(0, 0.1, generator=generator)
    _calibrate(module, generator)
    return module


def _calibrate(module: nn.Module, generator: torch.Generator) -> None:
    """Draw each batch norm's statistics around the size of its input, so that none drifts.

    The true statistics of each channel would make a random network amplify rounding errors.
    """

    def draw(norm: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        power = float(inputs[0].square().mean())
        norm.running_mean.normal_(0, 0.1 * power**0.5, generator=generator)
        norm.running_var.uniform_(0.7 * power, 1.3 * power, generator=generator)

    norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(draw) for norm in norms]
    if hooks:
        module(images(4, 224, "cpu", "float32"))
    for hook in hooks:
        hook.remove()
