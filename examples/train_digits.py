"""Train a small CNN with dnnbind's gradients alone. Needs the extra "examples".

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository (CC BY 4.0): 1,797 images of 8x8 pixels.
"""

import argparse
import math
import sys

import numpy as np
from sklearn.datasets import load_digits
from tqdm import tqdm

import dnnbind as db

BATCH, HELD_OUT = 32, 357
RATE, MOMENTUM = 0.03, 0.9
# The share of each batch in the running statistics.
AVERAGING = 0.1


class Parameter:
    """Values that learn by gradient descent with momentum."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = db.asarray(values, dtype="float32")
        self.velocity = db.zeros(values.shape)

    def step(self, gradient: db.Tensor, rate: db.Tensor) -> None:
        """Move against the gradient."""
        db.add(MOMENTUM * self.velocity, gradient, out=self.velocity)
        self.values -= rate * self.velocity


def random_weights(rng: np.random.Generator, shape: tuple[int, ...]) -> Parameter:
    """Return weights that keep the variance of a ReLU network's values."""
    return Parameter(rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape))


class Block:
    """A 3x3 convolution, a batch norm and a ReLU."""

    def __init__(self, rng: np.random.Generator, channels: int, filters: int) -> None:
        self.w = random_weights(rng, (filters, channels, 3, 3))
        self.scale, self.bias = Parameter(np.ones(filters)), Parameter(np.zeros(filters))
        self.affine = {"scale": self.scale.values, "bias": self.bias.values}
        self.mean, self.var = db.zeros(filters), db.full(filters, 1.0)

    def forward(self, x: db.Tensor, training: bool) -> db.Tensor:
        """In training, use the batch's statistics, and remember what `backward` needs."""
        self.x, self.z = x, db.conv2d(x, self.w.values, padding=1)
        if not training:
            y = db.batch_norm(self.z, mean=self.mean, var=self.var, **self.affine)
            return db.activation(y, "relu")
        y, mean, var = db.batch_norm_training(self.z, **self.affine, activation="relu")
        self.mean += AVERAGING * (mean - self.mean)
        self.var += AVERAGING * (var - self.var)
        return y

    def backward(self, dy: db.Tensor, rate: db.Tensor) -> db.Tensor:
        """Take one step, and return the gradient of the input."""
        w = self.w.values
        dz, dscale, dbias = db.batch_norm_training_backward(
            dy, self.z, **self.affine, activation="relu"
        )
        dx = db.conv_backward_data(dz, w, self.x.shape, padding=1)
        self.w.step(db.conv_backward_filter(self.x, dz, w.shape, padding=1), rate)
        self.scale.step(dscale, rate)
        self.bias.step(dbias, rate)
        return dx


class Network:
    """Two blocks, a maximum of 2x2, and a dense layer."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.first, self.second = Block(rng, 1, 16), Block(rng, 16, 32)
        self.w, self.bias = random_weights(rng, (10, 32 * 4 * 4)), Parameter(np.zeros(10))

    def forward(self, images: db.Tensor, training: bool = False) -> db.Tensor:
        """Return each digit's logit, as (N, 10)."""
        self.maps = self.second.forward(self.first.forward(images, training), training)
        self.features = db.max_pool(self.maps, 2).reshape(len(images), -1)
        return db.linear(self.features, self.w.values, bias=self.bias.values)

    def learn(self, images: db.Tensor, labels: db.Tensor, rate: db.Tensor) -> db.Tensor:
        """Take one step towards the labels, and return the mean loss before it."""
        logits, shares = self.forward(images, training=True), db.full(len(labels), 1 / len(labels))
        dlogits = db.cross_entropy_backward(shares, logits, labels)
        dfeatures = (dlogits @ self.w.values).reshape(len(images), -1, 4, 4)
        self.w.step(dlogits.T @ self.features, rate)
        self.bias.step(db.sum(dlogits, 0), rate)
        dmaps = db.max_pool_backward(dfeatures, self.maps, 2)
        self.first.backward(self.second.backward(dmaps, rate), rate)
        return db.mean(db.cross_entropy(logits, labels))


def main(epochs: int, seed: int, device: str | None) -> None:
    """Train on a random four fifths of the images, and test on the rest."""
    if epochs < 1 or seed < 0:
        raise ValueError(f"--epochs must be at least 1 and --seed 0, not {epochs} and {seed}")
    db.configure(device=device)
    rng, digits = np.random.default_rng(seed), load_digits()
    images, labels = (digits.images[:, None] / 16).astype("float32"), digits.target
    held_out, training = np.split(rng.permutation(len(images)), [HELD_OUT])

    network = Network(rng)
    step = db.capture(network.learn, images[:BATCH], labels[:BATCH], RATE)
    with tqdm(range(epochs), unit="epoch") as progress:
        for epoch in progress:
            rate, total = RATE * (1 - epoch / epochs), db.zeros(())
            batches = rng.permutation(training).reshape(-1, BATCH)
            for batch in batches:
                total += step(images[batch], labels[batch], rate)
            progress.set_postfix(loss=total.item() / len(batches))

    guesses = db.argmax(network.forward(db.asarray(images[held_out])), axis=1)
    right = db.sum(guesses == labels[held_out]).item()
    print(f"device:   {guesses.device}")
    print(f"accuracy: {right / HELD_OUT:.1%} of {HELD_OUT} held-out images")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15, help="default: 15")
    parser.add_argument("--seed", type=int, default=0, help="for the split and the first weights")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the GPU if there is one")
    try:
        main(**vars(parser.parse_args()))
    except (ValueError, db.DnnbindError) as error:
        sys.exit(f"{parser.prog}: {error}")
