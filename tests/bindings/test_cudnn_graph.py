"""cuDNN operation graphs other than a convolution's: planned without a GPU, and run on one."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

import dnnbind as db
from dnnbind._core.dtypes import FLOAT32, as_dtype
from dnnbind._core.spec import packed_spec
from dnnbind.bindings import cudnn
from dnnbind.bindings.cudnn._backend import Descriptor
from dnnbind.bindings.cudnn._engines import engines
from dnnbind.bindings.cudnn._executor import Executor
from dnnbind.bindings.cudnn._generated import PointwiseMode, ReductionMode
from dnnbind.bindings.cudnn._graph import ConvolutionWindow, OperationGraph
from tests.helpers.support import described_h100, needs_cudnn, random_array

pytestmark = needs_cudnn

SHAPES = (1, 64, 32), (1, 32, 128), (1, 1, 128)


def spec(shape, dtype="float16", channels_last=False):
    return packed_spec(shape, as_dtype(dtype), None, channels_last)


def linear(target):
    """Return the graph of ``a @ b + bias``, and that virtual result."""
    graph = OperationGraph(target, FLOAT32)
    a, b, bias = (graph.input(spec(shape)) for shape in SHAPES)
    return graph, graph.pointwise(PointwiseMode.ADD, graph.matmul(a, b), bias)


def two_outputs(target):
    graph, y = linear(target)
    graph.output(y, spec(y.shape))
    graph.output(graph.pointwise(PointwiseMode.GELU_FWD, y), spec(y.shape))
    return graph, lambda y: [y, functional.gelu(y)]


def row_sums(target):
    graph, y = linear(target)
    sums = graph.reduction(ReductionMode.ADD, graph.pointwise(PointwiseMode.RELU_FWD, y), (2,))
    graph.output(sums, spec(sums.shape, "float32"))
    return graph, lambda y: [y.relu().sum(2, keepdim=True).float()]


def first_plan(graph):
    for engine in engines(graph):
        with contextlib.suppress(db.CudnnError):
            return engine.build()
    return None


@pytest.mark.parametrize(("make", "tensors"), [(two_outputs, 5), (row_sums, 4)])
def test_cudnn_accepts_the_description(make, tensors):
    """Its engines compile at run time, and are offered only where there is a driver."""
    graph, _ = make(described_h100().cudnn().target)
    assert graph.descriptor.ptr
    assert graph.real_tensors == tensors


@pytest.mark.gpu
@pytest.mark.parametrize("make", [two_outputs, row_sums])
def test_it_computes_what_pytorch_does(make):
    rng = np.random.default_rng(0)
    arrays = [random_array(rng, shape, "float16") for shape in SHAPES]
    inputs = [db.asarray(each, device="cuda") for each in arrays]
    graph, reference = make(cudnn.Handle())
    a, b, bias = (torch.from_numpy(each).double() for each in arrays)
    expected = [each.numpy() for each in reference(a @ b + bias)]
    dtypes = ["float32" if each.dtype == "float32" else "float16" for each in expected]
    outputs = [
        db.zeros(e.shape, dtype=d, device="cuda") for e, d in zip(expected, dtypes, strict=True)
    ]
    plan = first_plan(graph)
    workspace = db.empty(plan.workspace_bytes, dtype="uint8", device="cuda")
    Executor().bind(plan)(tuple(each.ptr for each in (*inputs, *outputs, workspace)), 0)
    for output, exact in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output, exact, rtol=5e-3, atol=2e-2)


def test_a_finalized_graph_cannot_change():
    graph, y = linear(described_h100().cudnn().target)
    with pytest.raises(ValueError, match="of its shape"):
        graph.output(y, spec((1, 2, 3)))
    graph.output(y, spec(y.shape))
    assert graph.descriptor is graph.descriptor
    with pytest.raises(ValueError, match="finalized"):
        graph.pointwise(PointwiseMode.EXP, y)


def test_engines_are_listed_only_as_far_as_they_are_read(monkeypatch):
    graph = OperationGraph(described_h100().cudnn().target, FLOAT32)
    x, w = (spec(shape, channels_last=True) for shape in ((1, 64, 14, 14), (64, 64, 3, 3)))
    window = ConvolutionWindow((1, 1), [(1, 1)] * 2, (1, 1))
    graph.output(graph.conv_fprop(graph.input(x), graph.input(w), x, window), x)
    fetch, fetched = Descriptor.get_descriptors, []

    def counting(*args):
        fetched.append(len(found := fetch(*args)))
        return found

    monkeypatch.setattr(Descriptor, "get_descriptors", counting)
    listed = engines(graph)
    first = next(listed)
    assert fetched == [1]
    ranks = [engine.rank for engine in itertools.chain([first], listed)]
    assert ranks == [f"choice {n}" for n in range(fetched[-1])]
    assert len(ranks) > 5
