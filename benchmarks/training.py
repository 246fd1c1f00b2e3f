"""Eager training with `integrations.torch.convert`, beside the same model as it was."""

import copy
import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.measure import FORMATS, Work, check, heading, line, queued_microseconds, verdict
from benchmarks.networks.modules import UNet
from dnnbind.integrations.torch import convert

#: The batch, the side of an image, and the target.
_NETWORKS = {
    "resnet50": (32, 224, 0.95),
    "mobilenetv2_100": (32, 224, 0.95),
    "vit_small_patch16_224": (128, 224, 0.95),
    "unet": (8, 256, 1.5),
}
#: Each takes the number of channels.
_LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "GroupNorm": lambda channels: nn.GroupNorm(32, channels),
    "Upsample, bilinear": lambda _: nn.Upsample(scale_factor=2, mode="bilinear"),
    "Upsample, nearest": lambda _: nn.Upsample(scale_factor=2),
    "MaxPool2d, 3 by 2": lambda _: nn.MaxPool2d(3, 2, 1),
    "MaxPool2d, 2": lambda _: nn.MaxPool2d(2),
    "AvgPool2d, 2": lambda _: nn.AvgPool2d(2),
}
_POWERS = range(22, 28)


def steps() -> None:
    """Time whole steps of SGD under float16 autocast, with channels last."""
    if not importlib.util.find_spec("timm"):
        print("\nThe suite is skipped: it needs timm.")
        return
    import timm  # noqa: PLC0415

    heading("A training step (ms)", "converted", "everything", "PyTorch", "ratio", "ratio")
    ratios = {}
    for name, (batch, side, _) in _NETWORKS.items():
        torch.manual_seed(0)
        model = UNet() if name == "unet" else timm.create_model(name)
        model.to("cuda", memory_format=torch.channels_last)
        x = torch.randn(batch, side, side, 3, device="cuda").permute(0, 3, 1, 2)
        models = [convert(copy.deepcopy(model), everything=each) for each in (False, True)]
        works = [_step(each, x) for each in (*models, model)]
        *losses, expected = ([work() for _ in range(3)][-1] for work in works)
        for loss in losses:
            check(loss, expected.double(), 2e-2)
        *ours, theirs = (each / 1e3 for each in queued_microseconds(works, 5, 7))
        line(f"{name}, batch {batch}", *ours, theirs, *(theirs / each for each in ours))
        ratios[name] = theirs / ours[0]
    for name, ratio in ratios.items():
        verdict(name, ratio, _NETWORKS[name][2])


def _step(model: nn.Module, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def step() -> torch.Tensor:
        with torch.autocast("cuda"):
            y = model(x)
            loss = nn.functional.cross_entropy(y, torch.zeros_like(y[:, 0], dtype=torch.int64))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def layers() -> None:
    """Time single layers, host included. `convert`'s thresholds come from these ratios."""
    title = "PyTorch's time over dnnbind's, forward / with backward, by the input's elements"
    for dtype in (torch.float16, torch.float32):
        heading(f"{title}, {dtype}", *(f"2^{power}" for power in _POWERS))
        for name, make in _LAYERS.items():
            for layout, memory_format in FORMATS.items():
                xs = (torch.randn(2**n >> 19, 128, 64, 64, device="cuda") for n in _POWERS)
                inputs = (x.to(dtype, memory_format=memory_format) for x in xs)
                line(f"{name}, {layout}", *(_ratios(make(128), x) for x in inputs))
        for width in (128, 1024):
            xs = (torch.randn(2**n // width, width, device="cuda", dtype=dtype) for n in _POWERS)
            line(f"LayerNorm, {width}", *(_ratios(nn.LayerNorm(width), x) for x in xs))


def _ratios(layer: nn.Module, x: torch.Tensor) -> str:
    layers = convert(copy.deepcopy(layer).to(x), everything=True), layer.to(x)
    check(layers[0](x).detach(), layer(x).detach().double())
    forward = [functools.partial(torch.no_grad()(each), x) for each in layers]
    both = [_with_backward(each, x.detach().requires_grad_()) for each in layers]
    times = queued_microseconds([*forward, *both], 4, 3)
    return f"{times[1] / times[0]:.1f}/{times[3] / times[2]:.1f}"


def _with_backward(layer: nn.Module, x: torch.Tensor) -> Work:
    dy, leaves = torch.randn_like(layer(x)), [x, *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x), leaves, dy)
