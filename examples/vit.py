"""Classify a photo with a pretrained vision transformer, and no framework.

Needs the extra "examples". The model is a ViTForImageClassification as transformers saves it: a
name on the Hugging Face hub, which keeps a copy on disk, or a local folder.
The network is written layer by layer, and `dnnbind.compile` merges and fuses the layers.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from resnet import CAT, Weights, load_weights, locate, print_classes, print_time

import dnnbind as db

MODEL = "google/vit-base-patch16-224"
PROJECTIONS = "query", "key", "value"


class ViT:
    """The network of a config.json and its weights, on the default device."""

    def __init__(self, config: dict[str, Any], weights: Weights, dtype: str) -> None:
        self.heads, self.eps = config["num_attention_heads"], config["layer_norm_eps"]
        self.size, self.activation = config["image_size"], config["hidden_act"]
        self.dtype = dtype
        self.layers = [f"vit.encoder.layer.{i}" for i in range(config["num_hidden_layers"])]
        self.weights = {name: db.asarray(w, dtype=dtype) for name, w in weights.items()}

    def __call__(self, images: db.Tensor) -> db.Tensor:
        """Return the logits for normalized images, (N, 3, size, size)."""
        x = self._embed(images)
        for layer in self.layers:
            attended = self._attend(self._norm(x, f"{layer}.layernorm_before"), layer)
            x = x + self._linear(attended, f"{layer}.attention.output.dense")
            hidden = self._norm(x, f"{layer}.layernorm_after")
            hidden = self._linear(hidden, f"{layer}.intermediate.dense")
            x = x + self._linear(db.activation(hidden, self.activation), f"{layer}.output.dense")
        return self._linear(self._norm(x[:, 0], "vit.layernorm"), "classifier")

    def classify(self, pixels: db.Tensor) -> db.Tensor:
        """Return the classes' probabilities for (N, 3, H, W) bytes."""
        return db.softmax(self(self.prepare(pixels)).to(dtype="float32"))

    def prepare(self, pixels: db.Tensor) -> db.Tensor:
        """Turn (N, 3, H, W) bytes of any size into what the network was trained on: -1 to 1."""
        resized = db.resize(pixels, self.size, antialias=True, dtype="float32")
        return (resized / 127.5 - 1).to(dtype=self.dtype)

    def _embed(self, images: db.Tensor) -> db.Tensor:
        """Return the class token and a token for each patch, as (N, tokens, width)."""
        w, bias = self._pair("vit.embeddings.patch_embeddings.projection")
        patches = db.conv2d(images, w, stride=w.shape[2:], bias=bias).permute(0, 2, 3, 1)
        count, *_, width = patches.shape
        first = db.broadcast_to(self.weights["vit.embeddings.cls_token"], (count, 1, width))
        tokens = db.concat([first, patches.reshape(count, -1, width)], axis=1)
        return tokens + self.weights["vit.embeddings.position_embeddings"]

    def _attend(self, x: db.Tensor, layer: str) -> db.Tensor:
        projections = (self._linear(x, f"{layer}.attention.attention.{p}") for p in PROJECTIONS)
        q, k, v = (p.reshape(*x.shape[:2], self.heads, -1).permute(0, 2, 1, 3) for p in projections)
        return db.attention(q, k, v).permute(0, 2, 1, 3).reshape(x.shape)

    def _linear(self, x: db.Tensor, name: str) -> db.Tensor:
        w, bias = self._pair(name)
        return db.linear(x, w, bias=bias)

    def _norm(self, x: db.Tensor, name: str) -> db.Tensor:
        scale, bias = self._pair(name)
        return db.layer_norm(x, scale=scale, bias=bias, eps=self.eps)

    def _pair(self, name: str) -> tuple[db.Tensor, db.Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]


def load_config(model: str) -> dict[str, Any]:
    """Return a model's config.json."""
    path = locate(model, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is no JSON file; give a model's folder: {error}") from error
    if not isinstance(config, dict) or config.get("model_type") != "vit":
        raise ValueError(f"{model} holds no ViT: its config.json lacks the model_type 'vit'")
    return config


def main(image: Path, model: str, device: str | None, dtype: str | None) -> None:
    """Print the five likeliest classes, and the time from the photo's bytes to them."""
    db.configure(device=device)
    pixels = db.Tensor.from_nhwc(db.image.imread(image, mode="RGB")[None])
    dtype = dtype or ("float16" if pixels.is_gpu else "float32")
    try:
        network = ViT(load_config(model), load_weights(model), dtype)
        classify = db.compile(network.classify, freeze=True)
        (probabilities,) = classify(pixels).numpy()
    except KeyError as error:
        raise ValueError(f"{model} holds no ViT classifier: it lacks {error}") from error
    print_classes(probabilities, model, dtype)
    print_time(classify, pixels, dtype)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=CAT, help="default: a cat")
    parser.add_argument("--model", default=MODEL, help=f"on the hub, or a folder; default: {MODEL}")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    dtypes = ("float16", "bfloat16", "float32", "float64")
    parser.add_argument("--dtype", choices=dtypes, help="default: float16 on a GPU, else float32")
    try:
        main(**vars(parser.parse_args()))
    except (OSError, ValueError, db.DnnbindError) as error:
        sys.exit(f"{parser.prog}: {error}")
