"""Seeded random convolutions."""

import numpy as np
from support import ACTIVATIONS, FLOATS, random_array


def random_problem(seed):
    """Return (rng, x, w, keywords), with NumPy operands."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    rank, dtype, groups = pick(1, 2, 2, 2, 3), pick(*FLOATS), pick(1, 1, 1, 2, 3, 8)
    inputs, outputs = pick(1, 1, 3, 4, 8, 16, 32), pick(1, 1, 2, 5, 8, 16)
    taps, stride, dilation = ([pick(*c) for _ in range(rank)] for c in _PER_AXIS)
    if rng.random() < 0.3:
        taps, dilation = [3] * rank, [1] * rank
    padding = [pick(0, 1, 1, 3, (pick(0, 1, 2), pick(0, 1, 4))) for _ in range(rank)]
    pads = [2 * cells if isinstance(cells, int) else sum(cells) for cells in padding]
    windows = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    size = [
        max(1, k - p) + int(rng.integers(40 // rank**2 + 1))
        for k, p in zip(windows, pads, strict=True)
    ]
    out = [(n + p - k) // s + 1 for n, p, k, s in zip(size, pads, windows, stride, strict=True)]
    x = random_array(rng, (pick(1, 2, 3), inputs * groups, *size), dtype)
    w = random_array(rng, (outputs * groups, inputs, *taps), dtype)
    keywords = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "flip": pick(False, False, True),
        "activation": pick(None, None, "relu", "relu", pick(*ACTIVATIONS)),
    }
    if rng.random() < 0.5:
        keywords["bias"] = random_array(rng, len(w), pick(dtype, _WIDE_BIAS.get(dtype, dtype)))
    if rng.random() < 0.3:
        keywords["residual"] = random_array(rng, (len(x), len(w), *out), dtype)
    return rng, x, w, keywords


_PER_AXIS = (1, 2, 3, 3, 5), (1, 1, 1, 2, 3), (1, 1, 1, 2)
_WIDE_BIAS = {"float16": "float32", "bfloat16": "float32"}
