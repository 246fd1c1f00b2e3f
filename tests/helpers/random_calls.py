"""The package's seeded random calls, with PyTorch's answers."""

from typing import NamedTuple

import numpy as np
import torch

import dnnbind as db
from dnnbind._verify import reference
from dnnbind._verify.convolutions import PASSES, SMALL, random_layer, random_pass
from tests.helpers.filters import by_scipy
from tests.helpers.grid_sample import sampled
from tests.helpers.recurrent import GATES, looped
from tests.helpers.support import (
    ACTIVATIONS,
    assert_sums,
    reference_gradients,
    torch_conv,
    torch_transpose,
)
from tests.helpers.torch_layers import independently

KINDS = PASSES


def with_pytorch(operation, **arguments):
    """An `Evaluator` that shares no code with dnnbind, but for its own random numbers."""
    if operation is db.activation:
        return ACTIVATIONS[arguments["name"]](torch.from_numpy(arguments["x"])).numpy()
    if operation in (db.dropout, db.random_uniform, db.random_normal):
        return reference.on_the_cpu(operation, **arguments)
    if operation.__name__ in db.ndimage.__all__:
        return by_scipy(operation.__name__, arguments.pop("input"), **arguments)
    if operation is db.grid_sample:
        return sampled(**arguments)
    if operation in GATES:
        arrays = {n: arguments.pop(n) for n, a in [*arguments.items()] if isinstance(a, np.ndarray)}
        keywords = {name: value for name, value in arguments.items() if value is not None}
        return tuple(each.numpy() for each in looped(operation, arrays, **keywords))
    if operation.__name__.startswith("conv"):
        return _convolution(operation, **arguments)
    return independently(operation.__name__, **arguments)


def _convolution(operation, x=None, w=None, dy=None, x_shape=None, w_shape=None, **keywords):
    if operation is db.conv_backward_data:
        return reference_gradients(np.zeros(x_shape), w, dy, **keywords)[0]
    if operation is db.conv_backward_filter:
        return reference_gradients(x, np.zeros(w_shape), dy, **keywords)[1]
    convolve = torch_transpose if operation is db.conv_transpose else torch_conv
    return convolve(torch.from_numpy(x), torch.from_numpy(w), **keywords).numpy()


def random_problem(seed, sizes=SMALL):
    """Return (rng, x, w, keywords), with NumPy operands."""
    rng = np.random.default_rng(seed)
    return rng, *random_layer(rng, sizes)


class AnsweredCall(NamedTuple):
    """A call of a convolution or a gradient on NumPy operands, and PyTorch's answer."""

    rng: np.random.Generator
    operation: object
    arrays: dict
    keywords: dict
    #: What `out` holds beforehand.
    start: np.ndarray
    expected: np.ndarray
    scale: float

    def check(self, result, note=""):
        assert_sums(result, self.expected, self.start.dtype, self.scale, note)


def random_call(kind, seed, sizes=SMALL):
    """Return a call of one of the `KINDS`. Some gradients have a `beta`, and so need `start`."""
    rng = np.random.default_rng(seed)
    call = random_pass(rng, kind, sizes)
    (values,), scale = reference.expected(call._replace(least_scale=1), with_pytorch)
    return AnsweredCall(rng, call.operation, call.arrays, call.keywords, call.start, values, scale)
