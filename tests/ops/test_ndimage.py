"""`dnnbind.ndimage`, beside SciPy."""

import functools
import inspect
import math

import numpy as np
import pytest
import scipy.ndimage

import dnnbind as db
from dnnbind import ndimage
from dnnbind._dispatch.cache import plan_cache
from tests.helpers.filters import MODES, assert_filtered, by_scipy, random_arguments
from tests.helpers.support import (
    DTYPES,
    any_out,
    any_view,
    assert_same,
    numpy_dtype,
    random_shape,
    script_output,
)

pytestmark = pytest.mark.usefixtures("device")

NAN, INF = math.nan, math.inf


def check(name, x, keywords, dtype=None, place=db.asarray, out=None):
    """Compare a call with SciPy's."""
    exact = by_scipy(name, x, **keywords)
    result = getattr(ndimage, name)(place(x), output=dtype if out is None else out, **keywords)
    assert isinstance(result, db.Tensor) if out is None else result is out
    gain = abs(keywords["weights"]).sum() if "weights" in keywords else 4 * x.ndim
    gain *= 4 ** (x.ndim - 1) if name in ("sobel", "prewitt") else 1
    scale = max(gain * max(abs(x.astype(float)).max(), 7), abs(exact).max())
    assert_filtered(result, exact, dtype or x.dtype.name, scale, f"{name}{x.shape} {keywords}")


def samples(rng, shape, dtype):
    values = rng.normal(40, 40, shape)
    if dtype == "bool":
        return values > 40
    return (abs(values) if dtype.startswith("u") else values).astype(numpy_dtype(dtype))


@pytest.mark.parametrize("name", ndimage.__all__)
def test_the_signature_is_scipys(name):
    ours, theirs = (inspect.signature(getattr(m, name)) for m in (ndimage, scipy.ndimage))
    rows = [[(p.name, p.kind, p.default) for p in s.parameters.values()] for s in (ours, theirs)]
    named = [row for row in rows[1] if row[0] != "kwargs"]
    assert rows[0][: len(named)] == named


@pytest.mark.parametrize("first_seed", range(0, 24, 8))
@pytest.mark.parametrize("name", ndimage.__all__)
def test_random_calls(name, first_seed):
    for seed in range(first_seed, first_seed + 8):
        rng = np.random.default_rng([seed, *name.encode()])
        rank = seed % 5 + 1
        shape = random_shape(rng, rank, (1, 2, 3, 5, 9, 12, 37, 300)[: 10 - rank - rank // 3])
        dtype = DTYPES[(seed + ndimage.__all__.index(name)) % len(DTYPES)]
        stored = str(rng.choice([dtype, dtype, "float32"]))
        keywords = random_arguments(rng, name, rank, int(rng.choice([4, 9, 30])))
        out = any_out(rng, shape, stored) if seed % 3 == 0 else None
        place = functools.partial(any_view, rng)
        check(name, samples(rng, shape, dtype), keywords, stored, place, out)


@pytest.fixture
def as_if_large(monkeypatch, device):
    """Give any array the kernels that are compiled for a filter's length."""
    if device == "cpu":
        monkeypatch.setattr("dnnbind._backends.cpu.shifts._TILE_BYTES", 1 << 14)
    monkeypatch.setattr("dnnbind._backends.cuda.ops.filter.work.SMALL_PROBLEM", 0)
    plan_cache().clear()
    yield
    plan_cache().clear()


# A signal; images, with few channels and with many; volumes; and batches of each.
SHAPES = [
    (5003,),
    (70, 530),
    (131, 64),
    (3, 2100),
    (900, 5),
    (45, 301, 3),
    (21, 19, 40),
    (23, 45, 70),
    (2, 37, 50, 4),
    (11, 12, 35, 2),
    (3, 10, 11, 33),
]


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("seed", range(13))
@pytest.mark.parametrize("name", ndimage.__all__)
def test_random_calls_with_the_kernels_for_large_arrays(name, seed):
    rng = np.random.default_rng([seed, 1, *name.encode()])
    shape = SHAPES[seed % len(SHAPES)]
    dtype = str(rng.choice(["float32", "float32", "float64", "uint8", "uint16", "float16"]))
    keywords = random_arguments(rng, name, len(shape), int(rng.choice([3, 9, 9, 25, 70])))
    place = functools.partial(any_view, rng) if rng.random() < 0.3 else db.asarray
    check(name, samples(rng, shape, dtype), keywords, place=place)


@pytest.mark.parametrize(
    ("name", "shape", "keywords"),
    [
        ("gaussian_filter", (1100, 1000), {"sigma": 2}),
        ("gaussian_filter", (600, 601, 3), {"sigma": (5, 5, 0), "mode": "constant"}),
        ("gaussian_filter", (130, 100, 90), {"sigma": 1, "mode": "constant", "cval": 3}),
        ("gaussian_laplace", (1025, 1030), {"sigma": 1.5, "mode": "wrap"}),
        ("laplace", (130, 100, 90), {"mode": ["mirror", "constant", "nearest"]}),
        ("sobel", (130, 100, 90), {"axis": 1}),
        ("correlate", (130, 100, 90), {"weights": np.arange(-9.0, 18).reshape(3, 3, 3)}),
    ],
)
def test_large_arrays(name, shape, keywords):
    check(name, samples(np.random.default_rng(0), shape, "float32"), keywords)


@pytest.mark.gpu
@pytest.mark.usefixtures("whole_gpu")
def test_more_than_2_to_the_31_elements():
    x = db.full((1300, 1300, 1300), 1, dtype="uint8")
    x[-1, -1, -1] = 28
    mean = np.ones((3, 3, 3)) / 27
    for y in ndimage.uniform_filter(x, mode="wrap"), ndimage.correlate(x, mean, mode="wrap"):
        assert y[-3:, -1, -1].tolist() + y[:2, 0, 0].tolist() == [1, 2, 2, 2, 1]
        assert (db.min(y).item(), db.max(y).item()) == (1, 2)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shape", [(1,), (2, 3), (700, 10)])
def test_filters_far_longer_than_the_array(shape, mode):
    rng = np.random.default_rng(0)
    x, border = samples(rng, shape, "float64"), {"mode": mode, "cval": 3}
    check("gaussian_filter", x, {"sigma": 70, **border})
    check("gaussian_laplace", x, {"sigma": 40, **border}, "int64")
    check("uniform_filter", x, {"size": 513, "origin": -200, **border})
    check("convolve1d", x, {"weights": rng.normal(size=600), "axis": 0, "origin": 299, **border})
    check("correlate", x, {"weights": rng.normal(size=(19, 35)[: x.ndim]), **border})


@pytest.mark.parametrize("function", [ndimage.correlate, ndimage.correlate1d])
def test_a_weight_of_zero_reads_nothing(function):
    result = function([1, 2, NAN, 8, 16], [-1, 0, 1], mode="nearest")
    np.testing.assert_array_equal(result, [1, NAN, 6, NAN, 8])
    np.testing.assert_array_equal(function([NAN, INF], [0, 0]), [0, 0])
    np.testing.assert_array_equal(function([1, 2.0], [0, 1, 0], mode="constant", cval=NAN), [1, 2])


@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("gaussian_filter", {"sigma": 0.7, "order": (0, 1, 0)}),
        ("gaussian_laplace", {"sigma": 1, "axes": (1, 2)}),
        ("sobel", {}),
        ("laplace", {}),
        ("laplace", {"mode": "constant", "cval": NAN, "axes": (1, 2)}),
        ("convolve", {"weights": np.eye(3, 5), "axes": (0, 2)}),
    ],
)
def test_nan_and_infinities_spread_as_in_scipy(name, keywords, size, request):
    if size == "large":
        request.getfixturevalue("as_if_large")
    x = samples(np.random.default_rng(0), (12, 20, 40), "float32")
    x[2, 3, 4], x[8, 12, 20], x[11, 19, 39] = NAN, INF, -INF
    with np.errstate(invalid="ignore"):
        exact = by_scipy(name, x, **keywords)
    np.testing.assert_allclose(getattr(ndimage, name)(x, **keywords), exact, atol=2e-3)


def test_a_nan_leaves_a_mean_outside_its_box_alone():
    """SciPy's running sum carries it to the end of the line."""
    x = np.ones(40)
    x[10] = NAN
    assert db.isnan(ndimage.uniform_filter(x, 7)).tolist() == [7 <= i <= 13 for i in range(40)]


def test_integers_round_and_saturate_once():
    x = np.array([[1, 3, 5, 250]], "uint8")
    assert ndimage.correlate1d(x, [0.5]).tolist() == [[0, 2, 2, 125]]
    assert ndimage.correlate1d(x, [-1, 2], mode="wrap").tolist() == [[0, 5, 7, 255]]
    assert ndimage.sobel(x[:, ::-1], output="int8").tolist() == [[-128, -128, -16, -8]]
    assert (ndimage.gaussian_filter(np.full((9, 9, 9), 255, "uint8"), 2).numpy() == 255).all()
    assert ndimage.uniform_filter([True, False, True, False, False]).tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("size", ["small", "large"])
def test_many_weights_leave_a_flat_image_as_it_is(size, request):
    if size == "large":
        request.getfixturevalue("as_if_large")
    levels = np.arange(65000, 65040, dtype="uint16").reshape(-1, 1, 1)
    assert_same(ndimage.correlate(levels, np.ones((63, 63)) / 63**2, axes=(1, 2)), levels)


def test_wide_integers_keep_their_low_bits():
    x = np.array([2**31 - 5, 2**31 - 3, 2**31 - 4], "int32")
    assert ndimage.laplace(x).tolist() == [2, -3, 1]
    result = ndimage.correlate(np.uint16([65535]), [1001], output=int)
    assert (result.dtype, result.item()) == ("int64", 65535 * 1001)


def test_the_result_has_the_inputs_memory_order():
    x = db.zeros((3, 4, 5)).permute(1, 2, 0)
    assert ndimage.gaussian_filter(x, 1).strides == x.strides


@pytest.mark.parametrize("keyword", ["output", "out"])
def test_the_output_may_be_the_input_or_on_the_host(keyword):
    x = samples(np.random.default_rng(0), (30, 40), "float32")
    expected, placed, host = ndimage.gaussian_laplace(x, 2), db.asarray(x.copy()), np.empty_like(x)
    for out in host, placed:
        assert ndimage.gaussian_laplace(placed, 2, **{keyword: out}) is out
        assert_same(out, expected)


def test_nothing_to_filter():
    x = np.arange(6.0).reshape(2, 3)
    for name, keywords in [
        ("gaussian_filter", {"sigma": 0}),
        ("gaussian_laplace", {"sigma": 0}),
        ("uniform_filter", {"size": (0, 1.5)}),
        ("laplace", {"axes": ()}),
    ]:
        assert_same(getattr(ndimage, name)(x, **keywords), by_scipy(name, x, **keywords))
    assert ndimage.gaussian_filter(np.float32(2.5), 3, output=int).item() == 2
    assert ndimage.uniform_filter(np.array([2**53 + 1]), 1).item() == 2**53 + 1
    assert ndimage.correlate(np.float32(2.5), 3).item() == 7.5
    assert ndimage.sobel(np.zeros((0, 4))).shape == (0, 4)
    assert ndimage.convolve(np.zeros((3, 0)), np.ones((2, 2))).shape == (3, 0)


def test_scipys_other_spellings():
    x = samples(np.random.default_rng(0), (6, 7, 8), "float64")
    for mode in ("grid-wrap", "grid-mirror", "grid-constant"):
        check("prewitt", x, {"mode": mode, "cval": np.float32(2)})
    check("gaussian_filter", x, {"sigma": np.array([1, 0, 2]), "radius": (None, 1, np.int8(2))})
    check("gaussian_filter", x, {"sigma": np.float64(1), "axes": -1})
    check("uniform_filter", x, {"size": range(2, 5)})
    check("gaussian_filter", x, {"sigma": np.array(1.5), "mode": "constant", "cval": np.array(2)})
    for axes, origin in ((2, 0), (1, -1)), ((2, 0, 1), (1, 0, -1)):
        weights = np.arange(3.0 ** len(axes)).reshape([3] * len(axes))
        keywords = {"weights": weights, "axes": axes, "origin": origin, "mode": "wrap"}
        check("convolve", x, keywords)


def test_a_crop_gives_the_same_bits():
    x = samples(np.random.default_rng(0), (120, 110, 100), "float32")
    whole, part = (ndimage.gaussian_filter(each, 1) for each in (x, x[20:50, 3:40, 41:]))
    assert_same(part[4:-4, 4:-4, 4:], whole[24:46, 7:36, 45:])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [1, 2, 50, 400])
def test_a_short_signal_gives_the_bits_of_a_long_one(dtype, length):
    rng = np.random.default_rng(length)
    short, weights = samples(rng, (length,), dtype), rng.normal(size=151) * (rng.random(151) > 0.1)
    check("correlate1d", short, {"weights": weights, "mode": "wrap"})
    part, whole = (
        ndimage.correlate1d(each, weights, mode="wrap") for each in (short, np.tile(short, 3000))
    )
    assert_same(part, whole[:length])


def test_plans_graphs_and_compiled_functions():
    rng = np.random.default_rng(0)
    x, other = samples(rng, (2, 9, 30, 40), "float32")
    weights = db.asarray(rng.normal(size=(2, 3)))

    def edges(volume):
        smooth = ndimage.gaussian_filter(volume * 2, 1.5)
        return ndimage.sobel(smooth, 0) + ndimage.convolve(smooth, weights, axes=(1, 2))

    for function in db.capture(edges, other), db.compile(edges):
        for each in other, x, x:
            assert_same(function(db.asarray(each)), edges(db.asarray(each)))
    plan = db.plan(ndimage.correlate1d, db.TensorSpec(x.shape, "float32"), [1.0, 1], 0, "float64")
    assert_same(plan(x, [0.1, 3]), ndimage.correlate1d(x, [0.1, 3], 0, float))


@pytest.mark.parametrize(
    ("name", "keywords", "error", "words"),
    [
        ("gaussian_filter", {"sigma": -1}, ValueError, "sigma must be finite and at least 0"),
        ("gaussian_filter", {"sigma": NAN}, ValueError, "sigma"),
        ("gaussian_filter", {"sigma": 1e300}, ValueError, "radius"),
        ("gaussian_filter", {"sigma": "2"}, TypeError, "sigma"),
        ("gaussian_filter", {"sigma": (1, 2, 3)}, ValueError, "sigma has 3 entries"),
        ("gaussian_filter", {"sigma": 1, "order": -1}, ValueError, "order"),
        ("gaussian_filter", {"sigma": 1, "radius": 1.5}, TypeError, "radius"),
        ("gaussian_filter", {"sigma": 1, "axes": (0, -2)}, ValueError, "twice"),
        ("gaussian_filter1d", {"sigma": 0}, ValueError, "must be above"),
        ("gaussian_filter1d", {"sigma": 1, "axis": 2}, ValueError, "out of range"),
        ("uniform_filter", {"size": -3}, ValueError, "size"),
        ("uniform_filter", {"size": 4, "origin": 2}, ValueError, "origin .* at most 1"),
        ("uniform_filter1d", {"size": 0}, ValueError, "size"),
        ("correlate", {"weights": [1, 2]}, ValueError, "must be 2-D"),
        ("correlate", {"weights": [[]]}, ValueError, "at least one value"),
        ("correlate", {"weights": [[1j]]}, TypeError, "complex"),
        ("correlate", {"weights": [[1]], "mode": ["wrap"] * 2}, TypeError, "mode"),
        ("convolve1d", {"weights": [1, 2, 3], "origin": -2}, ValueError, "at least -1"),
        ("sobel", {"mode": "edge"}, ValueError, "'nearest'"),
        ("sobel", {"cval": None}, TypeError, "cval"),
        ("laplace", {"output": np.zeros((4, 4))}, ValueError, "shape"),
        ("laplace", {"output": complex}, TypeError, "complex"),
        ("laplace", {"output": "float8_e5m2"}, TypeError, "no arithmetic"),
        ("laplace", {"output": np.zeros((4, 5)), "out": np.zeros((4, 5))}, TypeError, "one of"),
    ],
)
def test_bad_arguments(name, keywords, error, words):
    with pytest.raises(error, match=words):
        getattr(ndimage, name)(np.ones((4, 5)), **keywords)


def test_a_missing_filter_lists_those_that_are_there():
    with pytest.raises(AttributeError, match=r"'median_filter'.*convolve, .*uniform_filter1d"):
        _ = ndimage.median_filter


def test_it_is_imported_at_its_first_use(device):
    code = """
        import sys, dnnbind
        print(any("ndimage" in name for name in sys.modules), dnnbind.ndimage.sobel.__name__)
    """
    assert script_output(code) == "False sobel"
