"""Whole models through the back end, against eager PyTorch. `-rP` shows what dnnbind ran."""

import random

import numpy as np
import pytest
import torch
from torch.utils import _pytree

from tests.helpers import zoo
from tests.pytorch.checks import compiled, shares

ON_THE_CPU = "bert", "llama", "whisper encoder", "segformer", "timm resnet18"


def worst_error(actual, expected):
    """Return the largest error of any float tensor, relative to its largest value. NaN wins."""
    pairs = zip(*map(_pytree.tree_leaves, (actual, expected)), strict=True)
    floats = (
        (a, b) for a, b in pairs if torch.is_tensor(b) and b.is_floating_point() and b.numel()
    )
    return np.max([float((a - b).abs().max() / b.abs().max()) for a, b in floats])


@pytest.mark.parametrize("name", zoo.MODELS)
@torch.no_grad()
def test_models(name, device, log):
    if device == "cpu" and name not in ON_THE_CPU:
        pytest.skip("a few are enough on the CPU")
    model, inputs = zoo.seeded(name, device)
    fast, exact = compiled(model), model(**inputs)
    for _ in range(3):
        assert worst_error(fast(**inputs), exact) < 2e-4
    own, total, left = shares(log)
    print(f"{name} on {device}: dnnbind runs {own} of {total} operators; left: {sorted(left)}")
    assert own >= 0.9 * total

    dtype = (rng := random.Random(name)).choice([torch.float16, torch.bfloat16])
    if device != "cpu" and rng.random() < 0.6:
        with torch.autocast("cuda", dtype):
            ours, theirs = (worst_error(each(**inputs), exact) for each in (fast, model))
        assert ours < 3 * theirs
        shares(log)
