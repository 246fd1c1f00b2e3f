"""What the tests of `integrations.torch` share."""

import operator
import re

import torch
from torch.utils import _pytree

from dnnbind.integrations.torch import backend
from tests.helpers.support import TOLERANCE

FORMATS = torch.contiguous_format, torch.channels_last


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(n, dtype=dtype, device=device, requires_grad=True) for n in shapes]


def assert_near(actual, expected, dtype=None, margin=1):
    tolerance = margin * TOLERANCE.get(str(dtype or actual.dtype).removeprefix("torch."), 0)
    sizes = expected.detach().double().abs().nan_to_num(0, 0)
    atol = tolerance * max(1.0, float(sizes.max()) if sizes.numel() else 0)
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=atol, check_dtype=False, equal_nan=True
    )


def assert_same_kind(actual, expected):
    """Compare shapes, dtypes, and the strides that matter."""

    def kind(t):
        strides = [s for n, s in zip(t.shape, t.stride(), strict=True) if n > 1 and t.numel()]
        return t.shape, t.dtype, t.device, strides

    assert kind(actual) == kind(expected)


def assert_like_eager(actual, expected, margin=4):
    """Compare two nests of tensors."""
    for own, theirs in zip(*map(_pytree.tree_leaves, (actual, expected)), strict=True):
        if isinstance(theirs, torch.Tensor):
            assert (own.shape, own.dtype, own.device) == (theirs.shape, theirs.dtype, theirs.device)
            assert_near(own, theirs, margin=margin)
        else:
            assert own == theirs


def training_losses(model, x, labels, rate, steps, autocast=None, run=operator.call):
    """Return the loss at each step of SGD on one batch."""
    optimizer, history = torch.optim.SGD(model.parameters(), rate), []
    for _ in range(steps):
        with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
            loss = torch.nn.functional.cross_entropy(run(model, x), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


def compiled(function, **keywords):
    return torch.compile(function, backend=backend, **keywords)


def shares(log):
    """Return how many operators dnnbind runs in all graphs, of how many, and the others' names."""
    assert not [each for each in log.messages if "at this size" in each]
    pattern = r"dnnbind runs (\d+) of (\d+) operators, .* PyTorch runs (.*)"
    lines = [found for each in log.messages if (found := re.match(pattern, each))]
    left = {name for line in lines for name in re.findall(r"([\w.]+) \(", line[3])}
    return sum(int(line[1]) for line in lines), sum(int(line[2]) for line in lines), left


def programs(log):
    """Return the `explain` of each program that has been compiled."""
    return [each for each in log.messages if each.startswith("step")]
