"""How a dense layer's candidates are ranked, and what the mma kernel is compiled for."""

import itertools

import pytest

from dnnbind._backends.cuda.ops import lowerings
from dnnbind._backends.cuda.ops.linear.mma import Product
from dnnbind._backends.cuda.ops.linear.tiles import TILES
from dnnbind._backends.cuda.planning.launch_list import Gpu
from dnnbind._backends.cuda.planning.select import Search
from dnnbind._core.dtypes import as_dtype
from dnnbind._core.options import Policy
from dnnbind._core.problems.linear import GatedLinearProblem, LinearProblem
from dnnbind._core.spec import packed_spec
from tests.helpers.cards import H100
from tests.helpers.support import h100_executable, kernels_of


def layer(rows, depth, columns, activation=None, *, images=0, dtype="float16"):
    """Return a layer with a bias; with `images`, of so many times the rows, and with a gate."""
    x, w, bias, y, gate = (
        packed_spec(shape, as_dtype(dtype), None)
        for shape in (
            (images or 1, rows, depth),
            (columns, depth),
            (columns,),
            (images or 1, rows, columns),
            (images, 1, depth),
        )
    )
    if images:
        return GatedLinearProblem(x, w, bias, None, y, activation, gate.broadcast(x.shape))
    return LinearProblem(x, w, bias, None, y, activation)


def ranked(problem, engine="auto", capability=90):
    gpu = Gpu(H100.properties._replace(capability=capability), *[None] * 4)
    return [str(each) for each in lowerings.candidates(problem, Search(gpu, Policy(engine=engine)))]


@pytest.mark.parametrize(
    ("problem", "first"),
    [
        (layer(401_408, 16, 96, "silu"), "direct mma"),
        (layer(1, 240, 10, "silu"), "direct mma"),
        (layer(49, 1152, 192, images=8), "direct mma"),
        (layer(6304, 768, 3072, "gelu"), "direct wgmma"),
        (layer(6304, 3072, 768), "cublasLt"),
        (layer(4, 64, 64, "relu"), "cublasLt"),  # not worth compiling
        (layer(4096, 4096, 4096, images=2), "multiply, then cublasLt"),
        (layer(49, 64, 64, images=2, dtype="float32"), "multiply, then cublasLt"),
    ],
)
def test_the_first_candidate(problem, first):
    assert ranked(problem)[0].startswith(first)


def test_the_engine_option_decides_between_kernels_and_libraries():
    assert ranked(layer(4, 64, 64), "direct")[0].startswith("direct")
    assert ranked(layer(401_408, 16, 96, "silu"), "cudnn") == ["cublasLt", "cublas"]


def test_on_other_gpus_the_kernel_comes_first_only_to_save_a_launch():
    assert ranked(layer(49, 160, 960, "silu"), capability=80)[0].startswith("direct mma")
    assert ranked(layer(49, 160, 960, "relu"), capability=80)[0] == "cublasLt"
    assert ranked(layer(49, 160, 960, "silu"), capability=75) == ["cublasLt", "cublas"]


def test_a_gate_may_be_applied_first_for_each_family():
    names = ranked(layer(196, 672, 112, images=8))
    assert len(set(names)) == len(names) == len(TILES) + 4


@pytest.mark.parametrize(
    "problem", [layer(1, 96, 4, "silu"), layer(32, 7, 144, "sigmoid"), layer(49, 96, 24, images=3)]
)
def test_squeeze_and_excite_takes_one_launch_a_layer(problem):
    assert h100_executable(problem).explain()[0].endswith("in 1 launch")


def test_sizes_share_kernels():
    sizes = itertools.product((1, 49, 784, 12_544, 100_352), (16, 72, 240), (24, 96, 672))
    names = kernels_of(layer(*each, "silu") for each in sizes)
    assert len([name for name in names if name.startswith("linear_mma")]) <= len(TILES)


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_stage_holds_the_gate_of_all_its_rows(tile):
    for repeats in range(1, 2 * tile.rows):
        tops = range(0, repeats * tile.rows, tile.rows)
        spanned = max((top + tile.rows - 1) // repeats - top // repeats + 1 for top in tops)
        assert spanned <= tile.gate_rows(repeats)


@pytest.mark.parametrize("repeats", [0, 1, 49])
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_kernel_raises_its_limit_of_shared_memory_to_one_size(tile, repeats):
    sizes = {
        Product(99, depth, 99, repeats, 8, 8).shared_bytes(tile) for depth in range(8, 4096, 8)
    }
    assert len([size for size in sizes if size > 48 << 10]) <= 1
    assert max(sizes) <= 99 << 10
