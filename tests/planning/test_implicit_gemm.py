"""Which convolutions the implicit GEMM takes, and when it goes first. No GPU is needed."""

import dataclasses
import itertools

import pytest

import dnnbind as db
from dnnbind._backends.cuda.ops import lowerings
from dnnbind._backends.cuda.ops.conv import implicit_costs
from dnnbind._backends.cuda.ops.conv.implicit_gemm import ENGINE, TILES, objection
from dnnbind._backends.cuda.planning.select import Search, select
from dnnbind._core.options import Policy
from dnnbind._core.spec import make_spec
from tests.helpers.cards import H100, OTHER_CARDS
from tests.helpers.support import (
    described,
    executable,
    h100_executable,
    kernels_of,
    needs_cudnn,
    problem_of,
    require_measured_cudnn,
)

pytestmark = needs_cudnn


def layer(batch, size, channels, filters, dtype="float16", layout="NHWC", groups=1, **keywords):
    shapes = (batch, channels, size, size), (filters, channels // groups, 3, 3)
    x, w = (db.TensorSpec(shape, dtype, layout) for shape in shapes)
    problem = problem_of(db.conv2d, x, w, padding=1, groups=groups, **keywords)
    return dataclasses.replace(problem, is_compiled=True)


def offered(problem, engine="auto", card=H100):
    """Tell of each candidate whether it is the implicit GEMM."""
    search = Search(described(card), Policy(engine=engine))
    return [str(each).startswith(ENGINE) for each in lowerings.candidates(problem, search)]


@pytest.fixture
def always_faster(monkeypatch):
    monkeypatch.setattr(implicit_costs, "MARGIN", 1000)


def test_it_goes_first_only_where_cudnn_is_slow():
    require_measured_cudnn()
    fused = h100_executable(layer(1, 256, 32, 32, activation="silu"))
    assert fused.engine.startswith(ENGINE)
    assert (fused.launches, fused.workspace_bytes) == (1, 0)
    assert not any(line.startswith("faster") for line in fused.explain())
    assert h100_executable(layer(32, 32, 256, 256)).engine.startswith("cudnn")


@pytest.mark.usefixtures("always_faster")
def test_it_goes_first_only_where_it_was_measured_and_is_worth_compiling():
    problem = layer(1, 56, 64, 64)
    assert {executable(card, problem).engine[:5] for card in OTHER_CARDS} == {"cudnn"}
    other = described(H100).cudnn()._replace(is_measured=False)
    gpu = described(H100)._replace(cudnn=lambda: other)
    assert select(gpu, problem, Policy(), lowerings.candidates).engine.startswith("cudnn")
    assert offered(layer(1, 5, 32, 32))[-len(TILES) - 1 :] == [False] + [True] * len(TILES)


@pytest.mark.usefixtures("always_faster")
def test_the_engine_option_counts_it_as_the_last_direct_kernel():
    assert not any(offered(layer(1, 56, 64, 64), "cudnn"))
    assert offered(layer(1, 56, 64, 64), "direct") == [True] * len(TILES)
    first, *others = offered(layer(1, 56, 16, 16), "direct")
    assert (first, sum(others)) == (False, len(TILES))


@pytest.mark.parametrize(
    "change", [{"dtype": "float32"}, {"layout": "NCHW"}, {"groups": 2}, {"channels": 36}], ids=str
)
def test_it_is_not_offered_for_other_layers(change):
    sizes = {"batch": 1, "size": 20, "channels": 64, "filters": 64}
    assert not any(offered(layer(**sizes | change)))


def test_it_is_not_offered_to_a_plain_call():
    assert not any(offered(dataclasses.replace(layer(1, 56, 64, 64), is_compiled=False)))


def test_it_refuses_what_it_would_have_to_repack():
    problem = layer(2, 20, 64, 64)
    x = problem.x
    misaligned = make_spec(x.shape, x.strides, x.dtype, x.device, 2)
    crop, _ = layer(2, 24, 64, 64).x.part(x.shape, 0)
    assert not objection(dataclasses.replace(problem, x=crop))
    assert "aligned" in objection(dataclasses.replace(problem, x=misaligned))
    assert "evenly spaced" in objection(dataclasses.replace(problem, y=crop))
    assert "evenly spaced" in objection(dataclasses.replace(problem, residual=crop))
    assert "32 bits" in objection(layer(2, 4096, 64, 64))


def test_sizes_share_kernels():
    sizes = itertools.product((1, 3, 32), (7, 30, 224), (24, 64, 200), (32, 72))
    assert len(kernels_of((layer(*each) for each in sizes), Policy(engine="direct"))) <= len(TILES)
