"""ResNet-50 in float16 NHWC with seeded weights: fused by hand, beside PyTorch."""

import functools
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch

import dnnbind as db
from benchmarks import torch_resnet
from benchmarks.fused_resnet import FusedResNet
from benchmarks.measure import (
    Work,
    check,
    heading,
    line,
    pytorch,
    queued_microseconds,
    verdict,
)
from benchmarks.startup import best_starts
from examples.resnet import CAT

BATCHES = 1, 32
# Of the largest logit, after 53 layers in float16.
_TOLERANCE = 5e-3
# Photos' sides: 6 heights by 8 widths.
_SIZES = [(height, width) for height in range(168, 312, 24) for width in range(160, 320, 20)]

_OURS = """
import dnnbind as db
from benchmarks.fused_resnet import FusedResNet
from examples import resnet
db.configure(device="cuda")
pixels = db.Tensor.from_nhwc(resnet.load_photo(resnet.CAT))
network = FusedResNet(resnet.load_weights({folder!r}), "float16")
graph = db.capture(resnet.classifier(network), pixels)
resnet.print_classes(graph().numpy()[0], {folder!r}, "float16")
"""
_THEIRS = """
import numpy as np, safetensors.numpy, torch
from PIL import Image
from benchmarks import torch_resnet
photo = Image.open({photo!r}).convert("RGB")
side = 0.95 * min(photo.size)
left, top = ((length - side) / 2 for length in photo.size)
photo = photo.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
pixels = (np.asarray(photo) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
x = torch.from_numpy(pixels[None]).to("cuda", torch.float16).permute(0, 3, 1, 2)
weights = safetensors.numpy.load_file({folder!r} + "/model.safetensors")
logits = torch_resnet.folded(weights, "cuda", torch.float16)(x)
print(logits.softmax(1).argmax().item(), flush=True)
"""


def _networks() -> tuple[torch_resnet.Weights, FusedResNet, Work]:
    weights = torch_resnet.seeded_resnet50()
    theirs = torch_resnet.folded(weights, "cuda", torch.float16)
    return weights, FusedResNet(weights, "float16"), theirs


def _images(batch: int, height: int = 224, width: int = 224) -> torch.Tensor:
    return torch.randn(batch, height, width, 3, device="cuda").half().movedim(3, 1)


def plain() -> None:
    """Time plain calls on images of one size."""
    weights, ours, theirs = _networks()
    heading("ResNet-50, plain calls (µs)", "dnnbind", "eager", "ratio")
    ratios = []
    for x in map(_images, BATCHES):
        works = functools.partial(ours, db.asarray(x, copy=True)), functools.partial(theirs, x)
        times = queued_microseconds(works, calls=20)
        check(torch.from_dlpack(works[0]()), torch_resnet.exact(weights, x), _TOLERANCE)
        ratios.append(times[1] / times[0])
        line(f"batch {len(x)}", *times, ratios[-1])
    verdict("batch 1", ratios[0], 2.3)


def sizes() -> None:
    """Time single images of many sizes, each to its finished logits: a first lap, and a second."""
    weights, ours, theirs = _networks()
    images = [_images(1, *size) for size in _SIZES]
    contenders = [(ours, [db.asarray(x, copy=True) for x in images]), (theirs, images)]
    ours(db.asarray(x := _images(1, 128, 128), copy=True))  # which loads the libraries
    theirs(x)
    heading(f"ResNet-50 on {len(images)} image sizes (µs)", "dnnbind", "eager", "ratio")
    ratios = []
    for name in ("a size never seen", "the second lap"):
        times = [statistics.mean(_lap(*each)) * 1e6 for each in contenders]
        ratios.append(times[1] / times[0])
        line(name, *times, ratios[-1])
    for x, own in list(zip(images, contenders[0][1], strict=True))[::7]:
        check(torch.from_dlpack(ours(own)), torch_resnet.exact(weights, x), _TOLERANCE)
    verdict("a size never seen", ratios[0], 0.9)
    verdict("the second lap", ratios[1], 1.5)


def _lap(network: Work, images: list[Any]) -> list[float]:
    spans = []
    for x in images:
        torch.cuda.synchronize()
        start = time.perf_counter()
        network(x)
        torch.cuda.synchronize()
        spans.append(time.perf_counter() - start)
    return spans


def graphs() -> None:
    """Time the network as one CUDA graph."""
    weights, ours, theirs = _networks()
    columns = "dnnbind", "tuned", "eager", "compiled", "ratio", "tuned"
    heading("ResNet-50, as one CUDA graph (µs)", *columns)
    peers = theirs, torch.compile(theirs, dynamic=False, fullgraph=True)
    ratios = [
        _captured(ours, peers, x, torch_resnet.exact(weights, x)) for x in map(_images, BATCHES)
    ]
    for batch, ratio in zip(BATCHES, ratios, strict=True):
        verdict(f"batch {batch}, against torch.compile", ratio, 1.05)


def _captured(
    ours: FusedResNet, peers: tuple[Work, Work], x: torch.Tensor, exact: torch.Tensor
) -> float:
    graphs = [db.capture(ours, x)]
    with db.options(autotune=True):
        graphs.append(db.capture(ours, x))
    theirs = []
    for peer in peers:
        check(peer(x), exact, _TOLERANCE)
        theirs += pytorch(functools.partial(peer, x), calls=1)
    current = torch.cuda.current_stream()
    works = [functools.partial(graph, stream=current) for graph in graphs]
    times = queued_microseconds([*works, *(graph.replay for graph in theirs)], calls=20, repeats=15)
    for graph in graphs:
        check(torch.from_dlpack(graph()), exact, _TOLERANCE)
    eager, compiled = min(times[2:4]), min(times[4:])
    line(f"batch {len(x)}", *times[:2], eager, compiled, *(compiled / own for own in times[:2]))
    return compiled / times[0]


def first_prediction() -> None:
    """Time fresh interpreters that load the weights from a file, and classify a photo."""
    with tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(torch_resnet.seeded_resnet50(), f"{folder}/model.safetensors")
        names = {"id2label": {i: str(i) for i in range(1000)}}
        Path(folder, "config.json").write_text(json.dumps(names))
        scripts = (script.format(folder=folder, photo=str(CAT)) for script in (_OURS, _THEIRS))
        ours, theirs = best_starts(*scripts)
    if ours.answer.split()[-1:] != theirs.answer.split()[-1:]:
        raise SystemExit(f"wrong result: {ours.answer!r}, and PyTorch's {theirs.answer!r}")
    heading("ResNet-50, from the start of a process", "dnnbind", "eager", "ratio")
    names = "to the first prediction (s)", "peak on the host (MiB)", "peak on the GPU (MiB)"
    for name, own, peer in zip(names, ours[:3], theirs[:3], strict=True):
        line(name, own, peer, peer / own)
