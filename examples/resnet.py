"""Classify a photo with a pretrained ResNet, and no framework. Needs the extra "examples".

The weights are a safetensors file of a plain ResNet (18, 34, 50, 101 or 152), named as in timm and
torchvision. They come from the Hugging Face hub, which keeps a copy on disk, or from a local file.
The network is written layer by layer, and `dnnbind.compile` folds and fuses the layers.
"""

import argparse
import itertools
import json
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes  # noqa: F401 - lets NumPy hold weights that are stored as bfloat16
import numpy as np
import safetensors.numpy
from PIL import Image

import dnnbind as db

# "Chelsea" by Stefan van der Walt, CC0, from scikit-image's data.
CAT = Path(__file__).with_name("cat.png")
MODEL, LABELS = "timm/resnet50.a1_in1k", "microsoft/resnet-50"
FILE_SUFFIXES = ".safetensors", ".json", ".pth", ".pt", ".bin"
# How these models were evaluated on ImageNet.
SIZE, CROP = 224, 0.95
MEAN, STD = 255 * np.float32([0.485, 0.456, 0.406]), 255 * np.float32([0.229, 0.224, 0.225])

Weights = dict[str, np.ndarray]
Classifier = Callable[[db.Tensor], db.Tensor]


class Layer(NamedTuple):
    """A convolution and its batch norm."""

    w: db.Tensor
    stride: int
    scale: db.Tensor
    bias: db.Tensor
    mean: db.Tensor
    var: db.Tensor

    def __call__(self, x: db.Tensor) -> db.Tensor:
        """Convolve, and normalize."""
        x = db.conv2d(x, self.w, stride=self.stride, padding=self.w.shape[2] // 2)
        return db.batch_norm(x, mean=self.mean, var=self.var, scale=self.scale, bias=self.bias)


class Block(NamedTuple):
    """Two or three layers, to whose result the input is added."""

    layers: list[Layer]
    #: For an input whose shape differs from the result's.
    shortcut: Layer | None

    def __call__(self, x: db.Tensor) -> db.Tensor:
        """Run the layers, with a ReLU after each. The last ReLU comes after the addition."""
        residual = self.shortcut(x) if self.shortcut else x
        for layer in self.layers[:-1]:
            x = db.activation(layer(x), "relu")
        return db.activation(self.layers[-1](x) + residual, "relu")


class ResNet:
    """The network that the names of the weights spell out, on the default device."""

    def __init__(self, weights: Weights, dtype: str) -> None:
        self.dtype = dtype
        self._unused = {name: w for name, w in weights.items() if "num_batches" not in name}
        self.stem = self._layer("conv1", "bn1", stride=2)
        self.blocks = []
        for stage in (1, 2, 3, 4):
            for i in itertools.count():
                if i and f"layer{stage}.{i}.conv1.weight" not in weights:
                    break
                self.blocks.append(
                    self._block(f"layer{stage}.{i}", 2 if stage > 1 and not i else 1)
                )
        self.fc = db.asarray(self._take("fc.weight", 2), dtype=dtype)
        self.fc_bias = db.asarray(self._take("fc.bias", 1), dtype=dtype)
        if self._unused:
            raise ValueError(f"{min(self._unused)} has no place in one")

    def __call__(self, x: db.Tensor) -> db.Tensor:
        """Return the logits for normalized images, (N, 3, H, W)."""
        x = db.max_pool(db.activation(self.stem(x), "relu"), 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        return db.linear(db.mean(x, (2, 3)), self.fc, bias=self.fc_bias)

    def _block(self, name: str, stride: int) -> Block:
        strides = (1, stride, 1) if f"{name}.conv3.weight" in self._unused else (stride, 1)
        layers = [
            self._layer(f"{name}.conv{i}", f"{name}.bn{i}", s) for i, s in enumerate(strides, 1)
        ]
        if f"{name}.downsample.0.weight" not in self._unused:
            return Block(layers, None)
        return Block(layers, self._layer(f"{name}.downsample.0", f"{name}.downsample.1", stride))

    def _layer(self, conv: str, norm: str, stride: int) -> Layer:
        w = self._take(f"{conv}.weight", 4)
        vectors = [
            self._take(f"{norm}.{name}", 1)
            for name in ("weight", "bias", "running_mean", "running_var")
        ]
        if any(len(vector) != len(w) for vector in vectors):
            raise ValueError(f"the weights of {norm} do not fit the {len(w)} filters of {conv}")
        # A variance can overflow float16, so the vectors of half data stay in float32.
        wide = "float64" if self.dtype == "float64" else "float32"
        vectors = [db.asarray(vector, dtype=wide) for vector in vectors]
        return Layer(db.asarray(w, dtype=self.dtype), stride, *vectors)

    def _take(self, name: str, rank: int) -> np.ndarray:
        if np.ndim(self._unused.get(name)) != rank:
            raise ValueError(
                f"{name}, of {rank} axes, is missing; it has {min(self._unused, default='no more')}"
            )
        return self._unused.pop(name).astype("float32", copy=False)


def locate(source: str, filename: str) -> Path:
    """Return a local file, or the one of that name in a local folder or a model on the hub."""
    path = Path(source, filename) if Path(source).is_dir() else Path(source)
    if path.is_file():
        return path
    is_local = Path(source).exists() or path.suffix in FILE_SUFFIXES
    if is_local or not re.fullmatch(r"[\w-]+/[\w.-]+", source):
        raise FileNotFoundError(f"there is no file {path}, and the hub's names are like {MODEL}")
    import huggingface_hub  # noqa: PLC0415 - a local file starts sooner without it

    try:
        return Path(huggingface_hub.hf_hub_download(source, filename))
    except OSError as error:
        reason = str(error).splitlines()[0]
        raise OSError(f"{source} is no file, and the hub gave no {filename}: {reason}") from error


def load_weights(model: str) -> Weights:
    """Return the arrays of a model by their names."""
    path = locate(model, "model.safetensors")
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    except AttributeError as error:
        raise ValueError(f"{path} holds a type that NumPy lacks: {error}") from error


def load_names(labels: str, classes: int) -> list[str]:
    """Return the classes' names from a config.json. If it has none for them, their numbers."""
    try:
        names = json.loads(locate(labels, "config.json").read_bytes()).get("id2label", {})
        if len(names) != classes:
            raise ValueError(f"it names {len(names)} classes, and the model has {classes}")
        return [names[str(i)] for i in range(classes)]
    except (OSError, AttributeError, LookupError, TypeError, ValueError) as error:
        print(f"no class names from {labels}: {error}", file=sys.stderr)
        return [f"class {i}" for i in range(classes)]


def load_photo(path: Path) -> np.ndarray:
    """Return the middle of a photo as (1, SIZE, SIZE, 3) bytes."""
    photo = Image.fromarray(db.image.imread(path, mode="RGB"))
    side = CROP * min(photo.size)
    left, top = ((length - side) / 2 for length in photo.size)
    middle = left, top, left + side, top + side
    return np.asarray(photo.resize((SIZE, SIZE), Image.Resampling.BICUBIC, middle))[None]


def classifier(network: ResNet) -> Classifier:
    """Return the function from such bytes to the classes' probabilities."""
    mean, var = db.asarray(MEAN), db.asarray(STD**2)

    def classify(pixels: db.Tensor) -> db.Tensor:
        x = db.batch_norm(pixels.to(dtype="float32"), mean=mean, var=var, eps=0)
        return db.softmax(network(x.to(dtype=network.dtype)).to(dtype="float32"))

    return classify


def print_classes(probabilities: np.ndarray, labels: str, dtype: str) -> None:
    """Print the five likeliest classes."""
    if not np.isfinite(probabilities).all():
        raise ValueError(f"the logits are not finite: the weights are damaged, or overflow {dtype}")
    names = load_names(labels, len(probabilities))
    for best in np.argsort(-probabilities)[:5]:
        print(f"{probabilities[best]:6.1%}  {names[best]}", flush=True)


def print_time(classify: Classifier, pixels: db.Tensor, dtype: str) -> None:
    """Print the median time of a call."""
    times = []
    for _ in range(25 if pixels.is_gpu else 1):
        start = db.Event().record()
        classify(pixels)
        times.append(start.elapsed_ms(db.Event().record()))
    print(f"time:   {statistics.median(times):.3f} ms on {pixels.device}, in {dtype}")


def main(image: Path, model: str, labels: str, device: str | None, dtype: str | None) -> None:
    """Print the five likeliest classes, and the time that finding them takes."""
    db.configure(device=device)
    pixels = db.Tensor.from_nhwc(load_photo(image))
    weights, dtype = load_weights(model), dtype or ("float16" if pixels.is_gpu else "float32")
    try:
        classify = db.compile(classifier(ResNet(weights, dtype)), freeze=True)
        (probabilities,) = classify(pixels).numpy()
    except ValueError as error:
        raise ValueError(f"{model} holds no plain ResNet: {error}") from error
    print_classes(probabilities, labels, dtype)
    print_time(classify, pixels, dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=CAT, help="default: a cat")
    parser.add_argument("--model", default=MODEL, help=f"on the hub, or a file; default: {MODEL}")
    parser.add_argument(
        "--labels", default=LABELS, help=f"a config.json; default: that of {LABELS}"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    dtypes = ("float16", "bfloat16", "float32", "float64")
    parser.add_argument("--dtype", choices=dtypes, help="default: float16 on a GPU, else float32")
    try:
        main(**vars(parser.parse_args()))
    except (OSError, ValueError, db.DnnbindError) as error:
        sys.exit(f"{parser.prog}: {error}")
