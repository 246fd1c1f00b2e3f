"""Running an operation graph on seeded inputs, beside their values in float64."""

import numpy as np
import torch

import dnnbind as db
from dnnbind._core.dtypes import as_dtype, convert
from dnnbind.bindings import cudnn
from tests.helpers.mock_gpu import is_mock

# As a share of the largest expected value.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def upload(tensor, values):
    """Return a tensor on the GPU with these values, and the strides of a graph's packed tensor."""
    order = sorted(range(len(tensor.shape)), key=lambda axis: -tensor.strides[axis])
    in_memory = convert(np.asarray(values), tensor.dtype).transpose(order).copy()
    return db.asarray(in_memory, device="cuda").permute(np.argsort(order).tolist())


def poisoned(tensor):
    """Return memory for an output, which shows what was left unwritten or was added to."""
    filler = 77 if tensor.dtype.kind in "biu" else np.nan
    return upload(tensor, np.full(tensor.shape, filler))


def download(tensor):
    return np.asarray(tensor).astype(np.float64)


class Trial:
    """A graph, with the memory of its inputs."""

    def __init__(self, compute_dtype="float32"):
        self.handle = cudnn.Handle()
        self.graph = cudnn.OperationGraph(self.handle, compute_dtype)
        self.buffers = {}
        self.rng = np.random.default_rng(0)

    def normal(self, shape, dtype="float16", layout=None, std=1.0, mean=0.0, **keywords):
        """Declare an input. Returns it, and what it holds as a float64 tensor of PyTorch."""
        return self.given(self.rng.normal(mean, std, shape), dtype, layout, **keywords)

    def given(self, values, dtype, layout=None, **keywords):
        values = convert(np.asarray(values), as_dtype(dtype))
        tensor = self.graph.tensor(values.shape, dtype, layout, **keywords)
        self.buffers[tensor] = upload(tensor, values)
        return tensor, torch.from_numpy(values.astype(np.float64))

    def results(self, *outputs, plan=None):
        """Run the graph, and return its outputs in float64."""
        written = {each: poisoned(each) for each in outputs}
        (plan or self.graph.build()).execute(self.buffers | written)
        return [download(each) for each in written.values()]

    def check(self, expected, tolerance=None, plan=None):
        """Run the graph, and compare each output with its tensor of PyTorch."""
        results = self.results(*expected, plan=plan)
        for (tensor, exact), result in zip(expected.items(), results, strict=True):
            assert_near(result, exact, tolerance or TOLERANCES.get(tensor.dtype.name, 0), tensor)


def assert_near(result, exact, tolerance, note=""):
    exact = exact.detach().double().numpy()
    assert result.shape == exact.shape
    if not is_mock():
        atol = tolerance * np.abs(exact).max()
        np.testing.assert_allclose(result, exact, rtol=0, atol=atol, err_msg=str(note))
